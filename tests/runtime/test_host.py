import threading

import numpy as np
import pytest

import braidflow as flow
from braidflow.runtime import host
from tests.runtime.support import LARGE, floats, held_back


def test_host_work_and_kernels_keep_program_order():
    x, seen = flow.zeros(LARGE), []
    with held_back(x):
        for _ in range(4):
            x.add_(1)
            host.submit("read", lambda: seen.append(floats(x)[-1]), read=[x._storage])
            x.add_(1)
            before = x * 1
            host.submit("double", lambda: np.multiply(floats(x), 2, out=floats(x)), updated=[x._storage])
    assert (x.mean().item(), before.mean().item(), seen) == (60, 30, [1, 5, 13, 29])


def test_kernels_run_while_unrelated_host_work_does():
    x, gate, opened = flow.ones(LARGE), threading.Event(), []
    host.submit("wait", lambda: opened.append(gate.wait(30)), read=[x._storage])
    assert (x * 2).mean().item() == 2
    gate.set()
    flow.synchronize()
    assert opened == [True]


def test_work_on_memory_shared_with_numpy_ends_before_the_call_does():
    array = np.zeros(4, np.float32)
    x = flow.from_numpy(array)
    host.submit("fill", lambda: floats(x).fill(3), updated=[x._storage])
    assert array.tolist() == [3] * 4


class Unusual(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "raised"), [(ValueError, ValueError), (Unusual, RuntimeError), (SystemExit, RuntimeError)]
)
def test_an_error_spoils_what_the_work_writes(error, raised):
    def fail():
        raise error("no luck")

    x, calls = flow.empty(4), []
    host.submit("receive", fail, created=[x._storage])
    host.submit("skipped", lambda: calls.append("skipped"), read=[x._storage])
    host.submit("unrelated", lambda: calls.append("unrelated"))
    with pytest.raises(raised, match=r"receive: .*no luck.*test_host.py"):
        (x + 1).tolist()
    flow.synchronize()
    assert calls == ["unrelated"]


def test_a_refused_submission_leaves_nothing_queued():
    calls = []
    with pytest.raises(TypeError):
        host.submit(None, lambda: calls.append("refused"))
    host.submit("accepted", lambda: calls.append("accepted"))
    flow.synchronize()
    assert calls == ["accepted"]


def test_a_full_queue_makes_the_caller_wait():
    x = flow.zeros(1)

    def submit():
        for _ in range(10_000):
            x.add_(1)

    thread = threading.Thread(target=submit)
    with held_back(x):
        thread.start()
        while x._version < 2000:
            thread.join(0.01)
        thread.join(0.2)
        assert x._version < 10_000
    thread.join()
    assert x.item() == 10_000
