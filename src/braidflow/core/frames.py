"""A view's elements within its storage, and where they lie if the storage is laid out privately."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from braidflow.core import strides
from braidflow.core.meta import Layout


class Frame(NamedTuple):
    """The elements that `layout` reaches from `offset` bytes into a value, were the value laid out as `whole`."""

    whole: Layout
    layout: Layout
    offset: int

    def __repr__(self) -> str:
        return f"strides={self.layout.strides}, offset={self.offset // self.layout.meta.dtype.itemsize}"

    def within(self, actual: Layout) -> tuple[Layout, int] | None:
        """The view's layout and offset if the value lies as `actual`. None when strides cannot reach the elements."""
        whole, layout, offset = self
        if not layout.meta.numel:
            return layout, 0
        if lie_alike(actual, whole):
            return layout, offset
        itemsize = whole.meta.dtype.itemsize
        runs = _runs(whole.meta.shape, whole.strides, actual.physical)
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
        return Layout(layout.meta, layout.strides, steps), physical[0] * itemsize


def lie_alike(first: Layout, second: Layout) -> bool:
    return (
        first.meta.shape == second.meta.shape
        and first.meta.dtype.itemsize == second.meta.dtype.itemsize
        and strides.equivalent(first.meta.shape, first.physical, second.physical)
    )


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
