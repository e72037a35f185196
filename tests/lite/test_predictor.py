"""A predictor's arguments, settings and memory."""

import contextlib
import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import braidflow as flow
from braidflow.core.errors import CpuFallbackWarning
from braidflow.lite import ModelError, Predictor
from braidflow.onnx.session import MOST_PLANS
from braidflow.runtime import memory
from tests.lite.served_models import assert_close, dense, lookup, parsed, sample
from tests.support import run_program

both_devices = pytest.mark.parametrize("device", ["cpu", "opencl"])
SUM = "g (float[N, 2] a, float[N, 2] b) => (float[N, 2] y) { y = Add(a, b) }"
PAIR = np.ones((3, 2), np.float32)


def test_it_describes_the_model():
    own = Predictor(parsed(SUM), threads=3)
    assert own.input_names == own.get_input_names() == ["a", "b"]
    assert own.output_names == own.get_output_names() == ["y"]
    assert own.inputs[1][:3] == ("b", flow.float32, ("N", 2)) and own.outputs[0].shape == ("N", 2)
    assert (own.device, own.threads, own.precision) == (flow.device("cpu"), 3, "float32")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"threads": 0}, "threads must be None or from 1"),
        ({"device": "meta"}, "must be 'cpu', 'cuda' or 'opencl'"),
        ({"precision": "int8"}, "'float32' or 'float16'"),
        ({"precision": "float16"}, "needs device='cuda' or 'opencl'"),
    ],
)
def test_a_bad_setting_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Predictor(parsed(SUM), **settings)


@pytest.mark.parametrize(
    ("inputs", "kind", "message"),
    [
        ({"a": PAIR}, ValueError, r"'b' \(float32\[N, 2\]\); 'b' is missing"),
        ({"a": PAIR, "c": PAIR}, ValueError, "'c' is unknown, 'b' is missing"),
        ({"a": PAIR, "b": PAIR, "c": PAIR}, ValueError, "'c' is unknown"),
        ({"a": PAIR, "b": PAIR.T}, ValueError, r"float32\[N, 2\]\) cannot have the shape \[2, 3\]"),
        ({"a": PAIR, "b": PAIR[0]}, ValueError, r"cannot have the shape \[2\]"),
        ({"a": PAIR, "b": PAIR[:1]}, ValueError, "N is 1; but it is 3 in the input 'a'"),
        ({"a": PAIR, "b": PAIR.astype(float)}, TypeError, "must have the dtype float32, but has float64"),
        ({"a": PAIR, "b": PAIR.astype(object)}, TypeError, "but has object"),
        ({"a": PAIR, "b": None}, TypeError, "must be a NumPy array, but is NoneType"),
        ({"a": PAIR, "b": flow.ones(3, 2)}, TypeError, r"numpy\(\)"),
        ([PAIR, PAIR], TypeError, r"a dict with an array for each of \['a', 'b'\]"),
    ],
)
def test_a_wrong_input_is_refused_with_what_was_expected(inputs, kind, message):
    with pytest.raises(kind, match=message):
        Predictor(parsed(SUM)).run(inputs)


@both_devices
def test_any_array_of_the_right_type_works(device):
    model, expected = dense()
    own, x = Predictor(model, device), sample(0)
    unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    read_only = np.frombuffer(x.tobytes(), np.float32).reshape(x.shape)
    strided = x[::-1], np.asfortranarray(x), sample(1, 4)[::2], np.broadcast_to(x[0], x.shape)
    for given in (unaligned, read_only, x.astype(">f4"), *strided, x[:0]):
        assert_close(own.run({"x": given})[0], expected(given))
    assert len(own._session.plans) == 2


@both_devices
@pytest.mark.parametrize("size", ["N", "2"])
def test_the_caller_owns_the_outputs(device, size):
    text = f"g (float[{size}] x) => (float[N] x, float[N] y, float[N] y, float[2] w, float[2] z)"
    own = Predictor(parsed(text + "{ y = Neg(x) z = Neg(w) }", w=np.float32([3, 4])), device)
    x = np.float32([1, 2])
    for _ in range(2):
        results = own.run({"x": x})
        for result, expected in zip(results, [[1, 2], [-1, -2], [-1, -2], [3, 4], [-3, -4]], strict=True):
            assert result.tolist() == expected
            result[:] = 0
    assert x.tolist() == [1, 2]


