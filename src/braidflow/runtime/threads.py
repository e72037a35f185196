"""The runtime's threads: how many run kernels, and what becomes of them at a fork and at exit."""

from __future__ import annotations

import atexit
import operator
import os

from braidflow import _native
from braidflow.core import meta, settings
from braidflow.runtime.limits import usable_cores

MOST_THREADS = 1024


def get_num_threads() -> int:
    return _native.get_threads()


def set_num_threads(count: int) -> None:
    """Sets how many threads run a kernel, the VM's worker included."""
    if not 1 <= operator.index(count) <= MOST_THREADS:
        raise RuntimeError(f"set_num_threads expects a number from 1 to {MOST_THREADS}, but got {count}")
    _native.set_threads(count)


def synchronize() -> None:
    """Waits for all the work submitted so far, and raises the first of its errors that nobody has seen."""
    _native.synchronize()


set_num_threads(min(settings.NUM_THREADS.get() or usable_cores(), MOST_THREADS))
os.register_at_fork(before=_native.drain, after_in_child=_native.restart_after_fork)
os.register_at_fork(
    before=meta.intern_lock.acquire, after_in_parent=meta.intern_lock.release, after_in_child=meta.intern_lock.release
)
atexit.register(synchronize)
