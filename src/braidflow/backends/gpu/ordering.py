"""While odb is in use, the VM orders an accelerator's ops, so that it can list, hold and step them like any other.

Each call becomes a native plan whose kernel calls back into Python to queue one launch. Each device storage is
stood for by a token: an empty storage of the CPU's, which carries the VM's record of its uses and errors.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from braidflow import _native
from braidflow._native import Executor, Kind, Storage, new_tensor
from braidflow.backends.gpu.timing import Part, timeline_of
from braidflow.core import dtypes
from braidflow.core.meta import contiguous_layout
from braidflow.runtime import debugging, faults, threads

if TYPE_CHECKING:
    from braidflow.backends.gpu.driver import DeviceStorage, Driver

_TOKEN = contiguous_layout((0,), dtypes.uint8)
# The number of the check that failed or zero, the offending value, and its bound.
Report = Sequence[int]
PASSED: Report = (0, 0, 0)


class _Thread(threading.local):
    is_worker = False


this_thread = _Thread()


class Call:
    """One run of a plan. `launch` holds its buffers, so that none is reused before the last step is queued."""

    def __init__(self, driver: Driver, parts: Sequence[Part], steps: Sequence[Any], launch: Callable[[int], Report]):
        self.driver, self.parts, self.steps, self.launch = driver, parts, steps, launch
        self.site = _native.call_site()
        self._start: Any = None
        # The sequence number of its last instruction, once it has one. The profiler keeps this list, and not the call.
        self.last = [0]

    def run_step(self, number: int, index: int) -> Report:
        """Of the part with this number."""
        part, timeline, last = self.parts[number], timeline_of(self.driver), self.last
        if index == part.steps[0]:
            self._start = timeline and self.driver.mark()
        report = self.launch(index)
        if index == part.steps[-1] and timeline is not None and self._start is not None:
            later = len(self.parts) - 1 - number
            timeline.add(part, self.site, lambda: last[0] - later, self._start)
        return report


_calls: dict[int, Call] = {}
_tickets = itertools.count()


def _run_step(arguments: Any, task: int, scratch: Any, reported: Any) -> int:
    """A kernel, as native/pool.h has it. An exception is the check after the step's own."""
    if not this_thread.is_worker:
        # Without one more hold on it, Python would drop this thread's state, with its kernels, after every call.
        ctypes.pythonapi.PyGILState_Ensure()
        this_thread.is_worker = True
    ticket, number, index, process = arguments[:4]
    if process != os.getpid():
        # A child inherits a paused queue, but can neither use the device nor read its tensors.
        return 0
    call = _calls[ticket]
    try:
        check, reported[0], reported[1] = call.run_step(number, index)
    except BaseException as error:
        check, reported[0] = len(call.steps[index].failures) + 1, faults.keep(error)
    if index == len(call.steps) - 1:
        _calls.pop(ticket, None)
    return check


_WORDS = ctypes.POINTER(ctypes.c_int64)
_kernel = ctypes.CFUNCTYPE(ctypes.c_int32, _WORDS, ctypes.c_int64, ctypes.c_void_p, _WORDS)(_run_step)
_KERNEL_ADDRESS = ctypes.cast(_kernel, ctypes.c_void_p).value


def bypasses_vm() -> bool:
    """A predictor's call does, and odb leaves it alone."""
    _native.swap_own_threads(count := _native.swap_own_threads(0))
    return count > 0


def is_needed() -> bool:
    # Without its own threads the VM relies on the caller's GIL, which a step in Python would let go.
    return debugging.is_active() and threads.executor is not Executor.CALLER and not bypasses_vm()


def rest() -> None:
    """Waits until all is done or held, and frees the buffers of calls that an error cut short."""
    _native.wait_for_rest()
    if _calls and not debugging.is_paused():
        submitted = [(ticket, call.last[0]) for ticket, call in list(_calls.items())]
        oldest = min((sequence for sequence, *_ in _native.unfinished()), default=math.inf)
        for ticket, last in submitted:
            if 0 < last < oldest:
                _calls.pop(ticket, None)


def has_calls() -> bool:
    """Whether there are some that this thread can wait for."""
    return bool(_calls) and not this_thread.is_worker


def catch_up() -> None:
    """Waits until the devices' queues have every op submitted so far. It raises if this thread holds one back."""
    if has_calls():
        _native.wait_until(max((call.last[0] for call in list(_calls.values())), default=0))
        rest()


def _token(storage: DeviceStorage) -> Any:
    if storage.token is None:
        storage.token = Storage.allocate(0, "odb", None)
    return new_tensor(storage.token, _TOKEN)


def submit(name: str, call: Call, used: Sequence[tuple[DeviceStorage, Kind]], made: Sequence[DeviceStorage]) -> None:
    """The VM must be at `rest`, or a new token might seem to be in use by what had its block before."""
    ticket, (first, *_) = next(_tickets), call.parts
    steps: list[tuple[Any, ...]] = [
        (_KERNEL_ADDRESS, 1, 0, [ticket, number, index, os.getpid()], [], [*call.steps[index].failures, faults.KEPT])
        for number, part in enumerate(call.parts)
        for index in part.steps
    ]
    inputs = [(kind, _TOKEN, 1, 0) for _, kind in used]
    plan = _native.Plan(name, inputs, [(_TOKEN, 0)] * len(made), [], steps, False, *first.summary)
    if first.site is not None:
        plan.divide([(part.name, part.site, len(part.steps), *part.summary) for part in call.parts])
    tokens = tuple(_token(storage) for storage, _ in used)
    _native.wait_for_room()
    try:
        if steps:
            _calls[ticket] = call
        results = plan.run(tokens)
    finally:
        call.last[0] = _native.submitted()
    for storage, result in zip(made, [results] if len(made) == 1 else results):
        storage.token = result._storage


os.register_at_fork(after_in_child=_calls.clear)
