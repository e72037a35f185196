"""NVIDIA's GPUs. A `device` argument is an index, a name such as "cuda:1", or None for the current one."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

from braidflow.backends import cuda as _backend
from braidflow.backends.cuda import presence as _presence
from braidflow.core import devices as _devices
from braidflow.core.errors import OutOfMemoryError as OutOfMemoryError
from braidflow.cuda import amp as amp
from braidflow.cuda import memory, nvtx, random, streams
from braidflow.cuda.memory import *
from braidflow.cuda.random import *
from braidflow.cuda.streams import *
from braidflow.ops.generator import default_generator as _default_generator
from braidflow.ops.tensor_types import CUDA_TYPES as _CUDA_TYPES
from braidflow.runtime import threads, tracebacks


def is_available() -> bool:
    return _presence.is_available()


def device_count() -> int:
    return _presence.gpu_count()


def init() -> None:
    _presence.context_of()


def is_initialized() -> bool:
    return bool(_backend.contexts)


def current_device() -> int:
    return _presence.context_of().device.index


def _is_no_gpu(device: Any) -> bool:
    """As in PyTorch, a negative index, which is what a CPU tensor's `get_device()` gives, selects nothing."""
    return isinstance(device, int) and device < 0


def set_device(device: Any) -> None:
    """Chooses the GPU that "cuda" means in this thread."""
    if not _is_no_gpu(device):
        _devices.defaults.cuda_index = _presence.context_of(device).device.index


class device:
    """Inside the block, "cuda" means this GPU."""

    def __init__(self, device: Any) -> None:
        self.idx = -1 if device is None or _is_no_gpu(device) else _presence.place_of(device).index
        self._outer: list[int] = []

    def __enter__(self) -> None:
        outer = _devices.defaults.cuda_index
        set_device(self.idx)
        self._outer.append(outer)

    def __exit__(self, *exception: object) -> None:
        _devices.defaults.cuda_index = self._outer.pop()


class device_of(device):
    """Inside the block, "cuda" means the GPU of this tensor or storage, if it is on one."""

    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.is_cuda else None)


def synchronize(device: Any = None) -> None:
    """Waits for the work queued on the GPU, and for the host's work that it may be waiting for."""
    streams.default_stream(device).synchronize()
    threads.synchronize()


class _CudaDeviceProperties(NamedTuple):
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    max_threads_per_multi_processor: int
    warp_size: int
    L2_cache_size: int


def get_device_properties(device: Any = None) -> _CudaDeviceProperties:
    found = _presence.context_of(device).properties
    keys = "major minor totalGlobalMem multiProcessorCount maxThreadsPerMultiProcessor warpSize l2CacheSize"
    return _CudaDeviceProperties(found["name"].decode(), *(found[key] for key in keys.split()))


def get_device_name(device: Any = None) -> str:
    return get_device_properties(device).name


def get_device_capability(device: Any = None) -> tuple[int, int]:
    properties = get_device_properties(device)
    return properties.major, properties.minor


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """cuBLAS and cuDNN have bfloat16 from Ampere on."""
    return is_available() and get_device_capability()[0] >= 8


def is_current_stream_capturing() -> bool:
    """No code of the user's runs while a graph is recorded."""
    return False


def _refuse_capture(*arguments: Any, **keywords: Any) -> NoReturn:
    raise NotImplementedError(
        "CUDA graphs cannot be captured by hand; use nn.Graph or braidflow.compile, which replay as CUDA graphs"
    )


graph = graph_pool_handle = make_graphed_callables = _refuse_capture


class CUDAGraph:
    __init__ = _refuse_capture


def __getattr__(name: str) -> Any:
    if name == "default_generators":
        return (_default_generator,) * device_count()
    if name in _CUDA_TYPES:
        return _CUDA_TYPES[name]
    raise AttributeError(f"module 'braidflow.cuda' has no attribute {name!r}")


tracebacks.guard(globals(), *map(vars, [memory, nvtx, random, streams]))
