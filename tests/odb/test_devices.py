"""odb on accelerators. The oracle is what the same program does on the CPU."""

import subprocess
import sys
import textwrap
import threading

import pytest

import braidflow as flow
from braidflow import _native, odb, profiler
from braidflow.backends.drivers import driver_of
from braidflow.runtime.ranges import Kind
from tests.accelerators import on_each_accelerator
from tests.odb.support import running_again  # noqa: F401

HELD = "needs the result of queued work"

pytestmark = on_each_accelerator


class Scores(flow.nn.Graph):
    def build(self, x):
        shifted = (x + 1).exp()
        return shifted.cumsum(1)


def ones(device):
    return flow.ones(2, 3).to(device)


def listed(instructions):
    """Numbered from the first."""
    first = instructions[0].id if instructions else 0
    return [
        each._replace(id=each.id - first, waits_for=[number - first for number in each.waits_for])
        for each in instructions
    ]


def refusal(read):
    with pytest.raises(RuntimeError, match=HELD) as caught:
        read()
    return str(caught.value)


def paused(device):
    x = ones(device)
    odb.stop_vm_scheduler()
    y = x + 1
    z = y.exp()
    x.add_(1)
    yield listed(odb.pending()), refusal(y.tolist), refusal(flow.synchronize)
    yield listed(odb.step()), y.tolist(), refusal(z.tolist), refusal(x.tolist)
    odb.restart_vm_scheduler()
    yield x.tolist(), round(z.cpu().sum().item(), 3), odb.pending()


def at_a_breakpoint(device):
    x, other = ones(device), ones("cpu")
    odb.break_on("exp")
    y = x + 1
    z = y.exp()
    other.add_(1)
    yield odb.wait(), listed(odb.pending()), y.tolist(), refusal(z.tolist), refusal(other.tolist)
    odb.clear_breakpoints()
    odb.restart_vm_worker()
    yield round((z + 1).cpu().sum().item(), 3)


def at_a_nan(device):
    x = ones(device)
    odb.stop_on_nan(infinity=False)
    y = x + -2
    logs = y.log()
    z = logs + 1
    yield odb.wait(), listed(odb.pending()), refusal(z.tolist), y.tolist(), repr(logs.tolist())
    odb.restart_vm_worker()
    yield repr(z.tolist())


def through_a_graph(device):
    x, graph = ones(device), Scores()
    graph(x), graph(x)
    odb.break_on("cumsum")
    odb.stop_vm_worker()
    result = graph(x)
    yield listed(odb.pending()), listed(odb.step()), listed(odb.pending()), refusal(result.tolist)
    odb.restart_vm_worker()
    yield odb.wait()
    odb.clear_breakpoints()
    odb.restart_vm_worker()
    yield round(result.cpu().sum().item(), 3)


def with_a_bad_index(device):
    x, rows = ones(device), flow.tensor([5]).to(device)
    odb.stop_vm_worker()
    spoiled = x[rows] + 1
    unharmed = x + 1
    odb.restart_vm_worker()
    for _ in range(2):
        with pytest.raises(IndexError) as caught:
            spoiled.tolist()
        yield str(caught.value), unharmed.tolist(), (x + 1).tolist()


@pytest.mark.parametrize("program", [paused, at_a_breakpoint, at_a_nan, through_a_graph, with_a_bad_index])
def test_a_device_shows_what_the_cpu_shows(device, program):
    seen = [list(program(place)) for place in ("cpu", device)]
    assert seen[0] and seen[1] == seen[0]


def test_nothing_reaches_the_device_until_it_is_stepped(device, monkeypatch):
    x, driver, launches = ones(device), driver_of(device), []
    own = driver.launch
    monkeypatch.setattr(driver, "launch", lambda *arguments: launches.append(own(*arguments)))
    odb.stop_vm_worker()
    y = (x + 1) + 1
    for count in range(2):
        assert len(launches) == count
        for wait in (getattr(flow, device.type).synchronize, lambda: y.to("cpu", non_blocking=True)):
            refusal(wait)
        odb.step()
    assert len(launches) == 2 and y.tolist() == [[3.0] * 3] * 2


def test_a_held_op_keeps_its_buffers_until_it_has_run_or_been_skipped(device):
    driver, rows = driver_of(device), flow.tensor([5]).to(device)
    before = driver.allocated()
    odb.stop_vm_worker()
    results = [flow.tensor([[float(number)] * 3] * 2).to(device) + 1 for number in range(4)]
    results[0][rows].exp()
    odb.restart_vm_worker()
    assert [each.tolist()[0][0] for each in results] == [1, 2, 3, 4]
    del results
    with pytest.raises(IndexError):
        flow.synchronize()
    assert driver.allocated() <= before


def test_memory_runs_out_at_the_users_line(device, monkeypatch):
    x, driver = ones(device), driver_of(device)
    odb.stop_vm_worker()
    with monkeypatch.context() as patch, pytest.raises(flow.OutOfMemoryError, match="in exp"):
        patch.setattr(driver, "limit", 0)
        x.exp()
    assert odb.pending() == []


def test_a_drivers_error_spoils_the_result_and_names_the_line(device, monkeypatch):
    def refuse(*arguments):
        raise flow.OutOfMemoryError("no room")

    x = ones(device)
    odb.stop_vm_worker()
    y = x + 1
    with monkeypatch.context() as patch:
        patch.setattr(driver_of(device), "launch", refuse)
        (instruction,) = odb.step()
    odb.restart_vm_worker()
    with pytest.raises(flow.OutOfMemoryError, match=f"add: no room .*test_devices.py', line {instruction.line}"):
        y + 1
    assert (x + 1).tolist() == [[2.0] * 3] * 2


def test_another_thread_waits_for_the_restart(device):
    x, seen = ones(device), []
    odb.stop_vm_worker()
    x.add_(1)
    reader = threading.Thread(target=lambda: seen.append((x + 1).tolist()))
    reader.start()
    reader.join(0.2)
    assert not seen
    odb.restart_vm_worker()
    reader.join()
    assert seen == [[[3.0] * 3] * 2]


def test_ops_bypass_the_vm_again_afterwards(device):
    x = ones(device)
    odb.stop_vm_worker()
    x.add_(1)
    odb.restart_vm_worker()
    submitted = _native.submitted()
    assert (x + 1).tolist() == [[3.0] * 3] * 2 and _native.submitted() == submitted


def test_the_profiler_times_ops_that_the_vm_orders(device):
    x, graph = ones(device), Scores()
    graph(x)
    odb.break_on("sin")
    with profiler.profile() as recorded, profiler.record_function("all"):
        graph(x + 1)
    ran, timed = (
        {each.sequence: (each.name, each.site) for each in recorded.events() if each.kind is kind}
        for kind in (Kind.RUN, Kind.DEVICE)
    )
    assert len(ran) == 3 and timed == ran
    assert all(row.device_time_total == row.op_time_total > 0 for row in recorded.key_averages())


def test_fork_and_exit_while_paused(device):
    script = f"""
        import atexit, os, sys
        atexit.register(lambda: os.getpid() == parent and print(x.tolist()))
        import braidflow as flow
        parent, x = os.getpid(), flow.ones(2, 3).to("{device}")
        flow.odb.break_on("exp")
        x.add_(1)
        for _ in range(2):
            if not (child := os.fork()):
                flow.synchronize()
                sys.exit(int(flow.ones(3).sum().item()))
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            flow.odb.stop_vm_worker()
            x.add_(1)
    """
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"3\n3\n{[[4.0] * 3] * 2}\n", "")
