"""Sliding windows as tables of addresses, so that kernels read straight from the image with no im2col."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from braidflow.core import dtypes
from braidflow.core.shapes import Shape
from braidflow.kernel import Builder, Pointer, Value
from braidflow.kernel.math import dot, floor, minimum, select


class Window(NamedTuple):
    """Rows are the points of a grid of (image, *spatial); at each one, each tap reads a run of channels.

    With no spatial dimensions and one tap, it is a plain matrix.
    """

    counts: Shape
    # Of the source, for (image, *spatial).
    strides: Shape
    # Of what lies on the grid itself: a convolution's result, or that result's gradient.
    row_strides: Shape
    # For each spatial dimension: the source's size, and how far it moves between rows.
    limits: Shape = ()
    steps: Shape = ()
    # For each tap: its shift in each spatial dimension, then the offset of its weights.
    taps: Sequence[Shape] = ((0,),)

    @property
    def rank(self) -> int:
        return len(self.limits)

    @property
    def rows(self) -> int:
        return math.prod(self.counts)

    def arguments(self) -> dict[str, Any]:
        return {
            "window": (*self.counts, *self.strides, *self.row_strides, *self.limits, *self.steps),
            "tap_count": len(self.taps),
            "taps": [value for tap in self.taps for value in tap],
        }


class WindowWalker:
    """A `Window` inside a kernel."""

    def __init__(self, builder: Builder, rank: int) -> None:
        self.builder, self.rank = builder, rank
        values = iter(builder.integers("window", 5 * rank + 3))
        self.counts, self.strides, self.row_strides, self.limits, self.steps = (
            [next(values) for _ in range(length)] for length in (rank + 1, rank + 1, rank + 1, rank, rank)
        )
        self.tap_count, self.taps = builder.integer("tap_count"), builder.table("taps")

    def weight_offset(self, tap: Value) -> Value:
        return self.taps[tap * (self.rank + 1) + self.rank]

    def tabulate(
        self,
        table: Pointer,
        pitch: Value,
        first: Value,
        count: Value,
        source: Pointer,
        zeros: Pointer,
        on_grid: Pointer,
    ) -> None:
        """Writes lines of `pitch` addresses, for the rows from `first`: one in `on_grid`, then one for each tap.

        A tap that falls in the padding gets `zeros`. Entries past `count` repeat the last row.
        """
        builder, itemsize = self.builder, source.dtype.itemsize
        lanes = builder.target.lanes(dtypes.int64)
        # Most processors cannot divide or multiply vectors of int64. Float64 is exact for any real tensor's size.
        counts, strides, row_strides, steps, (last,) = (
            [each.cast(dtypes.float64) for each in values]
            for values in (self.counts, self.strides, self.row_strides, self.steps, [first + count - 1])
        )
        for row in builder.range(0, pitch, lanes):
            index = minimum(builder.iota(lanes, dtypes.float64) + (first + row).cast(dtypes.float64), last)
            coordinates: list[Value] = []
            for size in reversed(counts[1:]):
                outer = floor((index + 0.5) / size)
                coordinates.insert(0, index - outer * size)
                index = outer
            (table + row).store(
                on_grid.address() + _whole(dot([index, *coordinates], row_strides)) * on_grid.dtype.itemsize
            )
            corner = [coordinate * step for coordinate, step in zip(coordinates, steps)]
            base = source.address() + _whole(dot([index, *corner], strides)) * itemsize
            for tap in builder.range(self.tap_count):
                shifts = [self.taps[tap * (self.rank + 1) + dim] for dim in range(self.rank)]
                address = base + dot(shifts, self.strides[1:]) * itemsize
                for start, shift, limit in zip(corner, shifts, self.limits):
                    inside = (_whole(start) + shift).cast(dtypes.uint64) < limit.cast(dtypes.uint64)
                    address = select(inside, address, zeros.address())
                (table + ((tap + 1) * pitch + row)).store(address)


def _whole(value: Value) -> Value:
    """Adding this constant leaves a whole number under 2^51 in the lowest bits."""
    shifter = value.builder.constant(1.5 * 2**52, dtypes.float64)
    return (value + shifter).bitcast(dtypes.int64) - shifter.bitcast(dtypes.int64)


def clear(builder: Builder, start: Pointer, count: Value) -> None:
    """Zeroes scratch memory, up to the next whole vector."""
    lanes = builder.target.lanes(start.dtype)
    for position in builder.range(0, count, lanes):
        (start + position).store(builder.constant(0, start.dtype, lanes))
