"""Moves blocks of attention's operands into and out of scratch memory, and multiplies them there."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from braidflow.backends.common.transpose import transposed
from braidflow.backends.cpu.product.tile import Tile, by_height
from braidflow.kernel import Pointer, Value
from braidflow.kernel.math import fma, minimum

# Queries, and keys, in a block. No tile of any target reaches past the end of one.
BLOCK = 64
# The step between the rows of a block whose columns are queries. The gap spreads a column over the cache's sets.
PITCH = BLOCK + 16
_ROWS_AHEAD = 8

# From (row, what the destination holds, the product) to what the destination gets.
Finish = Callable[[Value, Value, Value], Value]
# From a tile's first row, its height and its first column, to the part of the sum that is needed.
Depth = Callable[[Value, int, Value], tuple[Value | int, Value]]


class Matrix(NamedTuple):
    start: Pointer
    row_step: Value | int
    column_step: Value | int = 1

    def at(self, row: Value | int, column: Value | int = 0) -> Pointer:
        return self.start + row * self.row_step + column * self.column_step

    def moved(self, row: Value | int, column: Value | int = 0) -> Matrix:
        return self._replace(start=self.at(row, column))

    def prefetch(self, row: Value, column: Value, write: bool = False) -> None:
        """Some rows ahead. A head's rows are short and far apart, so the processor does not see them coming."""
        self.at(row + _ROWS_AHEAD, column).prefetch(write)

    def turned(self) -> Matrix:
        return Matrix(self.start, self.column_step, self.row_step)


def padded(count: Value, unit: int) -> Value:
    return (count + (unit - 1)) // unit * unit


def clear(start: Pointer, count: Value, lanes: int, number: float = 0) -> None:
    for offset in start.builder.range(0, count, lanes):
        (start + offset).store(start.builder.constant(number, start.dtype, lanes))


def copy_rows(
    destination: Matrix,
    source: Matrix,
    rows: Value,
    columns: Value,
    lanes: int,
    change: Callable[[Value, Value], Value] = lambda row, value: value,
    adds: Value | None = None,
) -> None:
    """Stores `change(row, value)`, plus what is there if `adds` holds."""
    builder = source.start.builder
    for row in builder.range(rows):
        for column, mask in builder.vectors(0, columns, lanes):
            destination.prefetch(row, column, write=True)
            place, value = (
                destination.at(row, column),
                builder.variable(change(row, source.at(row, column).load(lanes, mask))),
            )
            if adds is not None:
                with builder.when(adds):
                    value.value += place.load(lanes, mask)
            place.store(value.value, mask)


def copy_turned(
    destination: Matrix,
    source: Matrix,
    rows: Value,
    columns: Value,
    tile: Tile,
    change: Callable[[Value], Value] = lambda value: value,
    adds: bool = False,
) -> None:
    """The source's rows become columns. The last repeats to the end of its tile, and whole vectors are written."""
    builder, lanes = source.start.builder, tile.lanes
    for row in builder.range(0, padded(rows, tile.columns), lanes):
        for column in builder.range(0, columns, lanes):
            mask = builder.first_lanes(columns - column, lanes)
            for line in builder.range(row, row + lanes):
                source.prefetch(line, column)
            lines = [source.at(minimum(row + index, rows - 1), column).load(lanes, mask) for index in range(lanes)]
            for index, vector in enumerate(transposed([change(line) for line in lines])):
                place = destination.at(column, row) + index * destination.row_step
                place.store(place.load(lanes) + vector if adds else vector)


def multiply(
    tile: Tile,
    destination: Matrix,
    left: Matrix,
    right: Matrix,
    rows: Value,
    columns: Value,
    depth: Depth,
    finish: Finish | None = None,
) -> None:
    """Whole tiles are computed, so what lies past `rows` and `columns` is read and overwritten."""
    builder, offsets = left.start.builder, range(0, tile.columns, tile.lanes)
    for column in builder.range(0, columns, tile.columns):
        for row in builder.range(0, rows, tile.rows):
            scalars, panel, corner = left.moved(row), right.moved(0, column), destination.moved(row, column)
            for accumulators in by_height(builder, tile, rows - row):
                lines = [scalars.moved(index) for index in range(accumulators.height)]
                for k in builder.range(*depth(row, accumulators.height, column)):
                    vectors = [panel.at(k, offset).load(tile.lanes) for offset in offsets]
                    for line, sums in zip(lines, accumulators.rows):
                        scalar = line.at(0, k).load().splat(tile.lanes)
                        for total, vector in zip(sums, vectors):
                            total.value = fma(scalar, vector, total.value)
                for index, sums in enumerate(accumulators.rows):
                    for offset, total in zip(offsets, sums):
                        place = corner.at(index, offset)
                        place.store(finish(row + index, place.load(tile.lanes), total.value) if finish else total.value)
