"""The loops around the microkernel. A task owns a block of the result, and packs what it needs as it goes."""

from __future__ import annotations

from typing import Any

from braidflow.backends.cpu.product import packing
from braidflow.backends.cpu.product.epilogue import Finisher, Form
from braidflow.backends.cpu.product.tile import Accumulators, Lines, Reader, Tile, by_height
from braidflow.backends.cpu.window import WindowWalker, clear
from braidflow.core import dtypes
from braidflow.kernel import Builder, Pointer, Value, kernel
from braidflow.kernel.math import dot, maximum, minimum, select, unravel

_BYTES_AHEAD = 96


class _Task:
    """What both kernels work out first: the task's block, its operands' addresses, and the parts of its scratch."""

    def __init__(self, builder: Builder, tile: Tile, window_rank: int, batch_rank: int, names: list[str]) -> None:
        self.walker = WindowWalker(builder, window_rank)
        rows, columns, self.run = builder.integers("extents", 3)
        row_block, column_block, self.depth_block = builder.integers("blocks", 3)
        self.pitch = builder.integer("pitch")
        grid = builder.integers("grid", batch_rank + 2)
        *batch, column_index, row_index = unravel(builder.task, grid)
        self.first_row, self.first_column = row_index * row_block, column_index * column_block
        self.rows = minimum(rows - self.first_row, row_block)
        self.columns = minimum(columns - self.first_column, column_block)
        self.batch, self.row_index, self.column_block = batch, row_index, column_block
        # Tasks with the same identity read the same block of the right operand.
        self.identity = 1 + builder.task // grid[-1]
        self.shifts = {name: dot(batch, builder.integers(f"{name}_strides", batch_rank)) for name in (*names, "bias")}
        self.operands = {name: builder.buffer(name, tile.dtype) + self.shifts[name] for name in names}
        self.packed = builder.scratch(dtypes.int64)
        zeros, table, self.panels, self.held = (
            builder.scratch(tile.dtype) + at for at in builder.integers("regions", 4)
        )
        self.zeros, self.table = zeros, table.as_type(dtypes.int64)
        if window_rank:
            with builder.when(self.packed[0] == 0):
                clear(builder, zeros, self.run)
        self.builder, self.dtype = builder, tile.dtype

    def address(self, line: Any, row: Any) -> Pointer:
        return self.builder.pointer_at(self.table[line * self.pitch + row], self.dtype)


@kernel
def product(
    builder: Builder, tile: Tile, window_rank: int, batch_rank: int, transposes: bool, has_bias: bool, form: Form | None
) -> None:
    """result[row, column] = bias[column] + the sum over taps and k of left[row, tap][k] * right[tap][k, column].

    With an epilogue's `form`, the result starts at address zero and is never written.
    """
    task = _Task(builder, tile, window_rank, batch_rank, ["left", "right", "result"])
    first_column = task.shifts["bias"] + task.first_column
    bias = builder.buffer("bias", tile.dtype) + first_column if has_bias else None
    finisher = form and Finisher(builder, form, tile, first_column, task.columns, task.row_index)
    walker, operands, stride = task.walker, task.operands, builder.integer("right_stride")
    result = operands["result"] + task.first_column
    walker.tabulate(task.table, task.pitch, task.first_row, task.rows, operands["left"], task.zeros, result)
    right = operands["right"] + (task.first_column * stride if transposes else task.first_column)
    # One pass runs even at depth zero, to write the zeros.
    for start in builder.range(0, maximum(task.run, 1), task.depth_block):
        depth = minimum(task.run - start, task.depth_block)
        tap_size = depth * tile.columns
        panel_size = walker.tap_count * tap_size
        with builder.when((task.packed[0] != task.identity) | (depth < task.run)):
            for tap in builder.range(walker.tap_count):
                source, panels = right + walker.weight_offset(tap), task.panels + tap * tap_size
                if transposes:
                    packing.pack_columns(builder, tile, panels, panel_size, source + start, stride, depth, task.columns)
                else:
                    line = _lines(source + start * stride, stride)
                    packing.pack_rows(builder, tile, panels, panel_size, line, depth, task.columns)
        task.packed[0] = task.identity
        for row in builder.range(0, task.rows, tile.rows):
            for column in builder.range(0, task.columns, tile.columns):
                panel = task.panels + column // tile.columns * panel_size
                if finisher is None:
                    _write_tile(task, tile, row, column, start, depth, panel, bias)
                else:
                    _finish_tile(task, tile, row, column, start, depth, panel, bias, finisher)


