"""The allocator's budget and counters, in bytes."""

from __future__ import annotations

from braidflow import _native
from braidflow.core import settings
from braidflow.runtime.limits import usable_memory

# The rest is left to the interpreter and other programs, so that users meet our error and not the kernel's killer.
_BUDGET_SHARE = 0.9


def allocated() -> int:
    """What live tensors hold."""
    return _native.memory_counters()[0]


def cached() -> int:
    """What the allocator keeps for reuse."""
    in_use, reserved, _, _ = _native.memory_counters()
    return reserved - in_use


def peak() -> int:
    """The most that `allocated` has been since `reset_peak`."""
    return _native.memory_counters()[2]


def limit() -> int:
    return _native.memory_counters()[3]


def reset_peak() -> None:
    _native.reset_peak_memory()


def empty_cache() -> None:
    """Waits for queued work, and gives cached memory back to the system."""
    _native.empty_cache()


_configured = settings.MEMORY_LIMIT.get()
_native.set_memory_limit(int(usable_memory() * _BUDGET_SHARE) if _configured is None else _configured)