@both_devices
def test_a_bad_index_names_its_node_and_spoils_nothing(device):
    model, expected = lookup()
    own = Predictor(model, device)
    with pytest.raises(IndexError, match=r"the Gather node 'rows' failed: .*\b7\b"):
        own.run({"ids": np.array([0, 7])})
    assert_close(own.run({"ids": np.array([4, -1])})[0], expected([4, -1]))
    flow.synchronize()


def test_shapes_that_do_not_fit_name_their_node():
    text = "g (float[{}] a, float[3] b) => (float[N] y) {{ [total] y = Add(a, b) }}"
    with pytest.raises(ValueError, match=r"Add node 'total' cannot take inputs of shapes \[2\]; \[3\]"):
        Predictor(parsed(text.format("N"))).run({"a": np.zeros(2, "f"), "b": np.zeros(3, "f")})
    with pytest.raises(ModelError, match="Add node 'total'"):
        Predictor(parsed(text.format(2)))


def test_a_clone_shares_weights_and_plans_and_outlives_its_source():
    model, expected = dense()
    with Predictor(model, threads=1) as first:
        first.run({"x": sample(0)})
        before, second = memory.allocated(), first.clone(threads=2)
    assert_close(second.run({"x": sample(1)})[0], expected(sample(1)))
    assert memory.allocated() <= before and len(second._session.plans) == 1
    assert (first.threads, second.threads, second.clone().threads) == (1, 2, 2)
    for use in (first.clone, first.__enter__, lambda: first.run({"x": sample(0)})):
        with pytest.raises(RuntimeError, match="closed"):
            use()
    first.close()


@contextlib.contextmanager
def changed(setter, new, old):
    setter(new)
    try:
        yield
    finally:
        setter(old)


def paused(stop, restart):
    def pause(is_paused):
        (stop if is_paused else restart)()
        # The queued ops leave freed blocks that are still in use.
        flow.ones(2, 16).add(1).add(1)

    return changed(pause, True, False)


SURROUNDINGS = {
    "autocast": lambda: flow.autocast("cpu"),
    "device": lambda: flow.device("meta"),
    "dtype": lambda: changed(flow.set_default_dtype, flow.float64, flow.float32),
    "no_grad": flow.no_grad,
    "threads": lambda: changed(flow.set_num_threads, 3, flow.get_num_threads()),
    "numpy": lambda: np.errstate(all="raise"),
    "scheduler": lambda: paused(flow.odb.stop_vm_scheduler, flow.odb.restart_vm_scheduler),
    "worker": lambda: paused(flow.odb.stop_vm_worker, flow.odb.restart_vm_worker),
}


@both_devices
@pytest.mark.parametrize("name", SURROUNDINGS)
def test_no_outside_setting_reaches_a_predictor(name, device):
    model, inputs = dense()[0], {"x": sample(0)}
    earlier, (expected,) = Predictor(model, device), Predictor(model, device).run(inputs)
    with SURROUNDINGS[name]():
        for own in (earlier, Predictor(model, device)):
            np.testing.assert_array_equal(own.run(inputs)[0], expected, strict=True)


def test_the_threads_settings_come_back_even_after_an_error():
    own = Predictor(dense()[0])
    with flow.autocast("cpu"), flow.device("meta"), flow.no_grad():
        with pytest.raises(ValueError):
            own.run({})
        assert flow.is_autocast_enabled("cpu") and flow.ones(1).is_meta and not flow.is_grad_enabled()


def test_a_running_trace_neither_records_nor_blocks_a_call():
    model, expected = dense()
    own, results = Predictor(model), []
    thread = threading.Thread(target=lambda: results.append(own.run({"x": sample(0, 3)})[0]))

    def traced(x):
        thread.start()
        thread.join(60)
        assert not thread.is_alive()
        return x + flow.tensor(own.run({"x": sample(0)})[0])

    assert_close(flow.compile(traced, fullgraph=True)(flow.ones(2, 16)).numpy(), 1 + expected(sample(0)))
    assert_close(results[0], expected(sample(0, 3)))


def test_float16_storage_takes_and_gives_float32():
    model, expected = dense()
    (result,) = Predictor(model, "opencl", precision="float16").run({"x": sample(0)})
    assert result.dtype == np.float32 and np.array_equal(result, result.astype(np.float16))
    np.testing.assert_allclose(result, expected(sample(0)), atol=2e-2)


@pytest.mark.parametrize("shape", [(), (1, 3, 1, 1), (2, 0, 3), (0, 1)])
@pytest.mark.parametrize("settings", [{}, {"device": "opencl"}, {"device": "opencl", "precision": "float16"}])
def test_the_plan_made_at_load_serves_any_fixed_shape(shape, settings):
    kind = f"float{list(shape) or ''}"
    own = Predictor(parsed(f"g ({kind} x) => ({kind} y) {{ y = Neg(x) }}"), **settings)
    np.testing.assert_array_equal(own.run({"x": np.ones(shape, "f", order="F")})[0], -np.ones(shape, "f"), strict=True)
    assert len(own._session.plans) == 1


