"""Launches products. An operand here is just where the data starts: windows and strides say the rest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from braidflow.backends.common.elementwise import copy
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.common.reduction import reduce_elements
from braidflow.backends.cpu.product import kernels
from braidflow.backends.cpu.product.blocking import Blocking, block_product, block_transposed
from braidflow.backends.cpu.product.epilogue import Unwritten, rounding
from braidflow.backends.cpu.product.leanings import leanings
from braidflow.backends.cpu.product.streaming import is_streamed, multiply_streamed
from braidflow.backends.cpu.product.tile import Tile, choose_tile, is_paired
from braidflow.backends.cpu.product.transposed import PANEL_GAP, transposed_product
from braidflow.backends.cpu.window import Window
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.core.shapes import ceil_divide, round_up
from braidflow.kernel import Kernel
from braidflow.kernel.reducer import Reducer, add_states
from braidflow.kernel.targets.processor import current_target

# Multiply-adds that take about as long as touching one element does.
_PRODUCTS_PER_WORK = 16
# In a product this shallow the epilogue's own costs count, so several tiles share them.
_SHALLOW, _GROUPED_TILES = 128, 4
# In a narrow product, an element is used by fewer tiles than this, on average.
_NARROW_TILES = 2.5
# Against so few columns, packing the left operand costs more than reading it in place. Against twice as many it still
# does, unless its rows lie so far apart that they push each other out of the second cache.
_FEW_COLUMNS, _LONG_STRIDE = 16, 512
# Up to so many rows, tiles gain more by fetching the right operand's next block than their own next rows.
_FEW_ROWS = 200

SUM_OF_PIECES = Reducer(lambda element: [(element, 0)], add_states)


class Batch(NamedTuple):
    """A dimension of independent products, with each operand's stride along it."""

    size: int
    left: int = 0
    right: int = 0
    result: int = 0
    bias: int = 0


def product_type(element: dtype) -> dtype:
    """The type of a product's operands and result: integers wrap the same way whatever their width."""
    return element if element.is_floating_point else dtypes.int64


def unpacked_type(element: dtype) -> dtype:
    """The type of the left operand of `multiply`, which the microkernel reads in place."""
    return element if is_paired(current_target(), element) else dtypes.arithmetic_type(product_type(element))


