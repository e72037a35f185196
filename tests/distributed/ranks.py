"""Runs a function of a test module on real ranks."""

import contextlib
import inspect
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

from braidflow.distributed import mpiexec

ROOT = Path(__file__).parents[2]
_MARK = "RANKS_TEST_JOB"


def _processes(mark):
    """mpiexec puts each rank in a session of its own, so a job's processes are found by a variable they inherit."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"{_MARK}={mark}".encode() in (folder / "environ").read_bytes():
                found.append(int(folder.name))
    return found


def run_job(command, timeout=240, check=True, **environment):
    """Nothing of the job outlives this. The result's `survivors` are the processes that it had to kill."""
    mark, pipe = uuid.uuid4().hex, subprocess.PIPE
    variables = os.environ | environment | {_MARK: mark}
    job = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True, cwd=ROOT, env=variables
    )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            output = job.communicate(timeout=timeout)
        timed_out = job.returncode is None
        # A process that has been killed may take a moment to go.
        deadline = time.monotonic() + 5
        while not timed_out and _processes(mark) and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        for process in (survivors := _processes(mark)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
    if timed_out:
        output = job.communicate()
    result = subprocess.CompletedProcess(command, job.returncode, *output)
    result.survivors = survivors
    assert not timed_out, f"the job was killed after {timeout} s:\n{result.stdout}{result.stderr}"
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def program_of(function, *arguments):
    module = ".".join(Path(inspect.getfile(function)).relative_to(ROOT).with_suffix("").parts)
    return [
        sys.executable,
        "-u",
        "-c",
        f"from {module} import {function.__name__}; {function.__name__}(*{arguments!r})",
    ]


def run_ranks(count, function, *arguments, timeout=240, check=True, **environment):
    """Each rank imports the function's module and calls it. Keep PyTorch out of such modules: it is slow to import."""
    environment = {"BRAIDFLOW_NUM_THREADS": "1", "BRAIDFLOW_VM_THREAD_MIN_ONLINE_MICROSECONDS": "0"} | environment
    return run_job(mpiexec.command(count, program_of(function, *arguments)), timeout, check, **environment)