def test_tuning_is_the_predictors_own_setting(monkeypatch):
    from braidflow.backends.gpu import tuning
    from braidflow.backends.opencl import context

    seen = []
    monkeypatch.setattr(
        context.Context, "tuned", lambda _, __, each, ___: seen.append(tuning._enabled.get()) or each[0]
    )
    for tune in (True, False):
        with contextlib.nullcontext() if tune else flow.opencl.tuning():
            Predictor(dense(batch=64, width=64)[0], "opencl", tune=tune)
        assert set(seen) == {tune}
        seen.clear()


def test_an_op_that_moves_to_the_cpu_is_reported():
    model, x = parsed("g (float[N] x) => (int64[1, M] y) { y = NonZero(x) }"), np.float32([0, 2, 3])
    own = Predictor(model, "opencl")
    with pytest.warns(CpuFallbackWarning, match="nonzero"):
        assert own.run({"x": x})[0].tolist() == [[1, 2]]
    assert own.cpu_ops == ["nonzero"] and Predictor(model, "opencl").cpu_ops == []


@contextlib.contextmanager
def counted_memory():
    """It gives the bytes of tensors and Python objects that were made inside and are alive, with no collector."""
    gc.collect()
    gc.disable()
    tracemalloc.start()
    before = memory.allocated()
    try:
        yield lambda: memory.allocated() - before + tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize(("batch", "copies"), [("N", 2), (2, 1)])
def test_weights_are_freed_as_soon_as_nothing_needs_them(batch, copies):
    model, inputs, size = dense(batch=batch, width=1024)[0], {"x": sample(0, width=1024)}, 4 << 20
    Predictor(model).run(inputs)
    with counted_memory() as held:
        own = Predictor(model)
        assert len(own._session.plans) == (batch != "N")
        own.run(inputs)
        assert size <= held() < (copies + 0.2) * size
        del own
        assert held() < 0.2 * size


@both_devices
def test_a_dropped_predictor_needs_no_collector_even_after_errors_and_eager_nodes(device, recwarn):
    text = "g (int64[N] ids) => (float[A, B, C] y) { at = NonZero(ids) some = Gather(ids, at) y = Gather(w, some) }"
    model = parsed(text, w=np.ones((4, 1 << 18), np.float32))
    with counted_memory():
        own = Predictor(model, device)
        weight = weakref.ref(own._session.graph.constants["w"])
        own.run({"ids": np.array([0, 1])})
        with contextlib.suppress(IndexError):
            own.run({"ids": np.array([0, 9])})
        del own
        assert weight() is None


def test_memory_levels_off_over_many_shapes():
    model, expected = dense()
    own, levels = Predictor(model, threads=1), []
    for batch in range(1, 2001):
        x = sample(batch, batch)
        assert_close(own.run({"x": x})[0], expected(x))
        if batch % 1000 == 0:
            gc.collect()
            levels.append((len(gc.get_objects()), memory.allocated()))
    assert len(own._session.plans) == MOST_PLANS
    assert levels[1][0] < levels[0][0] + 1000 and levels[1][1] <= levels[0][1]


def test_a_forked_child_can_call_and_compile_while_other_threads_did():
    program = """
        import gc, itertools, os, threading
        from tests.lite.served_models import assert_close, dense, sample

        model, expected = dense(width=256)
        own, done = flow.lite.Predictor(model, threads=2), threading.Event()

        def check(batch):
            assert_close(own.run({"x": (x := sample(0, batch, 256))})[0], expected(x))

        def serve():
            for batch in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle(range(100, 200))):
                own.run({"x": sample(0, batch, 256)})

        check(64)
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        for batch in range(65, 75):
            if not (child := os.fork()):
                check(64), check(batch), os._exit(7 if gc.isenabled() else 1)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        done.set()
    """
    result = run_program(program, OPENBLAS_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr


def test_the_extras_are_imported_only_when_needed():
    program = """
        import sys

        flow.lite.Predictor
        assert not {"onnx", "pyopencl"} & sys.modules.keys()
        sys.modules["onnx"] = None
        flow.lite.Predictor("model.onnx")
    """
    assert "pip install 'braidflow[onnx]'" in run_program(program).stderr.splitlines()[-1]