def _accumulate(task: _Task, sums: Accumulators, row: Value, start: Value, depth: Value, panel: Pointer) -> None:
    for tap in task.builder.range(task.walker.tap_count):
        lines = [task.address(tap + 1, row + index) + start for index in range(sums.height)]
        sums.accumulate(depth, _row_reader(lines), panel + tap * (depth * sums.tile.columns))


def _write_tile(
    task: _Task, tile: Tile, row: Value, column: Value, start: Value, depth: Value, panel: Pointer, bias: Pointer | None
) -> None:
    destination = _shifted(task, row, column)
    for sums in by_height(task.builder, tile, task.rows - row):
        _prefetch_tile(tile, destination, sums.height)
        _accumulate(task, sums, row, start, depth, panel)
        sums.store(destination, task.rows - row, task.columns - column, start > 0, bias and bias + column)


def _finish_tile(
    task: _Task,
    tile: Tile,
    row: Value,
    column: Value,
    start: Value,
    depth: Value,
    panel: Pointer,
    bias: Pointer | None,
    finisher: Finisher,
) -> None:
    """A tile waits in scratch memory between the blocks of its depth."""
    builder, rows, is_last = task.builder, minimum(task.rows - row, tile.rows), start + depth >= task.run
    held = task.held + select(depth < task.run, row * task.column_block + column * tile.rows, 0)

    def place(index: Value) -> Value:
        return task.table[row + index] >> (tile.dtype.itemsize.bit_length() - 1)

    with builder.when(is_last):
        finisher.prefetch(place, rows, column)
    for sums in by_height(builder, tile, rows):
        _accumulate(task, sums, row, start, depth, panel)
        with builder.when(start > 0):
            sums.add_held(held)
        sums.hold(held)
    with builder.when(is_last):
        finisher.finish(held, bias, place, rows, (column, minimum(column + tile.columns, task.columns)))


@kernel
def transposed_product(builder: Builder, tile: Tile, window_rank: int, batch_rank: int) -> None:
    """result[row, (tap, c)] = the sum over the window's points k of left[k][row] * right[k, tap][c].

    The last batch dimension cuts the points into pieces, each with a result of its own. The left
    operand must step evenly from point to point.
    """
    task = _Task(builder, tile, window_rank, batch_rank, ["left", "right", "result"])
    points, piece, stride = builder.integer("points"), builder.integer("piece"), builder.integer("result_stride")
    operands, left_stride = task.operands, builder.integer("left_stride")
    result = operands["result"] + (task.first_row * stride + task.first_column)
    first = task.batch[-1] * piece
    last = minimum(first + piece, points)
    for start in builder.range(first, last, task.depth_block):
        depth = minimum(last - start, task.depth_block)
        panel_size = depth * tile.columns
        left = operands["left"] + task.first_row
        task.walker.tabulate(task.table, task.pitch, start, depth, operands["right"], task.zeros, left)
        with builder.when((task.packed[0] != task.identity) | (depth < last - first)):
            packing.pack_runs(
                builder,
                tile,
                task.panels,
                panel_size,
                lambda tap, k: task.address(tap + 1, k),
                task.run,
                depth,
                task.first_column,
                task.columns,
            )
        task.packed[0] = task.identity
        left += start * left_stride
        for row in builder.range(0, task.rows, tile.rows):
            lines = [left + minimum(row + index, task.rows - 1) for index in range(tile.rows)]
            for column in builder.range(0, task.columns, tile.columns):
                destination = _lines(result + (row * stride + column), stride)
                for sums in by_height(builder, tile, task.rows - row):
                    _prefetch_tile(tile, destination, sums.height)
                    panel = task.panels + column // tile.columns * panel_size
                    sums.accumulate(depth, _column_reader(lines, left_stride), panel)
                    sums.store(destination, task.rows - row, task.columns - column, start > first, None)


def _lines(start: Pointer, stride: Value) -> Lines:
    return lambda index: start + index * stride


def _shifted(task: _Task, row: Value, column: Value) -> Lines:
    return lambda index: task.address(0, row + index) + column


def _row_reader(lines: list[Pointer]) -> Reader:
    return lambda row, k: lines[row][k]


def _column_reader(lines: list[Pointer], stride: Value) -> Reader:
    """Reading in place beats packing, given that the next tiles' cache lines are asked for on the way."""

    def read(row: int, k: Value) -> Value:
        if row == 0:
            (lines[0] + k * stride + _BYTES_AHEAD // lines[0].dtype.itemsize).prefetch(level=2)
        return lines[row][k * stride]

    return read


def _prefetch_tile(tile: Tile, destination: Lines, height: int) -> None:
    """The result's lines arrive while the tile is computed."""
    for row in range(height):
        line = destination(row)
        for offset in range(0, tile.columns, 64 // tile.dtype.itemsize):
            (line + offset).prefetch(write=True)
