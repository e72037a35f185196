from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import braidflow as flow
from braidflow.runtime.limits import usable_cores
from tests.runtime.support import LARGE, output_of
from tests.support import run_program


@pytest.fixture
def thread_count_restored():
    count = flow.get_num_threads()
    yield
    flow.set_num_threads(count)


def test_threads_are_named_and_start_when_first_needed():
    source = """
        import pathlib, time

        def names():
            every = (path.read_text().strip() for path in pathlib.Path("/proc/self/task").glob("*/comm"))
            return sorted(name for name in every if name.startswith("flow-"))

        print(flow.get_num_threads(), (flow.ones(4) + 1).sum().item(), len(names()))
        (flow.ones(1 << 22) + 1).sum().item()
        # A thread names itself, which a busy machine may delay.
        while len(names()) < 4:
            time.sleep(0.01)
        print(*names())
    """
    names = ["flow-pool-1", "flow-pool-2", "flow-scheduler", "flow-worker"]
    assert output_of(source, BRAIDFLOW_NUM_THREADS="3") == ["3", "8.0", "0", *names]


def test_the_default_count_follows_the_affinity():
    source = """
        import os, sys
        print(flow.get_num_threads(), flush=True)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os.execv(sys.executable, [sys.executable, "-c", "import braidflow; print(braidflow.get_num_threads())"])
    """
    assert output_of(source, BRAIDFLOW_NUM_THREADS="") == [str(usable_cores()), "1"]


@pytest.mark.parametrize(("count", "error"), [(0, RuntimeError), (2**70, RuntimeError), (1.5, TypeError)])
def test_bad_counts(count, error):
    before = flow.get_num_threads()
    with pytest.raises(error):
        flow.set_num_threads(count)
    assert flow.get_num_threads() == before


def test_results_do_not_depend_on_the_thread_count():
    # A process each, since a plan made for one count would be reused for the next.
    source = """
        import hashlib
        flow.manual_seed(0)
        x = flow.randn(1031, 1021)
        for result in (x, x.sum(), x.sum(0), x.mean(1), (x * x).sqrt() + x[0], x.t().contiguous()):
            print(hashlib.sha256(result.numpy().tobytes()).hexdigest())
    """
    assert output_of(source, BRAIDFLOW_NUM_THREADS="1") == output_of(source, BRAIDFLOW_NUM_THREADS="5")


def test_the_count_may_change_while_work_is_queued(thread_count_restored):
    x = flow.zeros(LARGE)
    for count in (4, 1, 3, 2) * 5:
        flow.set_num_threads(count)
        assert flow.get_num_threads() == count
        x += 1
    assert np.all(x.numpy() == 20)


def test_several_python_threads_at_once():
    shared, total = flow.ones(LARGE // 8), flow.zeros(LARGE // 8)

    def work(number):
        weight = flow.full((), float(number), requires_grad=True)
        for size in range(1, 20):
            total.add_(shared)
            ((shared * weight).mean() * flow.ones(size + number).mean() * weight).backward()
        return weight.grad.item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == pytest.approx([2 * 19 * number for number in range(8)])
    assert np.all(total.numpy() == 8 * 19)


def test_fork_with_work_queued():
    source = """
        import os
        from braidflow.runtime import host
        x = flow.zeros(1 << 20)
        for _ in range(50):
            x += 1
        host.submit("nothing", int, updated=[x._storage])
        if (child := os.fork()) == 0:
            host.submit("nothing", int, updated=[x._storage])
            print((x * 2).mean().item(), flush=True)
            os._exit(0)
        print(os.waitpid(child, 0)[1], (x + 1).mean().item())
    """
    assert output_of(source, BRAIDFLOW_NUM_THREADS="2") == ["100.0", "0", "51.0"]


def test_fork_while_another_thread_submits_and_compiles(tmp_path):
    source = """
        import os, threading
        x, stop = flow.zeros(1 << 16), threading.Event()

        def work():
            while not stop.is_set():
                for dtype in (flow.int8, flow.int16, flow.int32, flow.float16):
                    x.add_(1).to(dtype).sum().item()

        thread = threading.Thread(target=work)
        thread.start()
        for _ in range(5):
            if (child := os.fork()) == 0:
                os._exit(int((x - x).sum().item()))
            print(os.waitpid(child, 0)[1])
        stop.set()
        thread.join()
    """
    assert output_of(source, BRAIDFLOW_CACHE_DIR=str(tmp_path)) == ["0"] * 5


def test_exit_finishes_queued_work_and_reports_an_unseen_error():
    result = run_program("""
        from braidflow.runtime import host
        x = flow.zeros(1 << 20)
        for _ in range(50):
            x += 1
        host.submit("last", lambda: print("finished"), read=[x._storage])
        host.submit("unseen", lambda: 1 / 0)
    """)
    assert (result.returncode, result.stdout) == (0, "finished\n")
    assert "ZeroDivisionError: unseen" in result.stderr


def test_ctrl_c_ends_every_kind_of_wait_and_loses_no_work():
    source = """
        import signal, threading
        from braidflow.runtime import host
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x, gate, count = flow.zeros(1), threading.Event(), 0
        x += 0
        host.submit("gate", gate.wait, updated=[x._storage])

        def fill_the_queue():
            global count
            while True:
                x.add_(1)
                count += 1

        def interrupt_once_stuck():
            seen = None
            while seen != count:
                seen = count
                gate.wait(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        for wait in (x.item, flow.synchronize, flow.memory.empty_cache, fill_the_queue):
            try:
                threading.Thread(target=interrupt_once_stuck).start()
                wait()
            except KeyboardInterrupt:
                print("interrupted")
        gate.set()
        print(count < 10_000, x.item() - count in (0, 1))
    """
    assert output_of(source) == ["interrupted"] * 4 + ["True", "True"]


def test_exit_while_a_daemon_thread_waits():
    result = run_program("""
        import threading
        running = threading.Event()

        def work():
            while True:
                (flow.ones(1 << 20) * 2)[flow.tensor([0])].sum().item()
                running.set()

        threading.Thread(target=work, daemon=True).start()
        running.wait()
    """)
    assert (result.returncode, result.stderr) == (0, "")


def test_threads_are_bound_to_cores_only_when_they_fill_them():
    source = """
        import os, pathlib, time
        cores = sorted(os.sched_getaffinity(0))[:2]
        os.sched_setaffinity(0, cores)

        def bindings(threads):
            flow.set_num_threads(threads)
            for _ in range(20):
                flow.ones(1 << 22).sum().item()
                time.sleep(0.005)
            names = {int(path.parent.name): path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")}
            own = [task for task, name in names.items() if name.startswith(("flow-worker", "flow-pool"))]
            return sorted(sorted(os.sched_getaffinity(task)) for task in own)

        print(bindings(len(cores)) == [[core] for core in cores], bindings(3) == [cores] * 3)
    """
    assert output_of(source) == ["True", "True"]
