"""One OpenCL device: its context, queue, memory pool and programs."""

from __future__ import annotations

import atexit
import collections
import contextlib
import ctypes
import hashlib
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from braidflow.backends import opencl
from braidflow.backends.gpu import ordering
from braidflow.backends.gpu.driver import Driver, Place, T
from braidflow.backends.gpu.tuning import Tuner
from braidflow.backends.gpu.waiting import await_in_naps
from braidflow.core import settings
from braidflow.core.devices import device
from braidflow.core.errors import OutOfMemoryError
from braidflow.core.shapes import round_up
from braidflow.kernel import disk_cache
from braidflow.kernel.targets.c import ENTRY, SourceKernel
from braidflow.kernel.targets.processor import Dialect, Target

_GROUP_SIZE = 128
# The caller stays at most two such runs of launches ahead of the device.
_LAUNCHES_AHEAD = 256
# Plans keep their own programs alive, so an entry that leaves the table costs one read of the disk cache at most.
_MOST_PROGRAMS = 2048
_NO_LOCK = contextlib.nullcontext()


class _Compiled:
    """Threads share the program. A kernel object holds its arguments, so a launch borrows one.

    They are kept for any thread to use, since pyopencl never frees the code that it generates for each.
    """

    def __init__(self, program: Any, group_size: int, kernel: Any) -> None:
        self.program, self.group_size, self.idle = program, group_size, [kernel]


