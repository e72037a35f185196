"""One NVIDIA GPU, through CuPy: its stream, memory pools and kernels."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from cupy.cuda.function import CIntptr

from braidflow.backends import cuda
from braidflow.backends.common.program import GPU_SCHEDULES
from braidflow.backends.cuda import libraries, nvrtc
from braidflow.backends.gpu.driver import Driver, Place
from braidflow.backends.gpu.waiting import await_in_naps
from braidflow.core import settings
from braidflow.core.devices import device
from braidflow.core.errors import OutOfMemoryError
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


def _wait(event: Any) -> None:
    await_in_naps(lambda: event.done)
    event.synchronize()


class Context(Driver):
    is_gpu = records = runs_libraries = True
    schedules, products = collections.ChainMap(libraries.SCHEDULES, GPU_SCHEDULES), libraries.PRODUCTS

    def __init__(self, place: device, hardware: int) -> None:
        self.index = hardware
        self.activate()
        self.properties = properties = runtime.getDeviceProperties(self.index)
        nvrtc.check_capability(properties["major"], properties["minor"])
        self.target = nvrtc.target_for(
            f"sm_{properties['major']}{properties['minor']}", properties["multiProcessorCount"]
        )
        self.largest_buffer, self.largest_group = properties["totalGlobalMem"], properties["maxThreadsPerBlock"]
        self.limit = min(self.largest_buffer, settings.MEMORY_LIMIT.get() or self.largest_buffer)
        self.pool, self.pinned_pool = cupy.cuda.MemoryPool(), cupy.cuda.PinnedMemoryPool()
        # A pool cuts any free block, and cannot release one while a piece is in use, so what lasts has its own.
        self._lasting_pool = cupy.cuda.MemoryPool()
        self.queue = cupy.cuda.Stream(non_blocking=True)
        # A recording thread's launches go to this one, so that other threads' stay out of its graph.
        self._recorder, self._recorder_lock = cupy.cuda.Stream(non_blocking=True), threading.Lock()
        self._own = threading.local()
        self._kernels: dict[str, tuple[Any, int]] = {}
        self._lock, self._allocated, self.peak = threading.RLock(), 0, 0
        # The collector may free a buffer at any moment, so it only leaves a note.
        self._freed = collections.deque[int]()
        # Copies under way, each with its event and its pinned memory, which must not be reused before then.
        self._transfers, self._staged = collections.deque[tuple[Any, np.ndarray, int]](), 0
        self._transfers_lock = threading.RLock()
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
        try:
            return np.frombuffer(self.pinned_pool.malloc(size), np.uint8, size)
        except runtime.CUDARuntimeError as error:
            if "MemoryAllocation" not in str(error):
                raise
            raise OutOfMemoryError(f"can't allocate {size} bytes of pinned memory. Pin fewer tensors.") from None

    def own_buffer(self, size: int) -> Buffer:
        """For the back end's own use, outside the tensors' budget."""
        self.activate()
        for _ in range(2):
            with contextlib.suppress(cupy.cuda.memory.OutOfMemoryError):
                memory = self._lasting_pool.malloc(size)
                return Buffer(memory.ptr, memory)
            self.pool.free_all_blocks()
        raise OutOfMemoryError(f"can't allocate memory on {self.device}: {size} bytes to work in. Free some tensors.")

    def constant_buffer(self, words: np.ndarray) -> Buffer:
        self.write(buffer := self.own_buffer(words.nbytes), words)
        return buffer

    def free_cached(self) -> None:
        self.synchronize()
        self._release_transfers()
        for pool in (self.pool, self._lasting_pool, self.pinned_pool):
            pool.free_all_blocks()

    def identity_of(self, buffer: Buffer) -> int:
        return buffer.address

    def misalignment(self, buffer: Buffer, offset: int) -> int:
        return buffer.address + offset

    def copy(self, destination: Place, source: Place, size: int) -> None:
        stream = self.stream.ptr
        runtime.memcpyAsync(address_of(destination), address_of(source), size, runtime.memcpyDeviceToDevice, stream)

    def _transfer(self, destination: int, source: int, size: int, kind: int) -> Any:
        """Gives its event. It is never recorded, since a graph would use the host's memory long after."""
        self.activate()
        runtime.memcpyAsync(destination, source, size, kind, self.queue.ptr)
        return self.queue.record(cupy.cuda.Event(disable_timing=True))

    def drain(self) -> None:
        """Comes before a copy with unpinned memory, which cannot be left once the GPU has its address."""
        self.activate()
        _wait(self.queue.record(cupy.cuda.Event(disable_timing=True)))

    def _hold(self, done: Any, pinned: np.ndarray, uploaded: int = 0) -> None:
        with self._transfers_lock:
            self._transfers.append((done, pinned, uploaded))
            self._staged += uploaded
            self._release_transfers()

    def _release_transfers(self) -> None:
        """Those that have ended. While too much is being uploaded, it waits for all but the newest."""
        with self._transfers_lock:
            held = self._transfers
            while held and (self._staged > _MOST_STAGED_BYTES and len(held) > 1 or held[0][0].done):
                _wait(held[0][0])
                self._staged -= held.popleft()[2]

    def _download(self, destination: np.ndarray, source: Place) -> Any:
        address, size = destination.ctypes.data, destination.nbytes
        return self._transfer(address, address_of(source), size, runtime.memcpyDeviceToHost)

    def read(self, buffer: Buffer, destination: np.ndarray, offset: int) -> None:
        self.drain()
        self._download(destination, (buffer, offset)).synchronize()

    def read_later(self, source: Place, size: int) -> Callable[[], np.ndarray]:
        done = self._download(array := self.pinned_array(size), source)
        self._hold(done, array)

        def wait() -> np.ndarray:
            self.activate()
            _wait(done)
            return array

        return wait

    def write(self, buffer: Buffer, source: np.ndarray, is_pinned: bool = False) -> None:
        if not is_pinned and source.nbytes <= _MOST_STAGED_BYTES:
            source, given, is_pinned = self.pinned_array(source.nbytes), source, True
            source[:] = given.reshape(-1).view(np.uint8)
        if not is_pinned:
            self.drain()
        done = self._transfer(buffer.address, source.ctypes.data, source.nbytes, runtime.memcpyHostToDevice)
        if is_pinned:
            self._hold(done, source, source.nbytes)
        else:
            done.synchronize()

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
        with self._recorder_lock:
            # Relaxed, since the pool may have to grow meanwhile, and other threads carry on.
            self._recorder.begin_capture(runtime.streamCaptureModeRelaxed)
            try:
                self._own.recording = self._recorder
                enqueue()
            except BaseException:
                # Ending a spoilt capture frees the stream, but raises an error that would hide the cause.
                with contextlib.suppress(runtime.CUDARuntimeError):
                    self._recorder.end_capture()
                raise
            finally:
                self._own.recording = None
            graph = self._recorder.end_capture()
        return lambda: graph.launch(self.stream)

    def mark(self) -> Any:
        self.activate()
        return self.queue.record(cupy.cuda.Event())

    def seconds_between(self, first: Any, second: Any) -> float:
        self.activate()
        _wait(second)
        return cupy.cuda.get_elapsed_time(first, second) / 1e3


def _argument(value: Any) -> Any:
    """CuPy passes an array of one element by value, which is how a structure travels."""
    if type(value) is bytes:
        return np.frombuffer(value, f"V{len(value)}")
    return CIntptr(value.address) if type(value) is Buffer else CIntptr(0) if value is None else value
