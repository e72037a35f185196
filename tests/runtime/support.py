import contextlib
import threading

import numpy as np

from braidflow.runtime import host
from tests.support import run_program

# Enough elements that an op goes to the worker, and is shared among the pool's threads.
LARGE = 1 << 20


def output_of(source, **environment):
    """The words that a program prints; it must end well."""
    result = run_program(source, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def floats(tensor):
    """For host work: the memory of a float32 tensor, without waiting for it."""
    return tensor._storage.bytes().view(np.float32)


@contextlib.contextmanager
def held_back(*tensors):
    """Work on these tensors that is submitted inside the block stays queued until it ends."""
    gate = threading.Event()
    host.submit("gate", lambda: gate.wait(30), updated=[each._storage for each in tensors])
    try:
        yield
    finally:
        gate.set()