class Context(Driver):
    def __init__(self, place: device, hardware: Any) -> None:
        self.hardware = hardware
        self.context = cl.Context([hardware])
        self.queue = cl.CommandQueue(self.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self.pool = MemoryPool(ImmediateAllocator(self.queue))
        self.limit = min(hardware.global_mem_size, settings.MEMORY_LIMIT.get() or hardware.global_mem_size)
        self.largest_buffer = hardware.max_mem_alloc_size
        self.largest_group = min(hardware.max_work_group_size, hardware.max_work_item_sizes[0])
        style = settings.OPENCL_STYLE.get() or ("cpu" if hardware.type == cl.device_type.CPU else "gpu")
        self.is_gpu = style == "gpu"
        # What compiled binaries and tuned sizes are valid for.
        self.identity = " | ".join([hardware.platform.version, hardware.vendor, hardware.name, hardware.driver_version])
        self.target = Target(
            "opencl",
            self.identity,
            "",
            4 * (1 if self.is_gpu else hardware.preferred_vector_width_float),
            0,
            hardware.local_mem_size,
            dialect=Dialect(),
            has_float64=bool(hardware.double_fp_config),
            task_elements=1 if self.is_gpu else Target.task_elements,
            wanted_tasks=hardware.max_compute_units * (256 if self.is_gpu else 8),
        )
        is_exact = hardware.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = "-w" + " -cl-fp32-correctly-rounded-divide-sqrt" * bool(is_exact)
        self._tuner = Tuner(f"{self.identity} | {style}", self.queue.finish, cl.Error)
        self._programs: dict[str, _Compiled] = {}
        self._compiling = threading.Lock()
        self._enqueuing = threading.RLock()
        self._process = os.getpid()
        self._launches = itertools.count(1)
        self._marks: collections.deque[Any] = collections.deque([None], maxlen=2)
        super().__init__(place)
        atexit.register(self._finish)
        os.register_at_fork(before=self._rest, after_in_parent=self._enqueuing.release, after_in_child=self._abandon)

    def _finish(self) -> None:
        if os.getpid() == self._process:
            self.queue.finish()

    def _wait(self, event: Any) -> None:
        self.queue.flush()
        await_in_naps(lambda: event.command_execution_status <= cl.command_execution_status.COMPLETE)
        event.wait()

    def drain(self) -> None:
        """Comes before a blocking copy, which cannot be left once the device has the host's address."""
        self._wait(self.mark())

    def _rest(self) -> None:
        """The driver's threads do not survive a fork, so none may hold a lock that freeing a kernel takes."""
        ordering.rest()
        self._enqueuing.acquire()
        self._finish()

    def _abandon(self) -> None:
        """A child never releases the context or its queue, which would wait for those threads."""
        self._enqueuing.release()
        for each in (self.context, self.queue, self.pool, *self._marks):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))

    def free_cached(self) -> None:
        opencl.check_process()
        self.pool.free_held()

    def tuned(self, problem: str, candidates: Sequence[T], trial: Callable[[T], Callable[[], Any]]) -> T:
        return self._tuner.choose(problem, candidates, trial, bool(settings.OPENCL_TUNE.get()))

    def allocated(self) -> int:
        return self.pool.active_bytes

    def new_buffer(self, size: int) -> Any:
        opencl.check_process()
        if self.pool.managed_bytes + size > self.limit:
            self.pool.free_held()
        try:
            return self.pool.allocate(size)
        except cl.Error as error:
            # The pool rounds sizes up, perhaps beyond the largest buffer.
            if isinstance(error, cl.MemoryError) or error.code == cl.status_code.INVALID_BUFFER_SIZE:
                return None
            raise

    def constant_buffer(self, words: np.ndarray) -> Any:
        opencl.check_process()
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=words)

    def read(self, buffer: Any, destination: np.ndarray, offset: int) -> None:
        self.drain()
        cl.enqueue_copy(self.queue, destination, buffer, src_offset=offset)

    def read_later(self, source: Place, size: int) -> Callable[[], np.ndarray]:
        opencl.check_process()
        array = np.empty(size, np.uint8)
        done = cl.enqueue_copy(self.queue, array, source[0], src_offset=source[1], is_blocking=False)
        self.queue.flush()

        def wait() -> np.ndarray:
            self._wait(done)
            return array

        return wait

    def write(self, buffer: Any, source: np.ndarray, is_pinned: bool = False) -> None:
        self.drain()
        cl.enqueue_copy(self.queue, buffer, source)

    def copy(self, destination: Place, source: Place, size: int) -> None:
        opencl.check_process()
        cl.enqueue_copy(
            self.queue, destination[0], source[0], byte_count=size, src_offset=source[1], dst_offset=destination[1]
        )

    def mark(self) -> Any:
        opencl.check_process()
        return cl.enqueue_marker(self.queue)

    def seconds_between(self, first: Any, second: Any) -> float:
        self._wait(second)
        return (second.profile.end - first.profile.end) / 1e9

    def _program(self, kernel: SourceKernel) -> Any:
        key = "opencl_" + hashlib.sha256(repr((kernel.symbol, self.identity, self._options)).encode()).hexdigest()[:40]
        if (binary := disk_cache.read(key)) is not None:
            # A driver may refuse a binary of its own, and then it compiles the source again.
            with contextlib.suppress(cl.Error):
                return cl.Program(self.context, [self.hardware], [binary]).build(self._options)
        # pyopencl would otherwise keep a second cache.
        program = cl.Program(self.context, kernel.text).build(self._options, cache_dir=False)
        disk_cache.write(key, program.get_info(cl.program_info.BINARIES)[0])
        return program

    def compiled(self, kernel: SourceKernel) -> _Compiled:
        opencl.check_process()
        with self._compiling:
            if kernel.symbol not in self._programs:
                program = self._program(kernel)
                first = cl.Kernel(program, ENTRY)
                most = first.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.hardware)
                size = kernel.group_size or (min(_GROUP_SIZE, most) if self.is_gpu else 1)
                if len(self._programs) >= _MOST_PROGRAMS:
                    del self._programs[next(iter(self._programs))]
                self._programs[kernel.symbol] = _Compiled(program, size, first)
            return self._programs[kernel.symbol]

    def launch(self, compiled: _Compiled, tasks: int, arguments: Sequence[Any]) -> None:
        opencl.check_process()
        try:
            kernel = compiled.idle.pop()
        except IndexError:
            with self._compiling:
                kernel = cl.Kernel(compiled.program, ENTRY)
        for index, argument in enumerate(arguments):
            kernel.set_arg(index, argument)
        size = compiled.group_size
        try:
            # A fork waits for the VM's worker with the lock held.
            with _NO_LOCK if ordering.this_thread.is_worker else self._enqueuing:
                event = cl.enqueue_nd_range_kernel(self.queue, kernel, (round_up(tasks, size),), (size,))
        except cl.MemoryError as error:
            # Some drivers give a buffer its memory only now.
            raise OutOfMemoryError(f"can't allocate memory on {self.device} ({error}). Free some tensors.") from None
        finally:
            compiled.idle.append(kernel)
        if next(self._launches) % _LAUNCHES_AHEAD == 0:
            self._marks.append(event)
            self.queue.flush()
            if (earlier := self._marks[0]) is not None:
                self._wait(earlier)
