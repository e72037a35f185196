"""Cuts an image into tiles of 4x4 results, each of which reads a patch of 6x6 pixels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from braidflow.backends.cpu.product.tile import Tile, choose_tile, is_paired
from braidflow.backends.cpu.window import Window
from braidflow.core import dtypes, settings
from braidflow.core.dtypes import dtype
from braidflow.core.shapes import ceil_divide, round_up
from braidflow.kernel import Builder, Pointer, Value
from braidflow.kernel.math import dot, minimum, select, unravel
from braidflow.kernel.targets.processor import current_target

SIDE, PATCH_SIDE, FILTER_SIDE = 4, 6, 3
PIXELS, POINTS, TAPS = SIDE**2, PATCH_SIDE**2, FILTER_SIDE**2
# Floats between the planes of two points, so that the 36 do not fall into one set of the cache.
PLANE_GAP = 16
# What the transform of one channel's tile, and of one filter, costs in multiply-adds.
_TILE_COST, _FILTER_COST = 200, 120
# With fewer multiply-adds than this, compiling a second kind of kernel is not repaid.
_LEAST_PRODUCTS = 1 << 23


def tile_count(window: Window) -> int:
    images, height, width = window.counts
    return images * ceil_divide(height, SIDE) * ceil_divide(width, SIDE)


def register_tile() -> Tile:
    """At most two vectors wide, since a block's sums for all 36 points, each of its width, must share the cache."""
    target = current_target()
    return choose_tile(target, dtypes.float32, 2 * target.lanes(dtypes.float32))


def is_faster(window: Window, element: dtype, inputs: int, outputs: int) -> bool:
    """Whether the window is a dense 3x3 one, on which the transforms cost less than they save."""
    if window.steps != (1, 1) or len(window.taps) != TAPS or settings.WINOGRAD.get() is False:
        return False
    if dtypes.arithmetic_type(element) is not dtypes.float32 or is_paired(current_target(), element):
        return False
    shifts = sorted(tap[:2] for tap in window.taps)
    if shifts != [*itertools.product(*(range(first, first + FILTER_SIDE) for first in shifts[0]))]:
        return False
    tiles, padded = tile_count(window), round_up(outputs, register_tile().columns)
    plain = window.rows * TAPS * inputs * outputs
    cost = (tiles * POINTS + _FILTER_COST) * inputs * padded + tiles * _TILE_COST * (inputs + padded)
    return plain >= _LEAST_PRODUCTS and cost < 0.8 * plain


def tile_arguments(window: Window) -> dict[str, Any]:
    images, *sizes = window.counts
    grid = images, *(ceil_divide(size, SIDE) for size in sizes)
    corner = min(window.taps)[:2]
    return {"tiles": (*grid, *corner, *window.limits, *window.strides, 0, 0, *sizes, *window.row_strides)}


def scratch_regions(*sizes: int) -> dict[str, Any]:
    """The launch arguments for regions of this many 32-bit words, after the line that says what they hold."""
    *regions, end = itertools.accumulate(round_up(size, 16) for size in (1, *sizes))
    return {"regions": regions, "scratch": 4 * end}


def regions(builder: Builder, *types: dtype) -> list[Pointer]:
    starts = builder.integers("regions", len(types))
    return [(builder.scratch(dtypes.float32) + start).as_type(kind) for start, kind in zip(starts, types)]


class Tiles:
    """The tiles inside a kernel."""

    def __init__(self, builder: Builder) -> None:
        values = builder.integers("tiles", 17)
        self.builder, self._grid, self._source, self._result = builder, values[:3], values[3:10], values[10:]
        self.count = values[0] * values[1] * values[2]

    def pixels(self, first: Value, count: Value) -> Iterator[tuple[Value, ...]]:
        """For each result of these tiles: its number, its element offset, and whether the image has it."""
        return self._walk(first, count, SIDE, self._result)

    def tabulate_patches(self, table: Pointer, first: Value, count: Value, source: Pointer, zeros: Pointer) -> None:
        """Writes the address of each patch's pixels. Tiles past the last repeat it."""
        for entry, offset, inside in self._walk(first, count, PATCH_SIDE, self._source):
            table[entry] = select(inside, (source + offset).address(), zeros.address())

    def _walk(self, first: Value, count: Value, side: int, image: Sequence[Value]) -> Iterator[tuple[Value, ...]]:
        top, left, height, width, *strides = image
        for index in self.builder.range(count):
            number, down, across = unravel(minimum(first + index, self.count - 1), self._grid)
            for row in self.builder.range(side):
                for column in self.builder.range(side):
                    y, x = down * SIDE + top + row, across * SIDE + left + column
                    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
                    yield (index * side + row) * side + column, dot([number, y, x], strides), inside
