"""After running out of memory, a data error, an interruption, a fork or a flood of work, the program goes on."""

import gc
import inspect
import itertools
import subprocess
import sys
from pathlib import Path

import pytest

import braidflow as flow
from braidflow import _native, nn
from tests.runtime.support import LARGE, output_of
from tests.support import run_program


def small_training():
    flow.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(72, 5),
    )
    optimizer, images = flow.optim.Adam(model.parameters()), flow.randn(4, 3, 8, 8)

    def step(labels=(0, 1, 2, 3)):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), flow.tensor(labels))
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step


def test_the_out_of_memory_message():
    with pytest.raises(flow.OutOfMemoryError) as caught:
        print(flow.ones((1024, 1024, 1024, 1024)))
    assert isinstance(caught.value, RuntimeError)
    assert str(caught.value).startswith(
        "can't allocate memory: you tried to allocate 4398046511104 bytes (4 TiB) in ones, for "
        "shape=(1024, 1024, 1024, 1024), dtype=float32, device=cpu. "
    )
    assert f"in use and the limit is {flow.memory.human(flow.memory.limit())}" in str(caught.value)
    assert flow.ones(3).sum().item() == 3


def test_queued_work_and_the_cache_go_before_giving_up():
    source = """
        for _ in range(20):
            flow.ones(4 << 20).exp()
        try:
            flow.ones(1 << 28)
        except flow.OutOfMemoryError as error:
            print("1073741824" in str(error), len(flow.odb.pending()), flow.memory.cached())
        print(flow.ones(15 << 20).sum().item() == 15 << 20)
    """
    assert output_of(source, BRAIDFLOW_MEMORY_LIMIT="64MiB") == ["True", "0", "0", "True"]


def test_the_example_halves_its_batch():
    example = Path(__file__).parents[2] / "examples" / "fit_the_batch.py"
    result = run_program(
        f"import runpy; runpy.run_path({str(example)!r}, run_name='__main__')", BRAIDFLOW_MEMORY_LIMIT="300MB"
    )
    *failures, success = result.stdout.splitlines()
    assert failures and all("can't allocate memory" in line for line in failures)
    assert success.startswith(f"batch {256 >> len(failures)} fits")


def test_the_summary_names_the_largest_tensors():
    large, line = flow.zeros(3000, 5000), inspect.currentframe().f_lineno
    view = large[0]
    lines = flow.memory.summary(1000).splitlines()
    assert lines[0].startswith("allocated ")
    assert [each.strip() for each in lines if "5000" in each.split("made at")[0]] == [
        f"57.22 MiB  shape=(3000, 5000), dtype=float32, device=cpu, made at {__file__!r}, line {line}"
    ]
    assert view.shape == (5000,)


def test_the_summary_counts_each_kind_of_tensor_once():
    listed = run_program("""
        sparse = flow.sparse_coo_tensor([[0, 5]], flow.ones(2, 1001), (9, 1001))
        spread = flow.ones(1002).to_global(flow.placement("cpu", [0]), flow.sbp.broadcast)
        others = flow.ones(1003, dtype=flow.complex64), flow.ones(1004, device="meta"), flow.ones(1005, device="opencl")
        print(flow.memory.summary(1000))
    """)
    assert [listed.stdout.count(f"{size}{end})") for size, end in [(1001, ""), (1002, ",")]] == [1, 1], listed.stderr
    assert "1003" in listed.stdout and "1004" not in listed.stdout and "1005" not in listed.stdout


def test_no_failed_allocation_leaks():
    _, optimizer, step = small_training()
    step()
    optimizer.zero_grad()
    gc.collect()
    gc.disable()
    baseline = flow.memory.allocated()
    try:
        for failing in itertools.count(1):
            _native.fail_allocation(failing)
            try:
                step()
                break
            except flow.OutOfMemoryError:
                pass
            optimizer.zero_grad()
            assert flow.memory.allocated() == baseline, f"allocation {failing}"
    finally:
        unspent = _native.fail_allocation(0)
        gc.enable()
    assert failing > 30 and unspent == 1


def test_a_bad_lookup_names_its_line_and_spares_the_rest():
    table = flow.randn(10, 4)
    rows, line = nn.functional.embedding(flow.tensor([1, 20]), table), inspect.currentframe().f_lineno
    derived, unrelated = rows * 2, flow.ones(LARGE) + 1
    assert unrelated.sum().item() == 2 * LARGE
    with pytest.raises(IndexError, match=f"20.*10.*test_recovery.py', line {line}"):
        derived.tolist()


