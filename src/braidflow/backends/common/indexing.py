"""Gathers and scatters. One pass checks the indices and turns them into offsets; a second moves the elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from braidflow.backends.common.access import Access, Cursor, describe, sources_by_name
from braidflow.backends.common.elementwise import copy, followed_order, map_elements, task_elements
from braidflow.backends.common.operand import Operand, coalesce
from braidflow.backends.common.program import Program, portable
from braidflow.core import dtypes, shapes
from braidflow.core.addressing import Addressing
from braidflow.core.shapes import Shape, ceil_divide, round_up
from braidflow.kernel import Builder, Value, kernel
from braidflow.kernel.math import dot, maximum, minimum, select, unravel

_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "amax": maximum,
    "amin": minimum,
}
# Threads that share rows take at least this many columns each, so that they seldom share a cache line.
_COLUMN_UNIT = 64
_FEWEST_VECTOR_COLUMNS = 4

# A dimension's size, and its stride in the indexed tensor, in the offsets and in the selection.
Dimension = tuple[int, Shape]


def _add_offset(offset: Value, index: Value, size: Value, stride: Value, addressing: Addressing, dim: int) -> Value:
    index = index.cast(dtypes.int64)
    wrapped = select(index < 0, index + size, index) if addressing.wraps else index
    message = f"index {{value}} is out of bounds for dimension {dim} with size {{bound}}"
    index.builder.check((wrapped >= 0) & (wrapped < size), addressing.error, message, index, size)
    return offset + wrapped * stride


def checked_offsets(program: Program, tensor: Operand, indices: Sequence[Operand], addressing: Addressing) -> Operand:
    """Where the indices lead in `tensor`, ready to broadcast to the selection. A bad index fails the program here."""
    program.name = addressing.name
    compact = []
    for index in indices:
        # An expanded index is read once, which also lets whole rows move as vectors.
        shape = index.distinct().shape
        compact.append(
            index.window(addressing.aligned(shape, tensor.ndim, 1), addressing.aligned(index.strides, tensor.ndim, 0))
        )
    offsets = program.temporary(shapes.broadcast(addressing.name, *(each.shape for each in compact)), dtypes.int64)
    earlier: Operand | int = 0
    for dim, index in zip(addressing.dims, compact):
        inputs = [earlier, index, tensor.shape[dim], tensor.strides[dim]]
        constants: tuple[Any, ...] = (addressing, dim)
        map_elements(program, _add_offset, [offsets], inputs, constants)
        earlier = offsets
    return offsets


def _nested(builder: Builder, sizes: Sequence[Value]) -> Iterator[list[Value]]:
    if not sizes:
        yield []
        return
    for first in builder.range(sizes[0]):
        for rest in _nested(builder, sizes[1:]):
            yield [first, *rest]


@kernel
def _move(
    builder: Builder, action: str, accesses: tuple[Access, ...], free_rank: int, serial_rank: int, vectorised: bool
) -> None:
    """The shape is (*free, *serial, columns). Tasks divide the free dimensions and the columns, never the serial."""
    grid, serial = builder.integers("grid", free_rank + 1), builder.integers("serial", serial_rank)
    columns, column_block, units, task_units = builder.integers("extents", 4)
    strides = builder.integers("strides", 3 * (free_rank + serial_rank + 1))
    indexed, offsets, selection = (Cursor(builder, index, accesses[index], strides[index - 3]) for index in range(3))

    def combined(read_old: Callable[[], Value], new: Any) -> Value:
        new = new.cast(accesses[0].dtype)
        return new if action == "replace" else _COMBINE[action](read_old(), new)

    def move_element(start: Value, offset: Value, own_start: Value) -> None:
        place = indexed.pointer + (start + offsets.pointer[offset])
        place.store(combined(place.load, selection.uniform(own_start)))

    def move_vector(start: Value, offset: Value, own_start: Value, column: Value, mask: Value | None) -> None:
        row_offset = offsets.uniform(offset)
        if row_offset is None:
            places = (builder.iota(builder.lanes) + column) * indexed.stride + offsets.load(offset, column, mask)

        def read() -> Value:
            if row_offset is None:
                return (indexed.pointer + start).gather(places, mask)
            return indexed.load(start + row_offset, column, mask)

        if action == "read":
            selection.store(own_start, column, read(), mask)
        elif row_offset is None:
            (indexed.pointer + start).scatter(places, combined(read, selection.load(own_start, column, mask)), mask)
        else:
            indexed.store(start + row_offset, column, combined(read, selection.load(own_start, column, mask)), mask)

    first_unit = builder.task * task_units
    for unit in builder.range(first_unit, minimum(first_unit + task_units, units)):
        *free, column_index = unravel(unit, grid)
        first_column = column_index * column_block
        for inner in _nested(builder, serial):
            start, offset, own_start = (
                builder.coerce(dot([*free, *inner], strides[index::3]), dtypes.int64) for index in range(3)
            )
            if not vectorised:
                move_element(start, offset, own_start)
                continue
            last_column = minimum(first_column + column_block, columns)
            for column, mask in builder.vectors(first_column, last_column, builder.lanes):
                move_vector(start, offset, own_start, column, mask)


def _launch(
    program: Program,
    action: str,
    operands: Sequence[Operand],
    free: Sequence[Dimension],
    serial: Sequence[Dimension],
    vector: Dimension | None,
) -> None:
    columns, column_strides = vector or (1, (0, 0, 0))
    repeats = math.prod(size for size, _ in serial)
    rows = math.prod(size for size, _ in free)
    column_block = min(columns, round_up(ceil_divide(task_elements(), repeats), min(_COLUMN_UNIT, task_elements())))
    blocks = ceil_divide(columns, column_block)
    task_units = ceil_divide(task_elements(), repeats * column_block)
    program.launch(
        _move(action, tuple(map(describe, operands, column_strides)), len(free), len(serial), vector is not None),
        ceil_divide(rows * blocks, task_units),
        grid=[*(size for size, _ in free), blocks],
        serial=[size for size, _ in serial],
        extents=(columns, column_block, rows * blocks, task_units),
        strides=[*(stride for _, strides in (*free, *serial) for stride in strides), *column_strides],
        **sources_by_name(operands),
    )


def _walked(tensor: Operand, shape: Shape, addressing: Addressing) -> Operand:
    return tensor.window(shape, addressing.walked_strides(tensor.strides, len(shape)))


def _reaches_nothing(tensor: Operand, shape: Shape, addressing: Addressing) -> bool:
    """As in PyTorch, the indices of an empty selection go unchecked, unless no index could be valid."""
    return 0 in shape and all(tensor.shape[dim] for dim in addressing.dims)


@portable("index")
@portable("index_select")
@portable("gather")
def gather(program: Program, input: Operand, *arguments: Any) -> None:
    *indices, addressing = arguments
    if _reaches_nothing(input, tuple(program.metas[0].shape), addressing):
        return
    offsets = checked_offsets(program, input, indices, addressing)
    source_layout: Any = program.input_layouts[0]
    follows = source_layout.private and input.ndim == program.metas[0].ndim and 0 not in input.strides
    output = program.output(0, input.order if follows else None)
    if output.numel:
        operands = [_walked(input, output.shape, addressing), offsets.expand(output.shape), output]
        *free, vector = coalesce(output.shape, output.order, operands) or [(1, (1, 0, 1))]
        _launch(program, "read", operands, free, [], vector)


def _scatter(program: Program, target: Operand, values: Operand, *arguments: Any) -> None:
    """Elements that can meet in one place are handled by one task, in row-major order."""
    *indices, addressing, action = arguments
    shape = addressing.selection(target.shape, [index.shape for index in indices])
    if _reaches_nothing(target, shape, addressing):
        return
    offsets = checked_offsets(program, target, indices, addressing)
    if 0 in shape:
        return
    operands = [_walked(target, shape, addressing), offsets.expand(shape), values.expand(shape)]
    walked = operands[0]
    free = coalesce(shape, [dim for dim in walked.order if walked.strides[dim]], operands)
    serial = coalesce(shape, [dim for dim, stride in enumerate(walked.strides) if not stride], operands)
    nearest = min((target.strides[dim] for dim in addressing.dims if target.shape[dim] > 1), default=math.inf)
    # Vectors pay along a dimension that lies inside the indexed ones in memory.
    vectorised = free and free[-1][0] >= _FEWEST_VECTOR_COLUMNS and free[-1][1][0] < nearest
    vector = free.pop() if vectorised else None
    program.work += math.prod(shape)
    _launch(program, action, operands, free, serial, vector)


portable("index_put_")(_scatter)


@portable("index_put")
@portable("index_reduce")
def _scatter_into_copy(program: Program, input: Operand, *arguments: Any) -> None:
    output = program.output(0, followed_order(program))
    copy(program, output, input)
    _scatter(program, output, *arguments)


@portable("embedding")
def _embedding(program: Program, weight: Operand, index: Operand, addressing: Addressing, *options: Any) -> None:
    gather(program, weight, index, addressing)
