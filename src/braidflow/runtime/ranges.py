"""Profiler ranges: every instruction runs inside one, and programs may add their own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from braidflow import _native


class Range(NamedTuple):
    name: str
    thread: str
    start_nanoseconds: int
    end_nanoseconds: int

    @property
    def seconds(self) -> float:
        return (self.end_nanoseconds - self.start_nanoseconds) / 1e9


def range_push(name: str) -> None:
    _native.range_push(name)


def range_pop() -> None:
    if not _native.range_pop():
        raise RuntimeError("range_pop: this thread has no open range; call range_push first")


@contextlib.contextmanager
def recording() -> Iterator[list[Range]]:
    """Yields a list that holds, once the block ends, the ranges of the work submitted inside it."""
    ranges: list[Range] = []
    _native.drain()
    _native.set_profiling(True)
    try:
        yield ranges
        _native.drain()
    finally:
        _native.set_profiling(False)
        ranges += map(Range._make, _native.take_ranges())