def test_training_goes_on_after_a_bad_label():
    model, optimizer, step = small_training()
    step()
    before = [parameter.tolist() for parameter in model.parameters()]
    with pytest.raises(IndexError, match="9"):
        step((0, 9, 2, 3))
    optimizer.zero_grad(set_to_none=False)
    assert [parameter.tolist() for parameter in model.parameters()] == before
    assert step() > 0
    flow.synchronize()
    assert [parameter.tolist() for parameter in model.parameters()] != before


def test_a_child_forked_while_paused_computes_the_queue():
    source = """
        import os
        from braidflow.runtime import host
        flow.odb.stop_vm_worker()
        x, y = flow.ones(1 << 18) * 3, flow.ones(2)
        host.submit("send", int, updated=[y._storage])
        if (child := os.fork()) == 0:
            try:
                y.tolist()
            except RuntimeError as error:
                print(x.mean().item(), "parent" in str(error), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        print(len(flow.odb.pending()))
        flow.odb.restart_vm_worker()
        print(x.mean().item(), y.sum().item())
    """
    assert output_of(source) == ["3.0", "True", "4", "3.0", "2.0"]


def test_ctrl_c_during_compiles(tmp_path):
    source = """
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        (flow.ones(2) + 1).tolist()

        def compile_many():
            for dtype in (flow.float32, flow.float64):
                for columns in (8, 16, 32, 48, 64):
                    x = flow.ones(70, columns, dtype=dtype)
                    assert (x.t() @ x).sum().item() == 70 * columns**2 and (x @ x.t()).sum().item() == 4900 * columns

        def interrupt_after_a_kernel(known):
            while len(os.listdir(os.environ["BRAIDFLOW_CACHE_DIR"])) < known + 2:
                threading.Event().wait(0.002)
            threading.Event().wait(0.02)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        try:
            known = len(os.listdir(os.environ["BRAIDFLOW_CACHE_DIR"]))
            threading.Thread(target=interrupt_after_a_kernel, args=[known]).start()
            compile_many()
        except KeyboardInterrupt:
            print("interrupted")
        compile_many()
        print("recovered")
    """
    assert output_of(source, BRAIDFLOW_CACHE_DIR=str(tmp_path)) == ["interrupted", "recovered"]


@pytest.mark.parametrize("pause", ["pass", "flow.odb.stop_vm_scheduler()", "flow.odb.stop_vm_worker()"])
@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("sys.exit(3)", 3), ("1 / 0", 1)])
def test_exit_with_work_queued(pause, ending, code):
    result = run_program(f"""
        import sys, threading
        x = flow.zeros(1 << 20)
        {pause}
        for _ in range(100):
            x += 1
        threading.Thread(target=lambda: print(x.tolist()[0])).start()
        {ending}
    """)
    assert (result.returncode, result.stdout) == (code, "100.0\n")
    assert [line for line in result.stderr.splitlines() if line[0] != " "] == (
        ["Traceback (most recent call last):", "ZeroDivisionError: division by zero"] if code == 1 else []
    )


def test_an_unread_error_is_reported_at_exit():
    result = run_program("flow.ones(10)[flow.tensor([20])]")
    assert "IndexError" in result.stderr and "'<string>', line 2" in result.stderr


def test_a_flood_of_ops_blocks_the_producer_and_levels_off():
    source = """
        import os, resource

        def usage():
            handles, threads = (len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task"))
            return handles, threads, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

        def flood(count):
            x, slow, longest = flow.zeros(4), flow.ones(512, 512), 0
            for index in range(count):
                x = x + 1
                if index % 50 == 0:
                    slow @ slow
                if index % 5000 == 0:
                    longest = max(longest, len(flow.odb.pending()))
            assert x[0].item() == count
            return longest

        def shapes(first, count):
            for size in range(first, first + count):
                assert (flow.ones(size, 3) * 2).sum().item() == 6 * size

        flood(20_000), shapes(1, 1000)
        before = usage()
        longest = flood(100_000)
        shapes(1001, 2000)
        after = usage()
        print(longest <= 2049, after[:2] == before[:2], after[2] - before[2] < 20)
    """
    assert output_of(source, BRAIDFLOW_NUM_THREADS="2") == ["True"] * 3


@pytest.mark.huge
def test_more_elements_than_32_bits_count(tmp_path):
    count = 2**31 + 8
    x = flow.ones(count, dtype=flow.uint8)
    x[-2] = 9
    assert (x.sum().item(), x.argmax().item()) == (count + 8, count - 2)
    flow.save(x, tmp_path / "huge.pt")
    del x
    loaded = flow.load(tmp_path / "huge.pt")
    assert (loaded.shape, loaded[-3:].tolist(), loaded.sum().item()) == ((count,), [1, 9, 1], count + 8)
    check = f"import torch; assert torch.load({str(tmp_path / 'huge.pt')!r})[-2] == 9"
    subprocess.run([sys.executable, "-c", check], check=True)
