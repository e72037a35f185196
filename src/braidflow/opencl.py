"""The OpenCL devices. A `device` argument is an index, a name such as "opencl:1", or None for the first."""

from __future__ import annotations

import contextlib
from typing import Any

from braidflow.backends import opencl as _backend
from braidflow.backends.gpu import tuning as _tuning
from braidflow.core import devices as _devices
from braidflow.core.errors import CpuFallbackWarning as CpuFallbackWarning
from braidflow.runtime import tracebacks


def _place(device: Any) -> _devices.device:
    place = _devices.resolve(f"opencl:{device or 0}" if device is None or isinstance(device, int) else device)
    if place.type != "opencl":
        raise ValueError(f"expected an OpenCL device, but got {device!r}")
    return place


def device_count() -> int:
    """It makes no context."""
    try:
        return len(_backend.devices())
    except RuntimeError:
        return 0


def is_available() -> bool:
    return device_count() > 0


def tuning() -> contextlib.AbstractContextManager[None]:
    """Inside it, this thread times the tilings of each new class of product. Later processes use the winners too.

    A graph is tuned only if it is compiled inside.
    """
    return _tuning.tuning()


def get_device_name(device: Any = None) -> str:
    return _backend.hardware(_place(device)).name.strip()


def synchronize(device: Any = None) -> None:
    """Waits for the work queued on the device."""
    _backend.driver(_place(device)).synchronize()


def memory_allocated(device: Any = None) -> int:
    """The bytes that tensors hold."""
    context = _backend.contexts.get(_place(device))
    return 0 if context is None else context.allocated()


def empty_cache() -> None:
    """Gives the memory that is kept for reuse back to the drivers."""
    for context in list(_backend.contexts.values()):
        context.empty_cache()


tracebacks.guard(globals())
