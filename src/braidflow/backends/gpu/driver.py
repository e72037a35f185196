"""What an accelerator's driver provides. It has one queue, which runs in order, so freed memory is reusable at once."""

from __future__ import annotations

import abc
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from braidflow._native import Storage
from braidflow.backends.common.program import GPU_SCHEDULES, Schedule
from braidflow.backends.gpu import ordering
from braidflow.backends.gpu.plan import DevicePlan
from braidflow.backends.gpu.replay import Replay
from braidflow.core import dtypes
from braidflow.core.devices import device
from braidflow.core.errors import OutOfMemoryError
from braidflow.core.meta import Layout
from braidflow.kernel.targets.c import SourceKernel
from braidflow.kernel.targets.processor import Target
from braidflow.runtime import debugging, threads
from braidflow.runtime.memory import human

T = TypeVar("T")
# A buffer and a byte offset.
Place = tuple[Any, int]


class DeviceStorage:
    """A tensor's memory on an accelerator. An empty one has no buffer."""

    __slots__ = ("driver", "buffer", "nbytes", "aliases", "pinned", "token", "__weakref__")
    shared = borrowed = False

    def __init__(self, driver: Driver, buffer: Any, nbytes: int) -> None:
        self.driver, self.buffer, self.nbytes, self.aliases, self.pinned = driver, buffer, nbytes, None, False
        # What stands for it in the VM, if an op on it was submitted while odb was in use.
        self.token: Storage | None = None

    def settle(self, write: bool) -> None:
        """Waits until the device's queue has the ops that must precede a read, or a write, and raises their errors."""
        if (token := self.token) is not None:
            is_over = not debugging.is_active()
            token.wait(write or is_over)
            if is_over:
                self.token = None

    def read(self, destination: np.ndarray, offset: int) -> None:
        self.settle(False)
        self.driver.read(self.buffer, destination, offset)

    def read_later(self, offset: int, size: int) -> Callable[[], np.ndarray]:
        self.settle(False)
        return self.driver.read_later((self.buffer, offset), size)

    def write(self, source: np.ndarray, is_pinned: bool = False) -> None:
        self.settle(True)
        self.driver.write(self.buffer, source, is_pinned)

    def wait(self, *arguments: Any) -> NoReturn:
        raise TypeError(f"this needs a tensor's memory on the CPU, but it is on {self.driver.device}; use .cpu() first")

    bytes = to_dlpack = wait
    address = property(wait)


class Driver(abc.ABC):
    """Any thread may call any method."""

    target: Target
    # The budget for tensors, and the most that one buffer may hold.
    limit: int
    largest_buffer: int
    # Whether work is cut into many small tasks, and the most of them that a work-group may have.
    is_gpu: bool
    largest_group: int
    schedules: Mapping[str, Schedule] = GPU_SCHEDULES
    # A vendor's library for products, by op name: see `products.epilogue.product_schedule`.
    products: Mapping[str, Schedule] = {}
    # Whether such a library has a device to plan for and run on. If not, its calls are only described and validated.
    runs_libraries = False
    # Whether it has `record`.
    records = False

    def __init__(self, place: device) -> None:
        self.device, self.replays = place, weakref.WeakSet[Replay]()
        threads.device_waits.append(self.synchronize)

    def allocate(self, size: int, op: str, layout: Layout | None) -> Any:
        if layout is not None and layout.meta.dtype is dtypes.float64 and not self.target.has_float64:
            raise TypeError(f"{op}: {self.device} has no float64; use float32 there, or the CPU")
        buffer = self._within_limit(size)
        if size and buffer is None and ordering.has_calls():
            ordering.rest()
            buffer = self._within_limit(size)
        if size and buffer is None and self.replays:
            self._release_replays()
            buffer = self._within_limit(size)
        if size and buffer is None:
            raise OutOfMemoryError(
                f"can't allocate memory on {self.device}: you tried to allocate {size} bytes ({human(size)}) in {op}, "
                f"for {'its working memory' if layout is None else layout.meta}. {human(self.allocated())} are in use, "
                f"the limit is {human(self.limit)}, and one tensor may have {human(self.largest_buffer)}. "
                "Use smaller tensors, or free some."
            )
        return DeviceStorage(self, buffer, size)

    def _within_limit(self, size: int) -> Any:
        fits = 0 < size <= self.largest_buffer and self.allocated() + size <= self.limit
        return self.new_buffer(size) if fits else None

    def _release_replays(self) -> None:
        for replay in list(self.replays):
            replay.release()

    def synchronize(self) -> None:
        """Waits for every op submitted so far, including those that the VM has yet to queue."""
        ordering.catch_up()
        self.drain()

    def empty_cache(self) -> None:
        self._release_replays()
        self.free_cached()

    def record(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """What queues again the launches and copies that `enqueue` makes now, which are not run."""
        raise NotImplementedError

    def pinned_array(self, size: int) -> np.ndarray:
        """Bytes of the host's that the device can copy while the program goes on."""
        raise NotImplementedError

    def identity_of(self, buffer: Any) -> Hashable:
        """Equal for buffers that a recording cannot tell apart."""
        raise NotImplementedError

    def misalignment(self, buffer: Any, offset: int) -> int:
        """A number with the same remainders by small powers of two as the address."""
        return offset

    def plan(self, name: str, inputs: Any, outputs: Any, temporaries: Any, launches: Any, summary: Any) -> DevicePlan:
        return DevicePlan(self, name, inputs, outputs, temporaries, launches, summary)

    def tuned(self, problem: str, candidates: Sequence[T], trial: Callable[[T], Callable[[], Any]]) -> T:
        """The fastest for this class of problem if that is known, or else the first. A trial queues one run."""
        return candidates[0]

    @abc.abstractmethod
    def allocated(self) -> int: ...

    @abc.abstractmethod
    def new_buffer(self, size: int) -> Any:
        """None if the device is out of memory."""

    @abc.abstractmethod
    def constant_buffer(self, words: np.ndarray) -> Any: ...

    @abc.abstractmethod
    def read(self, buffer: Any, destination: np.ndarray, offset: int) -> None:
        """It waits for the queue."""

    @abc.abstractmethod
    def read_later(self, source: Place, size: int) -> Callable[[], np.ndarray]:
        """Queues a copy to the host, and gives what waits for its bytes. Any thread may call that."""

    @abc.abstractmethod
    def write(self, buffer: Any, source: np.ndarray, is_pinned: bool = False) -> None:
        """The source may be changed as soon as it returns, unless it `is_pinned`."""

    @abc.abstractmethod
    def copy(self, destination: Place, source: Place, size: int) -> None: ...

    @abc.abstractmethod
    def free_cached(self) -> None: ...

    @abc.abstractmethod
    def mark(self) -> Any:
        """The moment at which the device finishes what is queued now."""

    @abc.abstractmethod
    def seconds_between(self, first: Any, second: Any) -> float:
        """It waits for the second mark."""

    @abc.abstractmethod
    def compiled(self, kernel: SourceKernel) -> Any: ...

    @abc.abstractmethod
    def launch(self, compiled: Any, tasks: int, arguments: Sequence[Any]) -> None: ...

    @abc.abstractmethod
    def drain(self) -> None:
        """Waits for what the queue has now."""
