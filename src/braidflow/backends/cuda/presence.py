"""Whether there is a GPU. Programs that never use one ask this too, so without NVIDIA's driver CuPy is not imported."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from braidflow.backends import cuda
from braidflow.core import devices


@functools.cache
def gpu_count() -> int:
    """A forked child inherits the answer, which it could not get from the driver."""
    try:
        ctypes.CDLL("libcuda.so.1")
        return cuda.device_count()
    except (OSError, RuntimeError):
        return 0


def is_available() -> bool:
    return bool(cuda.contexts) or gpu_count() > 0


def place_of(device: Any = None) -> devices.device:
    """The GPU that an index or a name means; None is the current one."""
    place = devices.resolve("cuda" if device is None else device)
    if place.type != "cuda":
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return place if place.sbp is None else devices.resolve("cuda")


def context_of(device: Any = None) -> Any:
    """It raises if that GPU is not there, and says what is missing."""
    return cuda.driver(place_of(device))
