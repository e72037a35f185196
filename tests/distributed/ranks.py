"""Runs a function of a test module on real ranks."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_ranks(count, function, *arguments, timeout=240, check=True, **environment):
    """Each rank imports the function's module and calls it. Keep PyTorch out of such modules: it is slow to import."""
    module = ".".join(Path(inspect.getfile(function)).relative_to(ROOT).with_suffix("").parts)
    program = f"from {module} import {function.__name__}; {function.__name__}(*{arguments!r})"
    command = [
        Path(sys.executable).with_name("mpiexec"),
        "-n",
        str(count),
        sys.executable,
        "-m",
        "mpi4py",
        "-c",
        program,
    ]
    environment = {"BRAIDFLOW_NUM_THREADS": "1", "BRAIDFLOW_VM_THREAD_MIN_ONLINE_MICROSECONDS": "0"} | environment
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, cwd=ROOT, env=os.environ | environment
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
