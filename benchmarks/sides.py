"""The processes that a comparison times in turns."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

WARM_STEPS = 2
# glibc gives large blocks back to the system, so PyTorch pays page faults at every step unless it is told not to.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


class Side:
    """Each line of its input asks for that many timed steps. It sleeps while the others take their turns."""

    def __init__(self, name, arguments, variables=None):
        environment = os.environ | (variables or {})
        self.process = subprocess.Popen([sys.executable, *arguments], stdin=-1, stdout=-1, text=True, env=environment)
        self.name, self.seconds = name, []

    def run(self, steps):
        print(steps, file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"{self.name} ended with the code {self.process.wait()}")
        self.report = json.loads(line)
        # Lets this side's threads stop spinning before the next side starts.
        time.sleep(0.05)
        return self.report

    def close(self):
        self.process.communicate()

    @property
    def median(self):
        return statistics.median(self.seconds)


def trainer(name, variables=None, **settings):
    return Side(name, [Path(__file__).with_name("trainer.py"), json.dumps(settings)], variables)


@contextlib.contextmanager
def busy_process():
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        process.kill()
        process.wait()
