"""Profiler ranges: every instruction runs inside one, and programs may add their own."""

from __future__ import annotations

import contextlib
import enum
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from braidflow import _native
from braidflow.runtime import sites


class Kind(enum.IntEnum):
    """A queued instruction has SUBMIT, SCHEDULE and RUN, one on each thread; one that ran at its call has only RUN.

    On an accelerator, RUN covers an op's queueing, and DEVICE its kernels.
    """

    USER = 0
    SUBMIT = 1
    SCHEDULE = 2
    RUN = 3
    DEVICE = 4


class Range(NamedTuple):
    name: str
    thread: str
    thread_id: int
    start_nanoseconds: int
    end_nanoseconds: int
    kind: Kind
    # The rest describe the instruction, whose ranges share a sequence number; without one it is zero.
    sequence: int
    site: sites.Site
    input_shapes: Sequence[Sequence[int]]
    output_shapes: Sequence[Sequence[int]]
    # Two for each multiply-add of a product; otherwise one an element for each pass of arithmetic.
    operations: float
    # The sizes of its inputs and outputs.
    bytes: float

    @property
    def seconds(self) -> float:
        return (self.end_nanoseconds - self.start_nanoseconds) / 1e9


# While the profiler is on, each accelerator in use, and NumPy, has an entry here, which yields its ranges at the end.
timelines: dict[Any, Any] | None = None
# For ops that bypass the VM, whose own sequence numbers are positive.
sequences = itertools.count(-1, -1)


def range_push(name: str) -> None:
    _native.range_push(name)


def range_pop() -> None:
    if not _native.range_pop():
        raise RuntimeError("range_pop: this thread has no open range; call range_push first")


def run_here(name: str, function: Callable[..., Any], arrays: Sequence[Any], attributes: Sequence[Any]) -> Any:
    """Calls an op's function of arrays, as a range that the profiler counts like a kernel's."""
    if (recorded := timelines) is None:
        _native.range_push(name)
        try:
            return function(*arrays, *attributes)
        finally:
            _native.range_pop()
    start = time.monotonic_ns()
    results = function(*arrays, *attributes)
    times, thread = (start, time.monotonic_ns()), (threading.current_thread().name, threading.get_native_id())
    inputs = [each for each in arrays if isinstance(each, np.ndarray)]
    outputs = [np.asarray(each) for each in (results if isinstance(results, tuple) else [results])]
    shapes = [each.shape for each in inputs], [each.shape for each in outputs]
    size = sum(each.nbytes for each in inputs + outputs)
    run = Range(name, *thread, *times, Kind.RUN, next(sequences), sites.call_site(), *shapes, 0, size)
    recorded.setdefault("numpy", []).append(run)
    return results


@contextlib.contextmanager
def recording() -> Iterator[list[Range]]:
    """Yields a list that holds, once the block ends, the ranges of the work submitted inside it."""
    global timelines
    ranges: list[Range] = []
    _native.wait_for_rest()
    if _native.set_profiling(True):
        raise RuntimeError("the profiler is already on; end the other profile first")
    timelines = {}
    try:
        yield ranges
        _native.wait_for_rest()
    finally:
        _native.set_profiling(False)
        used, timelines = list((timelines or {}).values()), None
        for name, thread, thread_id, start, end, kind, sequence, site, program in _native.take_ranges():
            thread = thread.decode(errors="replace")
            ranges.append(
                Range(name, thread, thread_id, start, end, Kind(kind), sequence, sites.resolve(site), *program)
            )
        for timeline in used:
            ranges.extend(timeline)


def _forget_timelines() -> None:
    """A child cannot read its parent's devices."""
    if timelines:
        timelines.clear()


os.register_at_fork(after_in_child=_forget_timelines)
