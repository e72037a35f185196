"""Cases for ONNX import: a predictor's load and first run, and `braidflow opt`."""

import contextlib
import copy
import functools
import io

import numpy as np
import onnx
from onnx import numpy_helper, parser

from braidflow import cli
from braidflow.core.errors import OutOfMemoryError
from braidflow.lite import ModelError, Predictor
from braidflow.onnx.registry import LOWERINGS
from braidflow.onnx.structure import graphs_of
from tests.fuzzing.mutations import FLOATS, INTEGERS, damage_message, damaged_bytes
from tests.lite import small_models
from tests.onnx.test_node_cases import node_cases

_HEAD = '<ir_version: 9, opset_import: ["" : 19, "local" : 1]>'
_TEXTS = [
    """g (float[2] x) => (float[2] y) { t = local.twice <slope = 0.5> (x) y = local.leaky(t) }
    <domain: "local", opset_import: ["" : 19, "local" : 1]> twice <slope> (a) => (b) {
        c = local.leaky <slope: float = @slope> (a) b = Add(c, c) }
    <domain: "local", opset_import: ["" : 19]> leaky <slope: float = 0.1> (a) => (b) {
        b = LeakyRelu <alpha: float = @slope> (a) }""",
    """g (float[2] x, bool c) => (float[2] y) { y = If (c) <
        then_branch = a () => (float[2] r) { r = Neg(x) },
        else_branch = b () => (float[2] s) { i = Identity(x) s = Dropout(i) }> }""",
    """g (float[1, 4, 2, 2] x) => (float[1, 1, 4, 4] y) <int64[6] cut = {1, 1, 2, 2, 2, 2}, int64[1] at = {0}> {
        s = Shape(x) n = Gather(s, at) rest = Constant <value_ints = [1, 4, 4]> () whole = Concat <axis = 0> (n, rest)
        a = Reshape(x, cut) b = Transpose <perm = [0, 1, 4, 2, 5, 3]> (a) c = Identity(b) y = Reshape(c, whole) }""",
]


@functools.cache
def _networks():
    models = [parser.parse_model(_HEAD + text) for text in _TEXTS]
    models += [small_models.with_norm(name)[0] for name in ("conv", "transposed", "matmul and add", "int8 matmul")]
    stored = small_models.model("(float[4] x) => (float[4] y) { a = Add(x, far) y = Add(a, few) }")
    far = stored.graph.initializer.add(name="far", data_type=onnx.TensorProto.FLOAT, dims=[4], data_location="EXTERNAL")
    for key, value in {"location": "a.data", "offset": "4", "length": "16"}.items():
        far.external_data.add(key=key, value=value)
    parts = numpy_helper.from_array(np.float32([1]), "few"), numpy_helper.from_array(np.int64([2]))
    stored.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [4]))
    return [*models, stored]


@functools.cache
def _single_ops():
    """ONNX's own cases. A loop runs for as long as its model says, so they are left out."""
    return [
        (model, inputs)
        for _, model, [(inputs, _), *_], _, _ in node_cases()
        if len(model.graph.node) == 1
        and model.graph.node[0].op_type in LOWERINGS.keys() - {"Loop"}
        and all(isinstance(each, np.ndarray | np.generic) and each.dtype.kind in "biuf" for each in inputs)
        and sum(each.size for each in inputs) < 2000
    ]


def prepare():
    _networks(), _single_ops()


def _odd_array(random, array):
    array = np.array(array)
    if array.size and random.random() < 0.7:
        with np.errstate(all="ignore"):
            odd = np.array(random.choice(FLOATS if array.dtype.kind == "f" else INTEGERS)).astype(array.dtype)
        array.flat[random.randrange(array.size)] = odd
        return array
    return random.choice([array[None], array.ravel(), array.ravel()[:0], array.astype(np.int64), array != 0])


def _single_op(random):
    """Some of its inputs become initializers, of which one may be odd."""
    model, arrays = random.choice(_single_ops())
    model = copy.deepcopy(model)
    given = dict(zip([each.name for each in model.graph.input], arrays))
    for port in [each for each in model.graph.input if random.random() < 0.8]:
        array = np.asarray(given.pop(port.name))
        with np.errstate(all="ignore"):
            array = _odd_array(random, array) if random.random() < 0.3 else array
        model.graph.initializer.append(numpy_helper.from_array(array, port.name))
        model.graph.input.remove(port)
    return model, given


def _written(random, folder):
    """The path of a damaged model, and the inputs that suited it."""
    is_single = random.random() < 0.6
    model, given = _single_op(random) if is_single else (copy.deepcopy(random.choice(_networks())), {})
    nodes = [node for graph in graphs_of(model) for node in graph.node]
    words = [*(name for node in nodes for name in (*node.input, *node.output)), "", "twice", "local"]
    words.append(random.choice(sorted(LOWERINGS)))
    target = random.choice([model, random.choice(nodes), *([None] if is_single else [model])])
    if target is not None:
        damage_message(random, target, words)
    content = model.SerializeToString()
    (folder / "a.onnx").write_bytes(damaged_bytes(random, content) if random.random() < 0.1 else content)
    (folder / "a.data").write_bytes(bytes(20))
    return folder / "a.onnx", given


class Refused(Exception):
    """An error that the manual gives for a call, as against a load."""


@contextlib.contextmanager
def _calling():
    try:
        yield
    except (ValueError, IndexError) as error:
        if not any(word in str(error) for word in (" node ", "the input ")):
            raise
        raise Refused from error


def predictor(random, folder):
    path, given = _written(random, folder)
    loaded, inputs = Predictor(path, threads=1), {}
    for name, element, shape, containers in loaded.inputs:
        shape = [size if type(size) is int else 2 for size in shape or ()]
        if containers or np.prod([size or 1 for size in shape], dtype=float) > 10**4:
            return
        element = np.float32 if element is None else element.numpy
        inputs[name] = np.resize(given.get(name, 1), shape).astype(element)
    # A valid model may ask for an output that is larger than the cap, which NumPy then refuses.
    with _calling(), contextlib.suppress(MemoryError):
        loaded.run(inputs)


def optimizer(random, folder):
    path, _ = _written(random, folder)
    with _calling(), contextlib.redirect_stdout(io.StringIO()):
        try:
            cli.main(["opt", str(path), "-o", str(folder / "b.onnx")])
        except SystemExit as exit:
            # The command would make a message of stray errors too.
            raise exit.__context__ from None


def is_refusal(error):
    return isinstance(error, ModelError | OutOfMemoryError | Refused)
