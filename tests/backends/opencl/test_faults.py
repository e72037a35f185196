"""The faults that any device must survive. tests/backends/cuda/ runs these too, with its own `device`."""

import gc
import inspect
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import braidflow as flow
from braidflow import nn
from braidflow.backends.drivers import driver_of
from braidflow.nn import functional as F
from tests.backends.opencl.test_guarantees import output
from tests.support import run_program


@pytest.fixture
def device():
    return "opencl"


def driver_on(device):
    return driver_of(flow.empty(1, device=device).device)


def test_running_out_of_memory(monkeypatch, device):
    x = flow.ones(1024, device=device)
    with pytest.raises(flow.OutOfMemoryError, match=f"{device}:0.*4398046511104 bytes.* in ones") as caught:
        flow.ones((1024,) * 4, device=device)
    assert str(caught.traceback[0].path) == __file__
    before = driver_on(device).allocated()
    monkeypatch.setattr(driver_on(device), "limit", before + (1 << 20))
    with pytest.raises(flow.OutOfMemoryError, match="in add"):
        x + x[:, None]
    assert driver_on(device).allocated() <= before and (x + x).tolist() == [2] * 1024


def test_a_bad_index_raises_on_its_line_and_changes_nothing(device):
    x, index = flow.zeros(10, device=device), flow.tensor([1, 20], device=device)
    with pytest.raises(IndexError, match=f"index 20 .* size 10.*line {inspect.currentframe().f_lineno + 1}"):
        x[index] = 1.0
    assert x.tolist() == [0] * 10 and x[index[:1]].tolist() == [0]


def test_a_forked_child_gets_errors_and_leaves_cleanly(device):
    text = output(f"""
        import gc, os, sys, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        x, done = flow.ones(1 << 16, device="{device}"), threading.Event()
        def work(x):
            while not done.is_set():
                x + x
        worker = threading.Thread(target=work, args=[x])
        worker.start()
        for _ in range(4):
            y = x + x
            if not (child := os.fork()):
                uses = x.tolist, lambda: x + x, x.exp, lambda: x.add_(x), lambda: flow.ones(1).to("{device}")
                for use in (*uses, flow.{device}.synchronize):
                    try:
                        use()
                    except RuntimeError as error:
                        print(error)
                del x, y, uses, use
                gc.collect()
                flow.synchronize()
                sys.exit(int(flow.ones(3).sum()) + flow.{device}.is_available())
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        done.set(), worker.join()
        assert y[0].item() == 2
    """)
    assert text.count("before this process was forked") == 24


def test_loader_workers_run_beside_the_device(device):
    from braidflow.utils.data import DataLoader, TensorDataset

    total = flow.zeros(4, device=device)
    for _ in range(2):
        for (values,) in DataLoader(TensorDataset(flow.arange(16.0)), batch_size=4, num_workers=2, timeout=60):
            total += values.to(device)
    assert total.tolist() == [48, 56, 64, 72]
    with pytest.raises(RuntimeError, match="forked"):
        list(DataLoader(TensorDataset(total), num_workers=1, timeout=60))


@pytest.mark.parametrize("ending, code", [("", 0), ("raise SystemExit(3)", 3), ("1 / 0", 1)])
def test_exit_with_work_queued(ending, code, device):
    child = run_program(f"x = flow.ones(1 << 18, device='{device}')\nfor _ in range(200): x = x + x\n{ending}", 240)
    assert child.returncode == code
    assert child.stderr.endswith("division by zero\n") if code == 1 else child.stderr == ""


def test_ctrl_c_ends_a_wait_while_the_device_is_still_busy(device):
    text = output(f"""
        import signal, time
        x, small = flow.ones(512, 512, device="{device}"), flow.ones(2, device="{device}")
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def queue_work():
            for _ in range(100):
                x @ x

        def seconds(wait):
            queue_work()
            start = time.monotonic()
            wait()
            return time.monotonic() - start

        # The work grows until it lasts long enough to be interrupted on this device.
        while min(seconds(small.tolist), seconds(small.tolist)) < 0.1:
            x = flow.ones(len(x) * 3 // 2, len(x) * 3 // 2, device="{device}")
        from braidflow.backends.drivers import driver_of
        for wait in small.tolist, flow.{device}.synchronize:
            queue_work()
            end = driver_of(x.device).mark()
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                wait()
            except KeyboardInterrupt:
                print("late" if (end.done if "{device}" == "cuda" else end.command_execution_status == 0) else "early")
            assert (x @ x)[0, 0].item() == len(x)
    """)
    assert text.split() == ["early"] * 2


