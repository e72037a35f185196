"""Workers that raise, die or hang, and consumers that leave."""

import os
import signal
import textwrap
import time
from pathlib import Path

import pytest

from tests.support import run_program

# The second worker, and only it, calls `fault`.
PRELUDE = """
import multiprocessing, os, signal, sys, time
from braidflow.utils.data import DataLoader

def loader(fault, **options):
    collate = lambda index: fault() if index == 1 else index
    return DataLoader(range(50), None, collate_fn=collate, num_workers=2, **options)

def hang():
    time.sleep(600)

def report(batches):
    try:
        list(batches)
    except Exception as error:
        print(type(error).__name__, error)
    print("left:", len(multiprocessing.active_children()))
"""


def output_of(source):
    result = run_program(PRELUDE + textwrap.dedent(source))
    assert result.returncode == 0 and not result.stderr, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("batches", "phrases"),
    [
        ("loader(lambda: {}['key'])", ["KeyError Caught KeyError in DataLoader worker process 1.\n", "<lambda>"]),
        (
            "loader(lambda: b'\\xff'.decode())",
            ["RuntimeError Caught UnicodeDecodeError in DataLoader worker process 1"],
        ),
        ("loader(lambda: lambda: 0)", ["worker process 1", "pickle"]),
        ("loader(lambda: flow.ones(2)[flow.tensor([5])])", ["IndexError Caught IndexError", "worker process 1"]),
        ("loader(int, worker_init_fn=lambda index: 1 / index)", ["ZeroDivisionError Caught", "worker process 0"]),
        ("loader(lambda: sys.exit(3))", ["RuntimeError DataLoader worker 1 (pid", "exit code 3"]),
        ("loader(lambda: signal.raise_signal(signal.SIGKILL))", ["RuntimeError DataLoader worker 1 (pid", "signal 9"]),
        ("loader(hang, timeout=2, in_order=False)", ["RuntimeError DataLoader timed out", "worker 1 (pid"]),
    ],
)
def test_a_failure_names_its_worker_and_leaves_no_process(batches, phrases):
    output = output_of(f"import gc; gc.disable(); report({batches})")
    assert all(phrase in output for phrase in phrases) and output.endswith("left: 0\n"), output


def test_a_persistent_loader_replaces_dead_workers():
    output = output_of("""
        batches = loader(int, persistent_workers=True)
        list(batches)
        multiprocessing.active_children()[0].kill()
        report(batches)
        print(len(list(batches)))
    """)
    assert "exited unexpectedly" in output and output.endswith("left: 0\n50\n")


def test_stopping_early_or_finishing_leaves_no_process_or_file():
    output = output_of("""
        list(loader(int))
        files = len(os.listdir("/proc/self/fd"))
        for fault in (int, hang):
            for batch in loader(fault):
                break
            report([])
        finished = iter(loader(int))
        report(finished)
        print(len(os.listdir("/proc/self/fd")) - files)
    """)
    assert output == "left: 0\n" * 3 + "0\n"


def test_a_later_fork_leaves_the_workers_alone():
    output = output_of("""
        outer = [iter(loader(int))]
        list(loader(outer.clear))
        print(len(list(outer[0])))
    """)
    assert output == "50\n"


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("ending", ["sys.exit()", "signal.raise_signal(signal.SIGKILL)"])
def test_workers_end_with_their_parent(ending):
    source = f"""
        batches = iter(loader(hang))
        next(batches)
        print(*[child.pid for child in multiprocessing.active_children()], flush=True)
        {ending}
    """
    workers = [int(each) for each in run_program(PRELUDE + textwrap.dedent(source)).stdout.split()]
    deadline = time.monotonic() + 20
    while (left := list(filter(is_running, workers))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in left:
        os.kill(process, signal.SIGKILL)
    assert len(workers) == 2 and not left


def test_an_interrupt_is_the_parents_alone():
    output = output_of("""
        def interrupt():
            signal.raise_signal(signal.SIGINT)
            os.kill(os.getppid(), signal.SIGINT)
            hang()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        ready = multiprocessing.Event()
        batches = iter(loader(lambda: ready.wait() and interrupt()))
        try:
            ready.set()
            list(batches)
        except KeyboardInterrupt:
            print("interrupted")
        del batches
        report([])
    """)
    assert output == "interrupted\nleft: 0\n"
