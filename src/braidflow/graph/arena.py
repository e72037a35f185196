"""Lays buffers out in one block of memory, so that those that are never alive together share it."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Hashable, Mapping

from braidflow.core.shapes import round_up

_ALIGNMENT = 64


def plan_arena(buffers: Mapping[Hashable, tuple[int, int, int]]) -> tuple[dict[Hashable, int], int]:
    """From each buffer's (size, first task, last task) to its offset, and the arena's size."""
    starting, ending = collections.defaultdict(list), collections.defaultdict(list)
    for buffer, (size, first, last) in buffers.items():
        starting[first].append((round_up(size, _ALIGNMENT), buffer))
        ending[last].append((round_up(size, _ALIGNMENT), buffer))
    offsets: dict[Hashable, int] = {}
    # Free ranges below `top`, as (start, end), in order.
    gaps: list[tuple[int, int]] = []
    top = peak = 0
    for moment in sorted({*starting, *ending}):
        for size, buffer in sorted(starting[moment], key=lambda entry: -entry[0]):
            fitting = [(end - start, index) for index, (start, end) in enumerate(gaps) if end - start >= size]
            if not fitting:
                offsets[buffer], top = top, top + size
                continue
            index = min(fitting)[1]
            offsets[buffer], end = gaps[index]
            gaps[index : index + 1] = [(offsets[buffer] + size, end)] if offsets[buffer] + size < end else []
        peak = max(peak, top)
        for size, buffer in ending[moment]:
            if size:
                _release(gaps, offsets[buffer], offsets[buffer] + size)
        if gaps and gaps[-1][1] == top:
            top = gaps.pop()[0]
    return offsets, peak


def _release(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    index = bisect.bisect(gaps, (start, end))
    if index < len(gaps) and gaps[index][0] == end:
        end = gaps.pop(index)[1]
    if index and gaps[index - 1][1] == start:
        index -= 1
        start = gaps.pop(index)[0]
    gaps.insert(index, (start, end))
