"""Where a value lies while a plan runs, and which windows on it its physical layout can express."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from braidflow.core import strides
from braidflow.core.meta import Layout
from braidflow.graph.ir import Frame, Value


@dataclass(eq=False)
class Buffer:
    """A run of memory: an input's or a constant's, if it has a `source`, and otherwise the plan's own."""

    size: int
    # Of the tensor that stands for it, if it is passed in or out.
    layout: Layout | None = None
    source: Value | None = None
    # The position of the last node that reads what it holds now.
    needed_until: float = -1


class Place(NamedTuple):
    buffer: Buffer
    layout: Layout
    # In bytes.
    offset: int = 0

    @staticmethod
    def fresh(layout: Layout, source: Value | None = None) -> Place:
        return Place(Buffer(layout.span * layout.meta.dtype.itemsize, layout, source), layout)

    @property
    def is_dense(self) -> bool:
        return strides.is_dense(self.layout.meta.shape, self.layout.physical)

    @property
    def fills_buffer(self) -> bool:
        return self.is_dense and self.layout.meta.numel * self.layout.meta.dtype.itemsize == self.buffer.size

    def matches(self, layout: Layout) -> bool:
        """Whether its elements lie as this layout's would."""
        own = self.layout
        return (
            own.meta.shape == layout.meta.shape
            and own.meta.dtype.itemsize == layout.meta.dtype.itemsize
            and strides.equivalent(own.meta.shape, own.physical, layout.physical)
        )

    def through(self, frame: Frame) -> Place | None:
        """None when strides cannot reach the frame's elements."""
        whole, layout, offset = frame
        if not layout.meta.numel:
            return Place(self.buffer, layout, self.offset)
        if self.matches(whole):
            return Place(self.buffer, layout, self.offset + offset)
        itemsize = whole.meta.dtype.itemsize
        runs = _runs(whole.meta.shape, whole.strides, self.layout.physical)
        if runs is None or layout.meta.dtype.itemsize != itemsize:
            return None
        shape = layout.meta.shape
        moves = [offset // itemsize, *(stride if size > 1 else 0 for size, stride in zip(shape, layout.strides))]
        repeats = [1, *(size - 1 for size in shape)]
        physical = [0] * len(moves)
        for size, stride, real in runs:
            digits = [move // stride for move in moves]
            if sum(digit * repeat for digit, repeat in zip(digits, repeats)) >= size:
                return None
            moves = [move % stride for move in moves]
            physical = [total + digit * real for total, digit in zip(physical, digits)]
        if any(moves):
            return None
        steps = tuple([step if size > 1 else 1 for size, step in zip(shape, physical[1:])])
        return Place(self.buffer, Layout(layout.meta, layout.strides, steps), self.offset + physical[0] * itemsize)


def overlaps_itself(layout: Layout) -> bool:
    return layout.meta.numel > 0 and _runs(layout.meta.shape, layout.strides, layout.physical) is None


def _runs(shape: Sequence[int], logical: Sequence[int], physical: Sequence[int]) -> list[tuple[int, int, int]] | None:
    """(size, logical stride, physical stride), outermost first, merged where both allow. None if elements overlap."""
    runs: list[tuple[int, int, int]] = []
    reach = 0
    for stride, size, real in sorted(zip(logical, shape, physical)):
        if size == 1:
            continue
        if stride <= reach:
            return None
        reach += (size - 1) * stride
        if runs and (stride, real) == (runs[0][0] * runs[0][1], runs[0][0] * runs[0][2]):
            runs[0] = (size * runs[0][0], *runs[0][1:])
        else:
            runs.insert(0, (size, stride, real))
    return runs