def launch_product(
    program: Program,
    kernel: Kernel,
    tile: Tile,
    window: Window,
    batch: Sequence[Batch],
    extents: tuple[int, int, int],
    blocking: Blocking,
    table_rows: int,
    packed: int,
    held: int = 0,
    strips: int = 0,
    **arguments: Any,
) -> None:
    rows, columns, run = extents
    itemsize = tile.dtype.itemsize
    pitch = round_up(table_rows + tile.rows + 1, 8)
    sizes = [1, run if window.rank else 0, (len(window.taps) + 1) * pitch * 8 // itemsize, packed, held, strips]
    *regions, end = itertools.accumulate(round_up(size, 64 // itemsize) for size in sizes)
    grid = [ceil_divide(rows, blocking.rows), ceil_divide(columns, blocking.columns)]
    batches = math.prod(each.size for each in batch)
    program.launch(
        kernel,
        batches * math.prod(grid),
        scratch=end * itemsize,
        extents=extents,
        blocks=blocking[:3],
        pitch=pitch,
        grid=[*(each.size for each in batch), *reversed(grid)],
        regions=regions,
        **{f"{name}_strides": [getattr(each, name) for each in batch] for name in Batch._fields[1:]},
        **window.arguments(),
        **arguments,
    )


def multiply(
    program: Program,
    result: Operand,
    left: Operand,
    window: Window,
    right: Operand,
    bias: Operand | None = None,
    batch: Sequence[Batch] = (Batch(1),),
) -> None:
    """Each row of the window on `left` times `right`, which is one tap's (run, columns) matrix with a unit stride.

    The result's rows lie on the window's grid; they and the bias are contiguous.
    """
    (run, columns), taps, target = right.shape, len(window.taps), current_target()
    batches = math.prod(each.size for each in batch)
    if not window.rows * columns * batches:
        return
    if batches == 1 and is_streamed(window, right):
        return multiply_streamed(program, result, left, window, right, bias)
    tile = choose_tile(target, result.dtype, columns, leanings().tile)
    if result.dtype is not tile.dtype:
        result = rounding(program, result, columns)
    blocking = block_product(target, tile, batches, window.rows, columns, taps, run)
    transposes = columns > 1 and right.strides[1] != 1
    program.operations += 2 * batches * window.rows * columns * taps * run
    program.work += batches * window.rows * round_up(columns, tile.columns) * taps * run // _PRODUCTS_PER_WORK
    epilogue = result.epilogue if isinstance(result, Unwritten) else None
    arguments: dict[str, Any] = {"result": result}
    if epilogue is not None:
        arguments = epilogue.arguments(ceil_divide(window.rows, blocking.rows))
        arguments["result"] = result.offset * result.dtype.itemsize
        group = arguments["group"] = tile.rows * (
            _GROUPED_TILES if taps * run <= min(_SHALLOW, taps * blocking.depth) else 1
        )
        arguments["held"] = blocking.rows * blocking.columns if blocking.depth < run else group * tile.columns
    form, odd = epilogue and epilogue.form, run % tile.step != 0
    few_rows = window.rows <= _FEW_ROWS and taps * right.numel * right.dtype.itemsize > target.cache_bytes
    launch_product(
        program,
        kernels.product(tile, result.dtype, window.rank, len(batch), transposes, bias is not None, form, odd, few_rows),
        tile,
        window,
        batch,
        (window.rows, columns, run),
        blocking,
        blocking.rows,
        taps * tile.steps(blocking.depth) * blocking.columns,
        left=left,
        right=right,
        bias=bias,
        right_stride=right.strides[transposes],
        **arguments,
    )


def is_shallow(points: int, rows: int, columns: int) -> bool:
    """Whether a transposed product has so few points that it needs no pieces, and so can take an epilogue."""
    return 0 < points <= 2 * min(rows, columns)


def multiply_transposed(
    program: Program,
    result: Operand,
    left: Operand,
    window: Window,
    right: Operand,
    batch: Sequence[Batch] = (Batch(1),),
) -> None:
    """The sum over the window's points of a run of `left`, on its grid, times the taps of `right` laid end to end.

    `result` is (rows, taps x run), with contiguous rows.
    """
    (rows, columns), points, target = result.shape, window.rows, current_target()
    batches = math.prod(each.size for each in batch)
    whole = result.window(
        [*(each.size for each in batch), rows, columns], [*(each.result for each in batch), *result.strides]
    )
    if not whole.numel or not points:
        return copy(program, whole, 0)
    tile = choose_tile(target, result.dtype, columns, leanings().tile)
    blocking = block_transposed(target, tile, batches, rows, columns, points, isinstance(result, Unwritten))
    pieces = ceil_divide(points, blocking.piece)
    written = whole if pieces == 1 else program.temporary((pieces, *whole.shape), tile.dtype)
    arguments: dict[str, Any] = {"result": written}
    form = None
    if isinstance(written, Unwritten) or written.dtype is not tile.dtype:
        written = rounding(program, written, columns)
        form, arguments = written.epilogue.form, written.epilogue.arguments(ceil_divide(rows, blocking.rows))
        arguments["result"] = written.offset * written.dtype.itemsize
        arguments["held"] = (blocking.rows if blocking.depth < points else tile.rows) * blocking.columns
    batch = [each._replace(result=stride) for each, stride in zip(batch, written.strides[-whole.ndim :])]
    program.operations += 2 * batches * rows * columns * points
    program.work += batches * rows * round_up(columns, tile.columns) * points // _PRODUCTS_PER_WORK
    left_stride = next((step for step, count in zip(window.row_strides[::-1], window.counts[::-1]) if count > 1), 0)
    narrow = rows * columns < _NARROW_TILES * tile.columns * (rows + columns)
    is_read_little = columns <= _FEW_COLUMNS * (2 if left_stride < _LONG_STRIDE else 1)
    in_place = is_read_little and result.dtype is tile.dtype and rows % tile.rows in (0, *tile.heights)
    launch_product(
        program,
        transposed_product(tile, result.dtype, written.dtype, window.rank, len(batch) + 1, narrow, in_place, form),
        tile,
        window,
        [*batch, Batch(pieces, result=written.strides[0])],
        (rows, columns, columns // len(window.taps)),
        blocking,
        blocking.depth,
        (tile.steps(blocking.depth) + PANEL_GAP) * blocking.columns,
        strips=tile.steps(blocking.depth) * tile.strip.columns,
        left=left,
        right=right,
        result_stride=written.strides[-2],
        points=points,
        piece=blocking.piece,
        left_stride=left_stride,
        **arguments,
    )
    if pieces > 1:
        reduce_elements(program, SUM_OF_PIECES, [whole], [written], [0])
