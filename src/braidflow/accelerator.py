"""The device-neutral questions about accelerators, which CUDA answers. OpenCL is used only where a program names it."""

from __future__ import annotations

from braidflow import cuda
from braidflow.core.devices import device

is_available, device_count, synchronize = cuda.is_available, cuda.device_count, cuda.synchronize
current_device_index, set_device_index, device_index = cuda.current_device, cuda.set_device, cuda.device
current_stream, set_stream, empty_cache = cuda.current_stream, cuda.set_stream, cuda.empty_cache
memory_allocated, max_memory_allocated = cuda.memory_allocated, cuda.max_memory_allocated
memory_reserved, max_memory_reserved = cuda.memory_reserved, cuda.max_memory_reserved
reset_peak_memory_stats = cuda.reset_peak_memory_stats


def current_accelerator(check_available: bool = False) -> device | None:
    return device("cuda") if is_available() else None
