"""Products whose right operand is constant, and was packed once: float32, or bytes with int32 sums."""

from __future__ import annotations

from typing import Any, NamedTuple

from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.cpu.product.blocking import Blocking, block_prepacked, even_block
from braidflow.backends.cpu.product.epilogue import Finisher, Form, rounding
from braidflow.backends.cpu.product.kernels import row_reader
from braidflow.backends.cpu.product.launch import Batch, launch_product
from braidflow.backends.cpu.product.task import Task
from braidflow.backends.cpu.product.tile import UNROLLED, Accumulators, Tile, by_height, choose_tile, row_tiles
from braidflow.backends.cpu.window import Window
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.core.shapes import ceil_divide, round_up
from braidflow.kernel import Builder, Pointer, Value, kernel
from braidflow.kernel.math import minimum, select
from braidflow.kernel.targets.processor import current_target

# Two chunks of a panel stay in the core's cache: the one in use, and the next as it arrives.
_CHUNK_SHARE = 0.125
_LINE_BYTES = 64
_PREFETCHED_LINES = 2


def _chunk_bytes() -> int:
    return int(current_target().cache_bytes * _CHUNK_SHARE)


class Panels(NamedTuple):
    """How a weight is packed: as (group, panel, chunk, tap, step, column, element of a word).

    It depends on the weight alone, so plans for all input shapes share one copy.
    """

    tile: Tile
    groups: int
    # Of one group.
    columns: int
    taps: int
    run: int
    # The part of a run that lies in one chunk.
    depth: int

    @staticmethod
    def of(element: dtype, groups: int, columns: int, taps: int, run: int) -> Panels:
        target, of_bytes = current_target(), element is dtypes.int8
        tile = choose_tile(target, dtypes.int32 if of_bytes else element, columns)._replace(of_bytes=of_bytes)
        unit = tile.step * UNROLLED
        most = max(_chunk_bytes() // (taps * tile.columns * element.itemsize), 8 * unit)
        chunks = ceil_divide(run, most)
        return Panels(
            tile, groups, columns, taps, run, round_up(ceil_divide(run, chunks), unit if chunks > 1 else tile.step)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        tile = self.tile
        counts = ceil_divide(self.columns, tile.columns), ceil_divide(self.run, self.depth)
        return self.groups, *counts, self.taps, self.depth // tile.step, tile.columns, tile.step

    @property
    def panel_words(self) -> int:
        return self.shape[2] * self.taps * self.shape[4] * self.tile.columns


@kernel
def _prepacked(
    builder: Builder, tile: Tile, source: dtype, result: dtype, window_rank: int, has_bias: bool, form: Form
) -> None:
    """As `product`, a chunk at a time, so that each weight comes from memory once for all the task's rows.

    Short panels are taken a group at a time, so that a tile's rows are used again while they are in the first cache.
    """
    task = Task(builder, tile, window_rank, 1, source, keeps_rows=True, left=source, right=tile.word, result=result)
    first_column = task.shifts["bias"] + task.first_column
    bias = builder.buffer("bias", tile.dtype) + first_column if has_bias else None
    finisher = Finisher(builder, form, tile, first_column, task.columns, task.row_index)
    panel_words, group, pace, padding = builder.integers("panels", 4)
    if tile.of_bytes and window_rank:
        with builder.when(task.packed[0] == 0):
            for at in builder.range(0, tile.steps(task.run), tile.lanes):
                (task.zeros + at).store(padding.cast(tile.word).splat(tile.lanes))
    task.packed[0] = 1
    operands, taps = task.operands, task.walker.tap_count
    task.walker.tabulate(
        task.table,
        task.pitch,
        task.first_row,
        task.rows,
        operands["left"],
        task.zeros,
        operands["result"] + task.first_column,
    )
    tap_words = tile.steps(task.depth_block) * tile.columns
    for first in builder.range(0, task.columns, group):
        end = minimum(first + group, task.columns)
        chunk = builder.variable((task.first_column + first) // tile.columns * panel_words)
        for start in builder.range(0, task.run, task.depth_block):
            chunks, depth = operands["right"] + chunk.value, minimum(task.run - start, task.depth_block)
            chunk.value += taps * tap_words * (group // tile.columns)
            coming = builder.variable(chunk.value * tile.word.itemsize)
            is_last = start + depth >= task.run
            for row, rows in row_tiles(builder, tile, task.rows):
                held = task.held + select(task.depth_block < task.run, row * tile.columns, 0)

                def place(index: Value, row: Value = row) -> Value:
                    return task.table[row + index] >> (result.itemsize.bit_length() - 1)

                for column in builder.range(first, end, tile.columns):
                    words = chunks + (column - first) // tile.columns * panel_words
                    with builder.when(is_last):
                        finisher.prefetch(place, rows, column)
                    for sums in by_height(builder, tile, rows, 2):
                        for tap in builder.range(taps):
                            _add_tap(task, sums, tap, row, start, depth, words + tap * tap_words, coming, pace)
                        with builder.when(start > 0):
                            sums.add_held(held)
                        sums.hold(held)
                    with builder.when(is_last):
                        finisher.finish(held, bias, place, rows, (column, minimum(column + tile.columns, end)))


def _add_tap(
    task: Task,
    sums: Accumulators,
    tap: Value,
    row: Value,
    start: Value,
    depth: Value,
    words: Pointer,
    coming: Any,
    pace: Value,
) -> None:
    """The tiles that use one chunk fetch the next between them, at an even pace."""
    tile, weights = sums.tile, task.operands["right"].as_type(dtypes.uint8)
    lines = [task.address(tap + 1, row + index) + start for index in range(sums.height)]

    def prefetch(k: Value) -> None:
        for line in range(_PREFETCHED_LINES):
            (weights + coming.value + line * _LINE_BYTES).prefetch(level=2)
        coming.value += pace

    sums.accumulate(tile.steps(depth), row_reader(tile, lines), words, prefetch)


def multiply_prepacked(
    program: Program,
    result: Operand,
    left: Operand,
    window: Window,
    weight: Operand,
    panels: Panels,
    bias: Operand | None,
    padding: int,
    channels: int,
) -> None:
    """As `multiply`. A byte outside the image counts as `padding`. Each group starts `channels` further in `left`."""
    tile, groups, columns, taps, run, depth = panels
    if not window.rows:
        return
    result = rounding(program, result, groups * columns)
    epilogue = result.epilogue
    rows, column_block = block_prepacked(current_target(), tile, groups, window.rows, columns, taps * tile.steps(run))
    program.operations += 2 * groups * window.rows * columns * taps * run
    program.work += groups * window.rows * round_up(columns, tile.columns) * taps * tile.steps(run) // 16
    pace = min(
        ceil_divide(UNROLLED * tile.columns * tile.word.itemsize, ceil_divide(rows, tile.rows)),
        _PREFETCHED_LINES * _LINE_BYTES,
    )
    group = 1 if depth < run else _chunk_bytes() // (panels.panel_words * tile.word.itemsize)
    launch_product(
        program,
        _prepacked(tile, left.dtype, result.dtype, window.rank, bias is not None, epilogue.form),
        tile,
        window,
        [Batch(groups, channels, panels.shape[1] * panels.panel_words, columns, columns)],
        (window.rows, columns, run),
        Blocking(rows, column_block, depth),
        rows,
        0,
        held=(rows if depth < run else tile.rows) * tile.columns,
        left=left,
        right=weight,
        result=result.offset * result.dtype.itemsize,
        bias=bias,
        panels=(
            panels.panel_words,
            even_block(column_block, group * tile.columns, tile.columns),
            pace,
            padding * 0x01010101,
        ),
        **epilogue.arguments(ceil_divide(window.rows, rows)),
    )
