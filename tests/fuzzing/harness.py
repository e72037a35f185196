"""Runs a reader's cases in a child process, under caps on memory and processor time.

A case is `function(random, folder)`: it writes a damaged file and reads it. It must return, or raise what its module's
`is_refusal` accepts. `python -m tests.fuzzing.harness checkpoints.zip_format 17 18` repeats case 17.
"""

import collections
import faulthandler
import importlib
import json
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Time on the processor, which a busy machine does not stretch.
CASE_SECONDS = 3
MORE_ADDRESSES, MORE_RESIDENT_BYTES = 2 << 30, 256 << 20
_ENVIRONMENT = {"BRAIDFLOW_MEMORY_LIMIT": "64MiB", "BRAIDFLOW_NUM_THREADS": "1", "BRAIDFLOW_FULL_TRACEBACKS": "1"}


class Choices(random.Random):
    def __init__(self, number):
        super().__init__(number)
        self.number = number


def _status(name):
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) << 10


def _outcome(module, case, number):
    peak = _status("VmHWM")
    with tempfile.TemporaryDirectory() as folder:
        signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
        try:
            case(Choices(number), Path(folder))
            outcome = "read"
        except Exception as error:
            outcome = "refused" if module.is_refusal(error) else traceback.format_exc(-4)[-2000:]
        signal.setitimer(signal.ITIMER_PROF, 0)
    growth = _status("VmHWM") - peak
    return f"it took {growth >> 20} MiB more, and then: {outcome}" if growth > MORE_RESIDENT_BYTES else outcome


def _work(reader, start, stop):
    module = importlib.import_module(f"tests.fuzzing.{reader.partition('.')[0]}")
    # Making the samples is no part of a case's time or memory.
    getattr(module, "prepare", lambda: None)()
    resource.setrlimit(resource.RLIMIT_AS, (_status("VmSize") + MORE_ADDRESSES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The signal's own action ends the process, even within native code.
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    for number in range(start, stop):
        print(json.dumps(outcome := _outcome(module, getattr(module, reader.partition(".")[2]), number)), flush=True)
        # A high peak would hide the next.
        if outcome.startswith("it took"):
            return


def run(reader, start, stop):
    """How many cases were read and refused, and by number what went wrong in the others."""
    outcomes = []
    while start + len(outcomes) < stop:
        command = [sys.executable, "-m", "tests.fuzzing.harness", reader, str(start + len(outcomes)), str(stop)]
        environment = os.environ | _ENVIRONMENT
        child = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, timeout=600 + stop - start)
        outcomes += map(json.loads, child.stdout.splitlines())
        errors = child.stderr.decode(errors="replace")
        assert child.returncode <= 0, errors
        if child.returncode:
            outcomes.append(
                f"{signal.Signals(-child.returncode).name}: {errors[errors.rfind('Current thread') :][:1500]}"
            )
    faults = {number: each for number, each in enumerate(outcomes, start) if each not in ("read", "refused")}
    return collections.Counter(each for each in outcomes if each in ("read", "refused")), faults


if __name__ == "__main__":
    _work(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
