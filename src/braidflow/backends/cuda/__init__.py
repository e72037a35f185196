"""The CUDA back end, and PyTorch's switches of the same name. Nothing touches CUDA before a GPU is asked for."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Any

from braidflow.backends.cuda.switches import matmul as matmul
from braidflow.core.devices import device

if TYPE_CHECKING:
    from braidflow.backends.gpu.driver import Driver

_lock = threading.RLock()
contexts: dict[device, Driver] = {}
_loaded_by: int | None = None


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def check_process() -> None:
    if _loaded_by not in (None, os.getpid()):
        raise RuntimeError("CUDA was in use before this process was forked; start it with the 'spawn' method instead")


def load_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise RuntimeError(f"CUDA needs the cuda extra ({error}): pip install 'braidflow[cuda]'") from None
    return cupy


def is_built() -> bool:
    """Whether the extra is installed."""
    import importlib.util

    return importlib.util.find_spec("cupy") is not None


def device_count() -> int:
    """It raises if there is no GPU, and says what is missing."""
    global _loaded_by
    check_process()
    runtime = load_cupy().cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if "NoDevice" in str(error):
            raise RuntimeError("CUDA's driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES") from None
        raise RuntimeError(f"CUDA needs NVIDIA's driver, release 580 or later, and found none ({error})") from None
    _loaded_by = os.getpid()
    return count


def driver(place: device) -> Driver:
    check_process()
    if place not in contexts:
        with _lock:
            if place not in contexts:
                if (place.index or 0) >= (count := device_count()):
                    raise RuntimeError(f"there is no device {place}: CUDA sees {count}, numbered from 0")
                from braidflow.backends.cuda.context import Context

                contexts[place] = Context(place)
    return contexts[place]
