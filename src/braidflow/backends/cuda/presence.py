"""Whether there is a GPU. Programs that never use one ask this too, so without NVIDIA's driver CuPy is not imported."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from braidflow.backends.drivers import Backend
from braidflow.core import devices
from braidflow.runtime.memory import human


def load_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise RuntimeError(f"CUDA needs the cuda extra ({error}): pip install 'braidflow[cuda]'") from None
    return cupy


class Cuda(Backend):
    title, caveat = "CUDA", "compiled, not yet run on a GPU"
    dlpack_type, pins_memory = 2, True

    def find(self) -> range:
        runtime = load_cupy().cuda.runtime
        try:
            return range(runtime.getDeviceCount())
        except runtime.CUDARuntimeError as error:
            if "NoDevice" in str(error):
                raise RuntimeError("CUDA's driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES") from None
            raise RuntimeError(f"CUDA needs NVIDIA's driver, release 580 or later, and found none ({error})") from None

    def describe(self, hardware: int) -> str:
        found = load_cupy().cuda.runtime.getDeviceProperties(hardware)
        sizes = f"{found['multiProcessorCount']} multiprocessors, {human(found['totalGlobalMem'])}"
        return f"{found['name'].decode()} (sm_{found['major']}{found['minor']}), {sizes}"

    def is_available(self) -> bool:
        return bool(self.contexts) or gpu_count() > 0


backend = Cuda("cuda")
is_available = backend.is_available


@functools.cache
def gpu_count() -> int:
    """A forked child inherits the answer, which it could not get from the driver."""
    try:
        ctypes.CDLL("libcuda.so.1")
        return backend.device_count()
    except (OSError, RuntimeError):
        return 0


def place_of(device: Any = None) -> devices.device:
    """The GPU that an index or a name means; None is the current one."""
    place = devices.resolve("cuda" if device is None else device)
    if place.type != "cuda":
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return place if place.sbp is None else devices.resolve("cuda")


def context_of(device: Any = None) -> Any:
    """It raises if that GPU is not there, and says what is missing."""
    return backend.driver(place_of(device))
