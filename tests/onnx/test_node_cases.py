"""ONNX's own node cases. Each must give the right answer or raise.

ONNX_CASES=regex runs only those cases, and with -s prints why each one raises. ONNX_DEVICE=opencl runs them there.
"""

import collections
import os
import pickle
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import braidflow as flow
from braidflow.lite import backend

CHOSEN, DEVICE = os.environ.get("ONNX_CASES"), os.environ.get("ONNX_DEVICE", "cpu")

# These expect NumPy's own draws, so only their types and shapes are compared. They do not count as passed.
DRAWN = "test_bernoulli"
# These graphs compute log(1 + tiny) as 0, but expect what the unexpanded op gives. They are compared with ONNX's
# reference evaluator, and do not count as passed either.
SELF_CONTRADICTING = r"test_logsoftmax_small_log_probability_.*_expanded(_ver18)?$"

# Its expected values come from a softmax that rounds each step to float16, and lie further from the exact ones than
# ours do. It is compared with ONNX Runtime at its own tolerance, and does not count as passed.
ROUGH = "test_attention_4d_causal_fp16_expanded$"

# Each case that raises does so for one of these causes, and no more of them than this.
KNOWN_CAUSES = {
    r"element types that braidflow lacks: (FLOAT[48]E|U?INT[24]\b)": 164,
    r"element types that braidflow lacks: STRING": 26,
    r"ops that braidflow lacks: ai\.onnx\.(ml|preview)\.": 16,
    r"ops that braidflow lacks: (ImageDecoder|TfIdfVectorizer|DequantizePacked) \(opset \d+\)$": 21,
    r"dropping at random is not supported": 4,
    r"runtimes disagree on the divisor of a dilated window": 1,
}


def node_cases():
    """ONNX takes many seconds to make them, so they are kept beside the kernels."""
    path = Path(__file__).parents[2] / "build" / f"onnx-{onnx.__version__}-node-cases.pickle"
    if not path.exists():
        from onnx.backend.test.loader import load_model_tests

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cases = [(c.name, c.model, c.data_sets, c.rtol, c.atol) for c in load_model_tests(kind="node")]
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(cases))
        partial.replace(path)
    return pickle.loads(path.read_bytes())


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return [plain(each) for each in value] if isinstance(value, list) else value


def assert_same(actual, expected, rtol, atol):
    if expected is None:
        assert actual is None, "expected no value"
    elif isinstance(expected, list):
        assert isinstance(actual, list | tuple) and len(actual) == len(expected), f"expected {len(expected)} values"
        for pair in zip(actual, expected):
            assert_same(*pair, rtol, atol)
    else:
        expected = np.asarray(expected)
        assert isinstance(actual, np.ndarray), f"got {type(actual).__name__}"
        found, wanted = (actual.dtype, actual.shape), (expected.dtype, expected.shape)
        assert found == wanted, f"got {found}, expected {wanted}"
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
        elif expected.dtype.name == "bfloat16":
            # ONNX's runner allows two units in the last place.
            np.testing.assert_allclose(actual.astype("f4"), expected.astype("f4"), max(rtol, 2**-6), atol)
        else:
            np.testing.assert_allclose(actual, expected, rtol, atol)


@pytest.fixture(params=["float32", "float64"])
def default_dtype(request):
    """It is one setting for the whole process, so no lowering may depend on it."""
    flow.set_default_dtype(getattr(flow, request.param))
    yield request.param
    flow.set_default_dtype(flow.float32)


def test_each_node_case_passes_or_raises(default_dtype):
    passed, apart, raised, wrong = [], [], {}, {}
    for name, model, data_sets, rtol, atol in node_cases():
        # An expanded case is long, and made of ops that have cases of their own.
        if not re.search(CHOSEN or "", name) or (default_dtype == "float64" and "_expanded" in name):
            continue
        try:
            prepared = backend.prepare(model, DEVICE)
            results = [prepared.run(plain(list(inputs))) for inputs, _ in data_sets]
        except Exception as error:
            raised[name] = f"{type(error).__name__}: {error}"
            continue
        try:
            for actual, (inputs, expected) in zip(results, data_sets):
                if re.match(SELF_CONTRADICTING, name):
                    expected = ReferenceEvaluator(model).run(None, {"x": inputs[0]})
                if re.match(ROUGH, name):
                    feed = {port.name: each for port, each in zip(model.graph.input, inputs)}
                    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
                if re.match(DRAWN, name):
                    actual, expected = ([np.zeros_like(each) for each in side] for side in (actual, expected))
                assert_same(actual, plain(list(expected)), rtol, atol)
            (apart if re.match(f"{DRAWN}|{SELF_CONTRADICTING}|{ROUGH}", name) else passed).append(name)
        except AssertionError as error:
            wrong[name] = " ".join(str(error).split())[:400]
    print("", *(f"RAISES {name}: {why[:300]}" for name, why in raised.items()), sep="\n")
    print(*(f"WRONG {name}: {why}" for name, why in wrong.items()), sep="\n")
    print(f"{len(passed)} pass, {len(apart)} are checked another way, {len(raised)} raise, {len(wrong)} are wrong")
    assert not list(wrong)
    if CHOSEN:
        assert passed or apart or raised or default_dtype == "float64", "no case has such a name"
        return
    assert len(passed) >= 900
    causes = {name: next((each for each in KNOWN_CAUSES if re.search(each, why)), None) for name, why in raised.items()}
    assert [name for name, cause in causes.items() if cause is None] == []
    for cause, count in collections.Counter(causes.values()).items():
        assert count <= KNOWN_CAUSES[cause], cause
