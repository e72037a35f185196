"""How much of a GPU's memory is in use, in bytes. Asking about a GPU that has not been used gives zero."""

from __future__ import annotations

from typing import Any

from braidflow.backends import cuda
from braidflow.backends.cuda import presence
from braidflow.core import devices

__all__ = [
    "empty_cache",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
]

# A pool shrinks when it is emptied, so its size is noted before that.
_reserved_peaks: dict[devices.device, int] = {}


def _used_context(device: Any) -> Any:
    return cuda.contexts.get(presence.place_of(device))


def memory_allocated(device: Any = None) -> int:
    """What tensors and graphs hold."""
    context = _used_context(device)
    return 0 if context is None else context.allocated()


def max_memory_allocated(device: Any = None) -> int:
    context = _used_context(device)
    return 0 if context is None else context.peak


def memory_reserved(device: Any = None) -> int:
    """What is allocated, and what is kept for reuse."""
    context = _used_context(device)
    if context is None:
        return 0
    context.activate()
    return context.pool.total_bytes()


def max_memory_reserved(device: Any = None) -> int:
    return max(memory_reserved(device), _reserved_peaks.get(presence.place_of(device), 0))


def reset_peak_memory_stats(device: Any = None) -> None:
    context = presence.context_of(device)
    context.peak = context.allocated()
    _reserved_peaks.pop(context.device, None)


reset_max_memory_allocated = reset_peak_memory_stats


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """The GPU's free and total memory, which other processes share."""
    presence.context_of(device).activate()
    return cuda.load_cupy().cuda.runtime.memGetInfo()


def empty_cache() -> None:
    """Gives the memory that is kept for reuse back to the driver. `braidflow.memory.empty_cache` is the CPU's."""
    for place, context in list(cuda.contexts.items()):
        _reserved_peaks[place] = max_memory_reserved(place)
        context.empty_cache()