def test_floods_shapes_and_dropped_graphs_level_off(device):
    text = output(f"""
        import gc, os
        from braidflow.backends.drivers import driver_of

        def usage():
            gc.collect()
            handles, threads = (len(os.listdir(f"/proc/self/{{name}}")) for name in ("fd", "task"))
            resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            return handles, threads, driver_of(flow.device("{device}:0")).allocated(), resident >> 20

        def work(operations, sizes, graphs):
            x = flow.zeros(4, device="{device}")
            for _ in range(operations):
                x = x + 1
            assert x[0].item() == operations
            for size in sizes:
                assert (flow.ones(size, device="{device}") * 2)[-1].item() == 2
            for count in range(graphs):
                assert flow.compile(lambda x: x * 2 + 1)(x)[0].item() == 2 * operations + 1

        work(10_000, range(1, 1000), 20)
        before = usage()
        work(100_000, range(1000, 3000), 200)
        after = usage()
        print(after[:3] == before[:3], after[3] - before[3] < 30, before, after)
    """)
    assert text.startswith("True True"), text


@pytest.mark.parametrize("size", [4, 10**6])
def test_an_upload_takes_the_values_at_its_call(size, device):
    array = np.ones(size, np.float32)
    x = flow.from_numpy(array).to(device)
    total = x + x
    array[:] = 7
    assert (total.cpu() == 2).all()


def test_an_empty_product_is_zeros_in_reused_memory(device):
    flow.full((4, 3), np.nan, device=device)
    assert (flow.ones(4, 0, device=device) @ flow.ones(0, 3, device=device)).tolist() == [[0] * 3] * 4


def test_a_step_that_runs_out_of_memory_anywhere_leaks_nothing(monkeypatch, device):
    model, x, driver = nn.Linear(4, 3).to(device), flow.ones(2, 4, device=device), driver_on(device)
    new_buffer = driver.new_buffer

    def completes(allowed):
        count = itertools.count()
        monkeypatch.setattr(driver, "new_buffer", lambda size: new_buffer(size) if next(count) < allowed else None)
        try:
            model(x).sum().backward()
        except flow.OutOfMemoryError:
            return False
        finally:
            model.zero_grad()
        return True

    assert completes(1000)
    gc.collect()
    driver.empty_cache()
    gc.disable()
    try:
        before = driver.allocated()
        for allowed in itertools.takewhile(lambda allowed: not completes(allowed), range(1000)):
            assert driver.allocated() == before, allowed
    finally:
        gc.enable()
    assert 2 <= allowed < 999


@pytest.mark.parametrize("bad", [10, -1, 2**32 + 1])
def test_a_bad_id_leaves_the_table_and_training_goes_on(bad, device):
    table = nn.Embedding(10, 4, sparse=True, _weight=flow.ones(10, 4)).to(device)
    optimizer = flow.optim.SGD(table.parameters(), 0.5)

    def step(ids):
        optimizer.zero_grad()
        F.embedding(flow.tensor(ids, device=device), table.weight, sparse=True).sum().backward()
        optimizer.step()

    with pytest.raises(IndexError, match=f"{bad}.*10"):
        step([1, bad, 3])
    step([1, 1, 3])
    assert table.weight[:, 0].tolist() == [1, 0, 1, 0.5, 1, 1, 1, 1, 1, 1]


def test_predictors_serve_fresh_threads(frequent_switches, device):
    def scaling(factor):
        ports = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [8])] for name in "xy")
        constant = numpy_helper.from_array(np.full(8, factor, np.float32), "factor")
        graph = helper.make_graph([helper.make_node("Mul", ["x", "factor"], ["y"])], "scaling", *ports, [constant])
        return flow.lite.Predictor(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), device)

    with ThreadPoolExecutor(2) as pool:
        predictors = list(pool.map(scaling, [2, 3]))
    found = {}

    def call(number):
        found[number] = predictors[number % 2].run({"x": np.full(8, number, np.float32)})[0].tolist()

    threads = [threading.Thread(target=call, args=[number]) for number in range(30)]
    [each.start() for each in threads], [each.join() for each in threads]
    assert found == {number: [number * (2 + number % 2)] * 8 for number in range(30)}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(predictors[0].close).result()
    call(31)
    assert found[31] == [93] * 8
