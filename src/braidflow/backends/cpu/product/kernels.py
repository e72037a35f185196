"""The loops around the microkernel. A task owns a block of the result, and packs what it needs as it goes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from braidflow.backends.cpu.product import packing
from braidflow.backends.cpu.product.epilogue import Finisher, Form
from braidflow.backends.cpu.product.lookahead import ComingBlock
from braidflow.backends.cpu.product.task import Task
from braidflow.backends.cpu.product.tile import UNROLLED, Accumulators, Lines, Reader, Tile, by_height
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.kernel import Builder, Pointer, Value, kernel
from braidflow.kernel.math import maximum, minimum, select


class _Panel(NamedTuple):
    """Packed words, and where they lie in the right operand."""

    words: Pointer
    column: Value
    start: Value
    depth: Value
    coming: ComingBlock | None


@kernel
def product(
    builder: Builder,
    tile: Tile,
    element: dtype,
    window_rank: int,
    batch_rank: int,
    transposes: bool,
    has_bias: bool,
    form: Form | None,
    odd: bool,
    few_rows: bool = False,
) -> None:
    """result[row, column] = bias[column] + the sum over taps and k of left[row, tap][k] * right[tap][k, column].

    With an epilogue's `form`, the result starts at address zero and is never written. The left operand is read in
    place, so unless the tile is paired it has the type of the sums. With `odd`, a run ends in half a pair.
    """
    left = element if tile.paired else tile.dtype
    task = Task(builder, tile, window_rank, batch_rank, left, left=left, right=element, result=element)
    first_column = task.shifts["bias"] + task.first_column
    bias = builder.buffer("bias", element) + first_column if has_bias else None
    finisher = form and Finisher(builder, form, tile, first_column, task.columns, task.row_index)
    walker, operands, stride = task.walker, task.operands, builder.integer("right_stride")
    result = operands["result"] + task.first_column
    walker.tabulate(task.table, task.pitch, task.first_row, task.rows, operands["left"], task.zeros, result)
    right = operands["right"] + (task.first_column * stride if transposes else task.first_column)
    group = tile.rows if form is None else builder.integer("group")
    # One pass runs even at depth zero, to write the zeros.
    for start in builder.range(0, maximum(task.run, 1), task.depth_block):
        depth = minimum(task.run - start, task.depth_block)
        tap_size = tile.steps(depth) * tile.columns
        panel_size = walker.tap_count * tap_size
        with builder.when((task.packed[0] != task.identity) | (depth < task.run)):
            for tap in builder.range(walker.tap_count):
                source, panels = right + walker.weight_offset(tap), task.panels + tap * tap_size
                source += start if transposes else start * stride
                packing.pack_matrix(builder, tile, panels, panel_size, source, stride, depth, task.columns, transposes)
        task.packed[0] = task.identity
        is_last = start + depth >= task.run
        following = select(is_last, 0, start + depth), select(is_last, task.columns, 0)
        for row in builder.range(0, task.rows, group):
            rows = minimum(task.rows - row, group)
            for column in builder.range(0, task.columns, tile.columns):
                coming = ComingBlock(right, stride, transposes).moved(*following).moved(0, column) if few_rows else None
                panel = _Panel(task.panels + column // tile.columns * panel_size, column, start, depth, coming)
                if finisher is None:
                    _write_tile(task, tile, row, panel, bias)
                else:
                    _finish_tiles(task, tile, row, rows, panel, bias, finisher, odd)


def _accumulate(task: Task, sums: Accumulators, row: Value, panel: _Panel, odd: bool = False) -> None:
    tile, start, depth = sums.tile, panel.start, panel.depth
    steps, whole = tile.steps(depth), depth // tile.step
    for tap in task.builder.range(task.walker.tap_count):
        lines = [task.address(tap + 1, row + index) + start for index in range(sums.height)]
        words = panel.words + tap * (steps * tile.columns)
        if panel.coming is None:
            prefetch = row_prefetcher(tile, task.address(tap + 1, row + tile.rows) + start)
        else:
            prefetch = panel.coming.prefetcher(tile, row, task.walker.weight_offset(tap))
        sums.accumulate(whole, row_reader(tile, lines), words, prefetch)
        if odd:
            with task.builder.when(whole < steps):
                sums.add_step(_last_reader(tile, lines, depth), words, whole)


def _write_tile(task: Task, tile: Tile, row: Value, panel: _Panel, bias: Pointer | None) -> None:
    column, destination = panel.column, _shifted(task, row, panel.column)
    for sums in by_height(task.builder, tile, task.rows - row):
        prefetch_tile(tile, destination, sums.height)
        _accumulate(task, sums, row, panel)
        sums.store(destination, task.rows - row, task.columns - column, panel.start > 0, bias and bias + column)


def _finish_tiles(
    task: Task,
    tile: Tile,
    first_row: Value,
    rows: Value,
    panel: _Panel,
    bias: Pointer | None,
    finisher: Finisher,
    odd: bool,
) -> None:
    """A group of tiles, one above the other. They wait in scratch memory between the blocks of their depth."""
    _, column, start, depth, _ = panel
    builder, is_last = task.builder, start + depth >= task.run
    held = task.held + select(depth < task.run, first_row * task.column_block + column * tile.rows, 0)

    def places(first: Value) -> Callable[[Value], Value]:
        return lambda index: task.table[first + index] >> (task.operands["result"].dtype.itemsize.bit_length() - 1)

    for row in builder.range(0, rows, tile.rows):
        with builder.when(is_last):
            finisher.prefetch(places(first_row + row), minimum(rows - row, tile.rows), column)
        for sums in by_height(builder, tile, rows - row):
            _accumulate(task, sums, first_row + row, panel, odd)
            with builder.when(start > 0):
                sums.add_held(held)
            sums.hold(held + row * tile.columns)
    with builder.when(is_last):
        finisher.finish(held, bias, places(first_row), rows, (column, minimum(column + tile.columns, task.columns)))


def _shifted(task: Task, row: Value, column: Value) -> Lines:
    return lambda index: task.address(0, row + index) + column


def row_reader(tile: Tile, lines: list[Pointer]) -> Reader:
    return lambda row, k, ahead: packing.load_along(tile, lines[row] + k * tile.step + ahead * tile.step)


def _last_reader(tile: Tile, lines: list[Pointer], depth: Value) -> Reader:
    """Half a pair: what follows it may be a NaN, or outside the tensor."""
    return lambda row, *_: lines[row].as_type(dtypes.uint16)[depth - 1].cast(tile.word)


def strip_reader(start: Pointer, width: int | Value) -> Reader:
    return lambda row, k, ahead: (start + k * width + ahead * width)[row]


def row_prefetcher(tile: Tile, following: Pointer) -> Callable[[Value], None]:
    """The next tile's rows usually lie end to end, and arrive from memory while this one is computed."""
    pace = tile.rows * tile.step

    def prefetch(k: Value) -> None:
        for offset in range(0, UNROLLED * pace, 64 // following.dtype.itemsize):
            (following + k * pace + offset).prefetch(level=2)

    return prefetch


def prefetch_tile(tile: Tile, destination: Lines, height: int) -> None:
    """The result's lines arrive while the tile is computed."""
    for row in range(height):
        line = destination(row)
        for offset in range(0, tile.columns, 64 // tile.dtype.itemsize):
            (line + offset).prefetch(write=True)
