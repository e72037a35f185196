"""Products of very few rows, as in decoding. Memory sets their pace, so the matrix is read once, where it lies."""

from __future__ import annotations

import itertools

from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.cpu.product.blocking import block_streamed
from braidflow.backends.cpu.product.epilogue import Finisher, Form, rounding
from braidflow.backends.cpu.product.tile import Tile
from braidflow.backends.cpu.window import Window, clear
from braidflow.core.dtypes import arithmetic_type, dtype
from braidflow.core.shapes import ceil_divide
from braidflow.kernel import Builder, Pointer, Value, kernel
from braidflow.kernel.math import fma, minimum
from braidflow.kernel.targets.processor import current_target

_MOST_ROWS = 4
# A smaller matrix lies in the cache, where packing it costs little.
_LEAST_ELEMENTS = 1 << 14
# Lines of the matrix that are read side by side.
_LINES = 4
# How far the prefetches run ahead, in bytes.
_AHEAD = 4096


def is_streamed(window: Window, right: Operand) -> bool:
    is_large = right.numel >= _LEAST_ELEMENTS and right.dtype.is_floating_point
    return is_large and not window.rank and window.rows <= _MOST_ROWS


def _dot_products(
    held: list[Pointer], left: list[Pointer], right: Pointer, stride: Value, depth: Value, columns: Value, lanes: int
) -> None:
    """The matrix runs along the sum."""
    builder, count = right.builder, _LINES if len(left) <= 2 else _LINES // 2
    ahead = (_AHEAD // right.dtype.itemsize // (depth * count) + 1) * count * stride
    for column in builder.range(0, columns, count):
        lines = [right + minimum(column + index, columns - 1) * stride for index in range(count)]
        sums = [[builder.variable(0, held[0].dtype, lanes) for _ in lines] for _ in left]
        for k, mask in builder.vectors(0, depth, lanes):
            factors = [(row + k).load(lanes, mask) for row in left]
            for index, line in enumerate(lines):
                (line + ahead + k).prefetch(level=2)
                vector = (line + k).load(lanes, mask)
                for factor, own in zip(factors, sums):
                    own[index].value = fma(factor, vector, own[index].value)
        for (row, own), index in itertools.product(zip(held, sums), range(count)):
            row[column + index] = own[index].value.reduce(Value.__add__)


def _scaled_rows(
    held: list[Pointer], left: list[Pointer], right: Pointer, stride: Value, depth: Value, columns: Value, lanes: int
) -> None:
    """The matrix runs along the columns."""
    builder, whole = right.builder, depth & -_LINES
    ahead = (_AHEAD // right.dtype.itemsize // (columns * _LINES) + 1) * _LINES * stride
    for row in held:
        clear(builder, row, (columns + (lanes - 1)) & -lanes)
    for start, stop, count in ((0, whole, _LINES), (whole, depth, 1)):
        for k in builder.range(start, stop, count):
            factors = [[row[k + index] for index in range(count)] for row in left]
            for column, mask in builder.vectors(0, columns, lanes):
                totals = [(row + column).load(lanes) for row in held]
                for index in range(count):
                    line = right + (k + index) * stride + column
                    (line + ahead).prefetch(level=2)
                    vector = line.load(lanes, mask)
                    totals = [fma(own[index], vector, total) for own, total in zip(factors, totals)]
                for row, total in zip(held, totals):
                    (row + column).store(total)


@kernel
def _streamed(
    builder: Builder, rows: int, source: dtype, element: dtype, transposes: bool, has_bias: bool, form: Form
) -> None:
    depth, all_columns, block, stride, left_stride, origin, result_stride = builder.integers("extents", 7)
    wide, first, zero = arithmetic_type(element), builder.task * block, builder.task * 0
    tile = Tile(wide, rows, 2, builder.target.lanes(wide))
    columns, pitch = minimum(all_columns - first, block), block + 2 * tile.columns
    left, right = (
        builder.buffer("left", source),
        builder.buffer("right", element) + (first * stride if transposes else first),
    )
    bias = builder.buffer("bias", element) + first if has_bias else None
    finisher, held = Finisher(builder, form, tile, first, columns, zero), builder.scratch(wide)
    held_rows, left_rows = (
        [start + row * step for row in range(rows)] for start, step in ((held, pitch), (left, left_stride))
    )
    # A whole line of the cache at a time, where the registers allow it.
    lanes = tile.lanes if transposes and rows > 1 else max(tile.lanes, 64 // wide.itemsize)
    (_dot_products if transposes else _scaled_rows)(held_rows, left_rows, right, stride, depth, columns, lanes)
    finisher.finish(held, bias, lambda row: origin + row * result_stride + first, zero + rows, (zero, columns), pitch)


def multiply_streamed(
    program: Program, result: Operand, left: Operand, window: Window, right: Operand, bias: Operand | None
) -> None:
    """As `multiply`, for what `is_streamed` accepts."""
    (depth, columns), wide = right.shape, arithmetic_type(result.dtype)
    result = rounding(program, result, columns)
    epilogue = result.epilogue
    transposes = right.strides[0] == 1 if columns == 1 else right.strides[1] != 1
    block = block_streamed(depth, columns, transposes)
    program.operations += 2 * window.rows * right.numel
    program.launch(
        _streamed(window.rows, left.dtype, result.dtype, transposes, bias is not None, epilogue.form),
        ceil_divide(columns, block),
        scratch=window.rows * (block + 4 * current_target().lanes(wide)) * wide.itemsize + 256,
        extents=(
            depth,
            columns,
            block,
            right.strides[transposes],
            window.strides[0],
            result.offset,
            window.row_strides[0],
        ),
        left=left,
        right=right.window(right.shape, right.strides, window.taps[0][-1]),
        bias=bias,
        **epilogue.arguments(1),
    )
