"""Copies between layouts whose innermost dimensions differ, by transposing square blocks in registers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from braidflow.backends.common.operand import POSITION, Operand, coalesce
from braidflow.backends.common.program import Program
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.core.shapes import ceil_divide
from braidflow.kernel import Builder, Pointer, Value, kernel
from braidflow.kernel.math import dot, minimum, unravel
from braidflow.kernel.targets.processor import current_target

_BITS = {2: dtypes.int16, 4: dtypes.float32, 8: dtypes.float64}
_BLOCK = 128
# Below this many elements on either side, most lanes of a block would idle.
_SHORTEST_SIDE = 3
_FEW_ROWS = 4


def transposed(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square block of vectors."""
    rows, lanes = list(rows), len(rows)
    distance = lanes // 2
    # Each round swaps the off-diagonal quarters of the sub-blocks of one size.
    while distance:
        low = [lane + lanes - distance if lane & distance else lane for lane in range(lanes)]
        high = [lane + lanes if lane & distance else lane + distance for lane in range(lanes)]
        for index in range(lanes):
            if not index & distance:
                upper, lower = rows[index], rows[index + distance]
                rows[index], rows[index + distance] = upper.shuffle(low, lower), upper.shuffle(high, lower)
        distance //= 2
    return rows


def load_block(source: Pointer, stride: Value, rows: Value, mask: Value | None, lanes: int) -> list[Value]:
    """The columns of the block at `source`. Rows past the last repeat it, so nothing outside is read."""
    return transposed([(source + minimum(rows - 1, row) * stride).load(lanes, mask) for row in range(lanes)])


def _interleaved(rows: Sequence[Value]) -> Iterator[Value]:
    """The columns of a few vectors, end to end."""
    lanes = rows[0].lanes
    for first in range(0, len(rows) * lanes, lanes):
        picks = [divmod(first + lane, len(rows)) for lane in range(lanes)]
        vector = rows[0]
        for index, row in enumerate(rows):
            order = [lanes + column if own == index else lane for lane, (column, own) in enumerate(picks)]
            vector = vector.shuffle(order, row)
        yield vector


@kernel
def _transpose(builder: Builder, element: dtype, outer_rank: int, few_rows: int) -> None:
    """The source runs along columns and the destination along rows, which with `few_rows` lie end to end."""
    source, destination = builder.buffer("source", element), builder.buffer("destination", element)
    grid = builder.integers("grid", outer_rank + 2)
    rows, columns, source_stride, destination_stride, units, task_units = builder.integers("extents", 6)
    strides = builder.integers("strides", 2 * outer_rank)
    lanes = min(builder.target.lanes(element), builder.lanes)
    first_unit = builder.task * task_units
    for unit in builder.range(first_unit, minimum(first_unit + task_units, units)):
        *outer, row_index, column_index = unravel(unit, grid)
        read, written = source + dot(outer, strides[0::2]), destination + dot(outer, strides[1::2])
        first, last = column_index * _BLOCK, minimum((column_index + 1) * _BLOCK, columns)
        if few_rows:
            # A masked store for each column would be several times slower.
            whole = first + ((last - first) & -lanes)
            for column in builder.range(first, whole, lanes):
                lines = [(read + (row * source_stride + column)).load(lanes) for row in range(few_rows)]
                for index, vector in enumerate(_interleaved(lines)):
                    (written + column * few_rows + index * lanes).store(vector)
            first = whole
        for column in builder.range(first, last, lanes):
            width = minimum(columns - column, lanes)
            for row, mask in builder.vectors(row_index * _BLOCK, minimum((row_index + 1) * _BLOCK, rows), lanes):
                corner = read + (row * source_stride + column)
                block = load_block(corner, source_stride, rows - row, builder.first_lanes(width, lanes), lanes)
                for index, vector in enumerate(block):
                    with builder.when(width > index):
                        (written + ((column + index) * destination_stride + row)).store(vector, mask)


def _crossed_dimension(dims: Sequence[tuple[int, tuple[int, ...]]]) -> int | None:
    if len(dims) < 2 or dims[-1][1][1] != 1 or dims[-1][1][0] in (0, 1) or dims[-1][0] < _SHORTEST_SIDE:
        return None
    return next(
        (index for index, (size, (stride, _)) in enumerate(dims) if stride == 1 and size >= _SHORTEST_SIDE), None
    )


def applies(destination: Operand, source: Operand) -> bool:
    if current_target().dialect is not None:
        return False
    if source.shape != destination.shape or source.slot == POSITION or source.dtype.itemsize not in _BITS:
        return False
    return _crossed_dimension(coalesce(source.shape, destination.order, [source, destination])) is not None


def try_copy(program: Program, destination: Operand, source: Operand) -> bool:
    """Copies if this is a transposition without conversion."""
    if source.dtype is not destination.dtype or not applies(destination, source):
        return False
    dims = coalesce(source.shape, destination.order, [source, destination])
    crossed = _crossed_dimension(dims)
    assert crossed is not None
    rows, (source_stride, _) = dims.pop()
    columns, (_, destination_stride) = dims.pop(crossed)
    grid = [*(size for size, _ in dims), ceil_divide(rows, _BLOCK), ceil_divide(columns, _BLOCK)]
    units, task_units = math.prod(grid), _BLOCK**2 // (min(rows, _BLOCK) * min(columns, _BLOCK))
    program.launch(
        _transpose(_BITS[source.dtype.itemsize], len(dims), rows if rows == destination_stride <= _FEW_ROWS else 0),
        ceil_divide(units, task_units),
        source=source,
        destination=destination,
        grid=grid,
        extents=(rows, columns, source_stride, destination_stride, units, task_units),
        strides=[stride for _, strides in dims for stride in strides],
    )
    return True
