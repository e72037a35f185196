"""The tiles of a product fetch what will be read next, which would otherwise wait for each line."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from braidflow.backends.cpu.product.task import Task
from braidflow.backends.cpu.product.tile import UNROLLED, Tile
from braidflow.kernel import Pointer, Value
from braidflow.kernel.math import maximum, minimum, select
from braidflow.kernel.values import Variable


class ComingBlock(NamedTuple):
    """The block of the right operand that is packed next. With few rows, waiting for it would be much of the time."""

    corner: Pointer
    stride: Value
    transposes: bool

    def moved(self, depth: Value | int, column: Value | int) -> ComingBlock:
        line, within = (column, depth) if self.transposes else (depth, column)
        return self._replace(corner=self.corner + (line * self.stride + within))

    def prefetcher(self, tile: Tile, row: Value, tap_offset: Value) -> Callable[[Value], None]:
        """Four tiles, one above the other, each fetch a quarter of the panel that starts at the corner."""
        quarter, line = row // tile.rows & 3, 64 // self.corner.dtype.itemsize
        own = self.moved(0, quarter * (tile.columns // 4)) if self.transposes else self.moved(quarter * tile.step, 0)

        def prefetch(k: Value) -> None:
            if self.transposes:
                start = own.moved((k & -4 * UNROLLED) * tile.step, k // UNROLLED & 3)
                places = [start.moved(0, column) for column in range(0, tile.columns // 4, 4)]
            else:
                start = own.moved(k * tile.step, 0)
                places = [start.moved(at, column) for at in range(tile.step) for column in range(0, tile.columns, line)]
            for place in places:
                (place.corner + tap_offset).prefetch(level=2)

        return prefetch


def _tile_counts(task: Task, tile: Tile) -> tuple[Value, Value]:
    """In a row of tiles, and in the task."""
    across = (task.columns + (tile.columns - 1)) // tile.columns
    return across, (task.rows + (tile.rows - 1)) // tile.rows * across


class Lookahead:
    """In a transposed product, each tile asks for its few lines before it starts, and leaves its loop alone.

    The right operand's next block is in the task's table. A division for each tile would cost all that is gained.
    """

    def __init__(self, task: Task, tile: Tile, left_stride: Value) -> None:
        self.task, self.tile, self.left_stride, self.line = task, tile, left_stride, 64 // task.dtype.itemsize
        across, tiles = _tile_counts(task, tile)
        self.right_share = task.depth_block * ((task.columns + (self.line - 1)) // self.line) // tiles + 1
        self.left_share = task.depth_block // (across * (tile.strip.columns // tile.rows)) + 1
        self.left_point, self.right_point, self.column = (task.builder.variable(0) for _ in range(3))
        self.tap, self.place = map(task.builder.variable, divmod(task.first_column, task.run))

    def aim(self, strip: Pointer) -> None:
        """At the left operand's next strip."""
        self.strip, self.left_point.value = strip, 0

    def for_next_tile(self) -> None:
        task = self.task
        with task.builder.when(self.column.value < task.columns):
            for k in self._points(self.right_point, self.right_share):
                (task.address(self.tap.value + 1, k) + self.place.value).prefetch(level=2)
            with task.builder.when(self.right_point.value >= task.depth_block):
                self.right_point.value = 0
                self.column.value += self.line
                self.tap.value, self.place.value = divmod(task.first_column + self.column.value, task.run)
        for k in self._points(self.left_point, self.left_share):
            # The strip's first line is often the present one's last.
            for offset in range(self.tile.strip.columns - 1, -1, -self.line):
                (self.strip + k * self.left_stride + offset).prefetch(level=2)

    def _points(self, cursor: Variable, share: Value) -> Iterator[Value]:
        first = cursor.value
        cursor.value += share
        return self.task.builder.range(first, minimum(first + share, self.task.depth_block))


class SteadyLookahead:
    """For a narrow product, whose tiles have too many lines each to ask for at once.

    A tile fetches a line of each operand at one of the points that its unrolled loop takes together.
    """

    def __init__(self, task: Task, tile: Tile, left_stride: Value) -> None:
        self.task, self.tile, self.left_stride, self.tiles = task, tile, left_stride, _tile_counts(task, tile)[1]
        self.done, self.within_strip = task.builder.variable(0), task.builder.variable(0)

    def aim(self, strip: Pointer) -> None:
        self.strip, self.within_strip.value = strip, 0

    def for_next_tile(self) -> Callable[[Value], None]:
        task, step, line = self.task, self.tile.step, 64 // self.task.dtype.itemsize
        turn, phase = divmod(self.done.value, UNROLLED * step)
        column = turn * (UNROLLED * step) * task.columns // self.tiles & -line
        tap, place = divmod(task.first_column + column, task.run)
        table = task.table + ((tap + 1) * task.pitch + phase)
        turn, phase = divmod(self.within_strip.value, UNROLLED * step)
        offset = self.tile.strip.columns - 1 - turn * line
        left = self.strip + (phase * self.left_stride + maximum(offset, 0))
        stride = select(offset > -line, self.left_stride * step, 0)
        self.done.value += 1
        self.within_strip.value += 1

        def prefetch(k: Value) -> None:
            (task.builder.pointer_at(table[k * step], task.dtype) + place).prefetch(level=2)
            (left + k * stride).prefetch(level=2)

        return prefetch
