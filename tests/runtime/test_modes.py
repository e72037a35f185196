"""However the VM is set up or paused, results equal those of running every op at its call, bit for bit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runtime.support import output_of


def digests(*arguments, **environment):
    program = Path(__file__).with_name("random_programs.py")
    command = [sys.executable, program, *arguments]
    return subprocess.check_output(command, env=os.environ | environment, text=True, timeout=200).split()


@pytest.fixture(scope="module")
def synchronous():
    found = digests(ONEFLOW_VM_MULTI_THREAD="0")
    assert len(set(found)) == 12
    return found


@pytest.mark.parametrize("arguments", [[], ["--pauses"]])
@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"ONEFLOW_VM_COMPUTE_ON_WORKER_THREAD": "0"},
        {"ONEFLOW_VM_THREAD_MIN_ONLINE_MICROSECONDS": "0"},
        {"ONEFLOW_VM_THREAD_MIN_ONLINE_MICROSECONDS": "500", "BRAIDFLOW_NUM_THREADS": "3"},
        {"ONEFLOW_VM_MULTI_THREAD": "0"},
    ],
    ids=str,
)
def test_random_programs(synchronous, environment, arguments):
    assert digests(*arguments, **environment) == synchronous


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, ["flow-worker", "flow-scheduler", "flow-worker"]),
        ({"ONEFLOW_VM_COMPUTE_ON_WORKER_THREAD": "0"}, ["flow-scheduler", "flow-scheduler"]),
        ({"ONEFLOW_VM_MULTI_THREAD": "0"}, ["caller"]),
        ({"ONEFLOW_VM_MULTI_THREAD": "1", "BRAIDFLOW_VM_MULTI_THREAD": "0"}, ["caller"]),
    ],
    ids=str,
)
def test_which_thread_runs_kernels_and_which_exist(environment, expected):
    source = """
        import pathlib, threading
        with flow.profiler.profile() as profile:
            flow.ones(1 << 20)
        run = next(each for each in profile.events() if each.kind.name == "RUN")
        names = [path.read_text().strip() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
        print("caller" if run.thread_id == threading.get_native_id() else run.thread)
        print(*sorted(name for name in names if name in ("flow-scheduler", "flow-worker")))
    """
    assert output_of(source, **environment) == expected


@pytest.mark.parametrize(("microseconds", "state"), [("0", "S"), ("10000000", "R")])
def test_an_idle_worker_spins_only_as_long_as_asked(microseconds, state):
    source = """
        import pathlib, time
        flow.ones(1 << 20).sum().item()
        time.sleep(0.3)
        lines = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/stat")]
        print(*(line.split()[2] for line in lines if "(flow-worker)" in line))
    """
    assert output_of(source, ONEFLOW_VM_THREAD_MIN_ONLINE_MICROSECONDS=microseconds) == [state]
