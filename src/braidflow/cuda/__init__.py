"""What scripts ask before they choose a device. There is no CUDA back end, so whatever needs a GPU raises."""

from __future__ import annotations

from typing import Any, NoReturn

from braidflow.core.errors import OutOfMemoryError as OutOfMemoryError
from braidflow.cuda import amp
from braidflow.runtime import tracebacks


def is_available() -> bool:
    return False


is_initialized = is_current_stream_capturing = is_available


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return False


def device_count() -> int:
    return 0


def manual_seed(seed: int) -> None:
    """Seeds every GPU's generator, of which there are none; as in PyTorch, that is no error."""


manual_seed_all = manual_seed


def empty_cache() -> None:
    """No GPU memory is held. `braidflow.memory.empty_cache` releases the CPU's."""


def _needs_gpu(*arguments: Any, **keywords: Any) -> NoReturn:
    raise RuntimeError("braidflow has no CUDA back end. Check cuda.is_available(), and stay on the CPU.")


init = synchronize = set_device = current_device = device = current_stream = stream = graph = _needs_gpu
get_device_name = get_device_properties = get_device_capability = get_rng_state = set_rng_state = _needs_gpu
memory_allocated = max_memory_allocated = memory_reserved = max_memory_reserved = _needs_gpu
reset_peak_memory_stats = mem_get_info = _needs_gpu


class Stream:
    __init__ = _needs_gpu


class StreamContext:
    __init__ = _needs_gpu


class CUDAGraph:
    __init__ = _needs_gpu


class Event:
    __init__ = _needs_gpu


tracebacks.guard(globals())
