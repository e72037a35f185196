"""The weight gradient: for each of the 36 points, a product that sums over the tiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.common.reduction import reduce_elements
from braidflow.backends.cpu.product.blocking import even_block, wanted_tasks
from braidflow.backends.cpu.product.epilogue import Finisher, Form, Unwritten
from braidflow.backends.cpu.product.kernels import strip_reader
from braidflow.backends.cpu.product.launch import SUM_OF_PIECES
from braidflow.backends.cpu.product.leanings import leanings
from braidflow.backends.cpu.product.tile import Tile, by_height
from braidflow.backends.cpu.window import Window, clear
from braidflow.backends.cpu.winograd import transforms
from braidflow.backends.cpu.winograd.tiles import (
    FILTER_SIDE,
    PATCH_SIDE,
    PIXELS,
    PLANE_GAP,
    POINTS,
    SIDE,
    TAPS,
    Tiles,
    regions,
    register_tile,
    scratch_regions,
    tile_arguments,
    tile_count,
)
from braidflow.core.dtypes import dtype, float32, int64
from braidflow.core.shapes import ceil_divide
from braidflow.kernel import Builder, Pointer, Value, kernel
from braidflow.kernel.math import fma, maximum, minimum, select

# Tiles summed between two transforms back to a filter.
_CHUNK = 64
# Input channels that share the cost of transforming the gradient, and output channels that share the image's.
_COLUMN_BLOCK, _ROW_BLOCK = 128, 512


class _Task:
    """Its rows are output channels, and its columns input channels."""

    def __init__(self, builder: Builder, tile: Tile, element: dtype, ragged: bool, form: Form | None) -> None:
        self.builder, self.tile, self.element, self.ragged, self.tiles = builder, tile, element, ragged, Tiles(builder)
        rows, self.all_columns, row_block, column_block, self.chunk, piece, *parts = builder.integers("extents", 8)
        self.identity, column_part = divmod(builder.task, parts[1])
        piece_index, row_part = divmod(self.identity, parts[0])
        self.first, self.last = piece_index * piece, minimum((piece_index + 1) * piece, self.tiles.count)
        first_row, first_column = row_part * row_block, column_part * column_block
        self.rows = minimum(rows - first_row, row_block)
        self.columns = minimum(self.all_columns - first_column, column_block)
        self.grad, self.source = (
            builder.buffer("grad", element) + first_row,
            builder.buffer("source", element) + first_column,
        )
        self.result = builder.buffer("result", float32) + (
            (piece_index * rows + first_row) * TAPS * self.all_columns + first_column
        )
        self.patches, self.pixels, self.zeros, self.sums, self.panels, self.strips = regions(
            builder, int64, int64, element, *[float32] * 3
        )
        one_vector = tile._replace(vectors=1)
        self.finisher = form and Finisher(builder, form, one_vector, first_column, self.columns, row_part)
        self.sum_plane = tile.strip.columns * tile.columns + PLANE_GAP

    def _address(self, table: Pointer, index: Value, side: int, row: Any, column: Any) -> Pointer:
        return self.builder.pointer_at((table + index * side**2 + column)[row * side], self.element)

    def _places(self, row: Value, first_tap: Value | int = 0) -> Callable[[Value], Value]:
        """For an epilogue: where the taps of this output channel, and then of the next, start."""
        return lambda tap: (self.result + (row * TAPS + first_tap + tap) * self.all_columns).address() >> 2

    def plane(self, width: int) -> Value:
        return self.chunk * width + PLANE_GAP

    def transform(
        self,
        transform: transforms.Transform,
        table: Pointer,
        count: Value,
        channels: Value,
        packed: Pointer,
        width: int,
    ) -> None:
        """Into panels of this width, each with a plane for each point. Channels past the last are zero."""
        builder, lanes, plane = self.builder, self.builder.lanes, self.plane(width)
        for index in builder.range(count):
            for channel in builder.range(0, channels, lanes):
                mask = builder.first_lanes(channels - channel, lanes) if self.ragged else None
                start = packed + (channel // width * POINTS * plane + index * width + channel % width)

                def load(row: int, column: Value, index: Value = index, at: Value = channel, mask: Any = mask) -> Value:
                    return (self._address(table, index, transform.inputs, row, column) + at).load(lanes, mask)

                def store(row: Value, column: int, value: Value, start: Pointer = start) -> None:
                    (start + (row * PATCH_SIDE + column) * plane).store(value)

                transform.apply(builder, load, store)

    def multiply(self, count: Value, first_row: Value, rows: Value, column: Value) -> None:
        builder, tile, width = self.builder, self.tile, self.tile.strip.columns
        for point in builder.range(POINTS):
            panel = self.panels + (column // tile.columns * POINTS + point) * self.plane(tile.columns)
            strip = self.strips + (first_row // width * POINTS + point) * self.plane(width)
            if self.finisher is not None:
                share = builder.constant(ceil_divide(width * TAPS, POINTS), int64)
                for at in range(0, tile.columns, 16):
                    self.finisher.prefetch(self._places(first_row, point * share), share, column + at)
            for row in builder.range(0, rows, tile.rows):
                # The strip's tiles fetch the next plane between them.
                coming = strip + self.plane(width) + row * self.chunk

                def prefetch(k: Value, coming: Pointer = coming) -> None:
                    for offset in (0, 16):
                        (coming + k * tile.rows + offset).prefetch(level=2)

                for sums in by_height(builder, tile, rows - row):
                    sums.accumulate(count, strip_reader(strip + row, width), panel, prefetch)
                    sums.hold(self.sums + (point * self.sum_plane + row * tile.columns))

    def add_filter(self, sums: Pointer, row: Value, column: Value, count: Value, continues: Value) -> None:
        """Of one output channel and a vector of input channels."""
        builder, lanes = self.builder, self.builder.lanes
        mask = builder.first_lanes(self.columns - column, lanes) if self.ragged else None
        taps, total = builder.local(float32, TAPS * lanes), builder.variable(0, float32, lanes)

        def store(down: Value, across: int, value: Value) -> None:
            (taps + down * (FILTER_SIDE * lanes) + across * lanes).store(value)
            total.value += value

        transforms.FILTER_GRADIENT.apply(
            builder,
            lambda down, across: (sums + across * self.sum_plane + down * PATCH_SIDE * self.sum_plane).load(lanes),
            store,
        )
        with builder.rarely(transforms.is_any_unusable(total.value)):
            self._sum_plainly(taps, row, column, count, mask)
        if self.finisher is not None:
            bounds = column, minimum(column + lanes, self.columns)
            return self.finisher.finish(taps, None, self._places(row), builder.constant(TAPS, int64), bounds)
        for adds in (False, True):
            with builder.when(continues == adds):
                for tap in range(TAPS):
                    result = self.result + ((row * TAPS + tap) * self.all_columns + column)
                    value = (taps + tap * lanes).load(lanes)
                    result.store(value + result.load(lanes, mask) if adds else value, mask)

    def _sum_plainly(self, taps: Pointer, row: Value, column: Value, count: Value, mask: Value | None) -> None:
        """The transforms would turn an infinity into NaN, and carry it to taps that never meet its pixel."""
        builder, lanes = self.builder, self.builder.lanes
        for down in builder.range(FILTER_SIDE):
            totals = [builder.variable(0, float32, lanes) for _ in range(FILTER_SIDE)]
            for entry in builder.range(count * PIXELS):
                with builder.when(self.pixels[entry] != self.zeros.address()):
                    grad = builder.pointer_at(self.pixels[entry], self.element)[row]
                    y, x = entry // SIDE % SIDE + down, entry % SIDE
                    for across, total in enumerate(totals):
                        pixel = self._address(self.patches, entry // PIXELS, PATCH_SIDE, y, x + across)
                        total.value = fma(grad, (pixel + column).load(lanes, mask), total.value)
            for across, total in enumerate(totals):
                (taps + (down * FILTER_SIDE + across) * lanes).store(total.value)


@kernel
def _winograd_weight_grad(builder: Builder, tile: Tile, element: dtype, ragged: bool, form: Form | None) -> None:
    task, noted, width = _Task(builder, tile, element, ragged, form), builder.scratch(int64), tile.strip.columns
    clear(builder, task.zeros, maximum(task.rows, task.columns))
    for start in builder.range(task.first, task.last, task.chunk):
        count = minimum(task.last - start, task.chunk)
        # A thread's consecutive tasks often have the same rows and tiles.
        with builder.when((noted[0] != task.identity + 1) | (count < task.last - task.first)):
            noted[0] = task.identity + 1
            for entry, offset, inside in task.tiles.pixels(start, count):
                task.pixels[entry] = select(inside, (task.grad + offset).address(), task.zeros.address())
            task.transform(transforms.RESULT_GRADIENT, task.pixels, count, task.rows, task.strips, width)
        task.tiles.tabulate_patches(task.patches, start, count, task.source, task.zeros)
        task.transform(transforms.PATCH, task.patches, count, task.columns, task.panels, tile.columns)
        for column in builder.range(0, task.columns, tile.columns):
            for first_row in builder.range(0, task.rows, width):
                rows = minimum(task.rows - first_row, width)
                task.multiply(count, first_row, rows, column)
                for row in builder.range(rows):
                    for at in builder.range(0, minimum(task.columns - column, tile.columns), tile.lanes):
                        sums = task.sums + (row * tile.columns + at)
                        task.add_filter(sums, first_row + row, column + at, count, start > task.first)


def sums_at_once(window: Window) -> bool:
    """Whether each filter is summed in one go, so that an epilogue can take it."""
    return tile_count(window) <= _CHUNK


def weight_gradient(program: Program, result: Operand, grad: Operand, window: Window, source: Operand) -> None:
    """As `product.multiply_transposed`, for a window that `is_faster` accepts."""
    rows, columns, tile, tiles = result.shape[0], result.shape[1] // TAPS, register_tile(), tile_count(window)
    width, products = tile.strip.columns, tiles * POINTS * rows * columns
    row_block = even_block(rows, int(_ROW_BLOCK * leanings().rows), width)
    column_block = even_block(columns, int(_COLUMN_BLOCK * leanings().cache), tile.columns)
    row_parts, wanted = ceil_divide(rows, row_block), wanted_tasks(products)
    pieces = min(ceil_divide(tiles, _CHUNK), ceil_divide(wanted, row_parts * ceil_divide(columns, column_block)))
    piece = ceil_divide(tiles, pieces)
    pieces, chunk = ceil_divide(tiles, piece), even_block(piece, _CHUNK, 1)
    if chunk == piece:
        column_block = even_block(columns, min(column_block, columns * pieces * row_parts // wanted), tile.columns)
    column_parts = ceil_divide(columns, column_block)
    epilogue = result.epilogue if isinstance(result, Unwritten) else None
    written = (
        result
        if epilogue or (pieces == 1 and result.dtype is float32)
        else program.temporary((pieces, *result.shape), float32)
    )
    program.operations += 2 * window.rows * TAPS * rows * columns
    program.work += products // 16
    program.launch(
        _winograd_weight_grad(
            tile, grad.dtype, bool(rows % tile.lanes or columns % tile.lanes), epilogue and epilogue.form
        ),
        pieces * row_parts * column_parts,
        extents=(rows, columns, row_block, column_block, chunk, piece, row_parts, column_parts),
        grad=grad,
        source=source,
        result=written if epilogue is None else 4 * result.offset,
        **(epilogue.arguments(row_parts) if epilogue else {}),
        **tile_arguments(window),
        **scratch_regions(
            2 * chunk * POINTS,
            2 * chunk * PIXELS,
            max(row_block, column_block),
            POINTS * (width * tile.columns + PLANE_GAP),
            *(
                POINTS * (chunk * each + PLANE_GAP) * (size // each)
                for size, each in ((column_block, tile.columns), (row_block, width))
            ),
        ),
    )
    if written is not result:
        reduce_elements(program, SUM_OF_PIECES, [result], [written], [0])
