"""Profiler ranges: every instruction runs inside one, and programs may add their own."""

from __future__ import annotations

import contextlib
import enum
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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


# While the profiler is on, each accelerator in use has an entry here, which yields its ranges at the end.
timelines: dict[Any, Any] | None = None


def range_push(name: str) -> None:
    _native.range_push(name)


def range_pop() -> None:
    if not _native.range_pop():
        raise RuntimeError("range_pop: this thread has no open range; call range_push first")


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
