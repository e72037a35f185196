"""One NVIDIA GPU, through CuPy: its stream, memory pools and kernels."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from braidflow.backends import cuda
from braidflow.backends.common.program import GPU_SCHEDULES
from braidflow.backends.cuda import libraries, nvrtc
from braidflow.backends.gpu.driver import Driver, Place
from braidflow.core import settings
from braidflow.core.devices import device
from braidflow.core.shapes import ceil_divide
from braidflow.kernel.targets.c import ENTRY, SourceKernel

_GROUP_SIZE = 128
# Uploads wait in pinned memory, so that the caller need not wait for the stream. Larger ones go straight.
_MOST_STAGED_BYTES = 1 << 28


class Buffer:
    """Memory from the pool, or another library's. `owner` keeps it alive."""

    __slots__ = ("address", "owner", "size", "freed")

    def __init__(self, address: int, owner: Any, size: int = 0, freed: Any = None) -> None:
        self.address, self.owner, self.size, self.freed = address, owner, size, freed

    def __del__(self) -> None:
        if self.size:
            self.freed.append(self.size)


def address_of(place: Place) -> int:
    return 0 if place[0] is None else place[0].address + place[1]


class Context(Driver):
    is_gpu = records = True
    schedules, products = collections.ChainMap(libraries.SCHEDULES, GPU_SCHEDULES), libraries.PRODUCTS

    def __init__(self, place: device) -> None:
        self.index = place.index or 0
        self.activate()
        self.properties = properties = runtime.getDeviceProperties(self.index)
        self.target = nvrtc.target_for(
            f"sm_{properties['major']}{properties['minor']}", properties["multiProcessorCount"]
        )
        self.largest_buffer, self.largest_group = properties["totalGlobalMem"], properties["maxThreadsPerBlock"]
        self.limit = min(self.largest_buffer, settings.MEMORY_LIMIT.get() or self.largest_buffer)
        self.pool, self.pinned_pool = cupy.cuda.MemoryPool(), cupy.cuda.PinnedMemoryPool()
        self.queue = cupy.cuda.Stream(non_blocking=True)
        # A recording thread's launches go to a stream of its own, so that other threads' stay out of its graph.
        self._own = threading.local()
        self._kernels: dict[str, tuple[Any, int]] = {}
        self._lock, self._allocated, self.peak = threading.RLock(), 0, 0
        # The collector may free a buffer at any moment, so it only leaves a note.
        self._freed = collections.deque[int]()
        self._uploads, self._staged = collections.deque[tuple[Any, np.ndarray]](), 0
        super().__init__(place)

    def activate(self) -> None:
        """Makes this the calling thread's GPU."""
        cuda.check_process()
        runtime.setDevice(self.index)

    @property
    def stream(self) -> Any:
        """Where this thread's work goes."""
        self.activate()
        return getattr(self._own, "recording", None) or self.queue

    def allocated(self) -> int:
        with self._lock:
            while self._freed:
                self._allocated -= self._freed.popleft()
            return self._allocated

    def new_buffer(self, size: int) -> Buffer | None:
        self.activate()
        try:
            memory = self.pool.malloc(size)
        except cupy.cuda.memory.OutOfMemoryError:
            return None
        with self._lock:
            self._allocated += size
            self.peak = max(self.peak, self.allocated())
        return Buffer(memory.ptr, memory, size, self._freed)

    def pinned_array(self, size: int) -> np.ndarray:
        self.activate()
        return np.frombuffer(self.pinned_pool.malloc(size), np.uint8, size)

    def constant_buffer(self, words: np.ndarray) -> Buffer:
        self.activate()
        memory = self.pool.malloc(words.nbytes)
        self.write(buffer := Buffer(memory.ptr, memory), words)
        return buffer

    def free_cached(self) -> None:
        self.synchronize()
        self.pool.free_all_blocks()
        self.pinned_pool.free_all_blocks()

    def identity_of(self, buffer: Buffer) -> int:
        return buffer.address

    def misalignment(self, buffer: Buffer, offset: int) -> int:
        return buffer.address + offset

    def copy(self, destination: Place, source: Place, size: int) -> None:
        stream = self.stream.ptr
        runtime.memcpyAsync(address_of(destination), address_of(source), size, runtime.memcpyDeviceToDevice, stream)

    def _download(self, destination: np.ndarray, source: Place) -> Any:
        stream = self.stream
        runtime.memcpyAsync(
            destination.ctypes.data, address_of(source), destination.nbytes, runtime.memcpyDeviceToHost, stream.ptr
        )
        return stream.record()

    def read(self, buffer: Buffer, destination: np.ndarray, offset: int) -> None:
        self._download(destination, (buffer, offset)).synchronize()

    def read_later(self, source: Place, size: int) -> Callable[[], np.ndarray]:
        done = self._download(array := self.pinned_array(size), source)

        def wait() -> np.ndarray:
            self.activate()
            done.synchronize()
            return array

        return wait

    def write(self, buffer: Buffer, source: np.ndarray, is_pinned: bool = False) -> None:
        stream, is_staged = self.stream, not is_pinned and source.nbytes <= _MOST_STAGED_BYTES
        if is_staged:
            source, given = self.pinned_array(source.nbytes), source
            source[:] = given.reshape(-1).view(np.uint8)
        runtime.memcpyAsync(buffer.address, source.ctypes.data, source.nbytes, runtime.memcpyHostToDevice, stream.ptr)
        if not is_staged and not is_pinned:
            return stream.synchronize()
        with self._lock:
            self._uploads.append((stream.record(), source))
            self._staged += source.nbytes
            while self._uploads and (self._staged > _MOST_STAGED_BYTES or self._uploads[0][0].done):
                self._uploads[0][0].synchronize()
                self._staged -= self._uploads.popleft()[1].nbytes
        return None

    def compiled(self, kernel: SourceKernel) -> tuple[Any, int]:
        if kernel.symbol not in self._kernels:
            self.activate()
            module = cupy.cuda.Module()
            module.load(nvrtc.machine_code(kernel.text, self.target.cpu))
            self._kernels.setdefault(kernel.symbol, (module.get_function(ENTRY), kernel.group_size or _GROUP_SIZE))
        return self._kernels[kernel.symbol]

    def launch(self, compiled: tuple[Any, int], tasks: int, arguments: Sequence[Any]) -> None:
        function, size = compiled
        function((ceil_divide(tasks, size),), (size,), tuple(map(_argument, arguments)), 0, self.stream)

    def record(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        self.activate()
        stream = cupy.cuda.Stream(non_blocking=True)
        # Relaxed, since the pool may have to grow meanwhile.
        stream.begin_capture(runtime.streamCaptureModeRelaxed)
        self._own.recording = stream
        try:
            enqueue()
        finally:
            self._own.recording = None
            graph = stream.end_capture()
        return lambda: graph.launch(self.stream)

    def mark(self) -> Any:
        self.activate()
        return self.queue.record(cupy.cuda.Event())

    def seconds_between(self, first: Any, second: Any) -> float:
        self.activate()
        second.synchronize()
        return cupy.cuda.get_elapsed_time(first, second) / 1e3

    def synchronize(self) -> None:
        self.activate()
        self.queue.synchronize()


def _argument(value: Any) -> Any:
    """CuPy passes an array of one element by value, which is how a structure travels."""
    if type(value) is bytes:
        return np.frombuffer(value, f"V{len(value)}")
    return value.address if type(value) is Buffer else 0 if value is None else value
