"""One kernel generator for every elementwise op, with any broadcasting and strides."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from braidflow.backends.common import transpose
from braidflow.backends.common.access import Access, Cursor, as_operand, describe, sources_by_name
from braidflow.backends.common.operand import POSITION, Operand, coalesce
from braidflow.backends.common.program import Program
from braidflow.backends.common.sweeps import FEWEST_TASKS, describe_sweep
from braidflow.core.devices import CPU
from braidflow.core.dtypes import dtype
from braidflow.core.meta import Layout
from braidflow.core.op import Op
from braidflow.core.shapes import ceil_divide
from braidflow.kernel import Builder, Value, kernel
from braidflow.kernel.math import dot, minimum, unravel
from braidflow.kernel.targets.processor import Target, current_target

TASK_ELEMENTS = Target.task_elements
_FILLED_BYTES_PER_WORK = 64


def task_elements() -> int:
    """For a schedule that serves every device."""
    return current_target().task_elements


@kernel
def _elementwise(
    builder: Builder,
    function: Callable[..., Any],
    constants: tuple[Hashable, ...],
    accesses: tuple[Access, ...],
    read_as: tuple[dtype | None, ...],
    outer_rank: int,
    streams: bool,
) -> None:
    """The shape is (*outer, rows, columns), and a unit of work is a block of rows and columns. Inputs come first."""
    count = len(accesses)
    if builder.lanes > 1 and all(each.kind == "unit" and each.dtype.itemsize == 1 for each in accesses):
        # Masks and bytes would fill a quarter of a register.
        builder.lanes *= 4
    grid = builder.integers("grid", outer_rank + 2)
    rows, columns, row_block, units, task_units = builder.integers("extents", 5)
    column_block = builder.integer("column_block")
    strides = builder.integers("strides", count * (outer_rank + 2))
    cursors = [Cursor(builder, index, access, strides[index - count]) for index, access in enumerate(accesses)]
    if streams:
        wanted = builder.integer("streams") != 0
        for output in cursors[len(read_as) :]:
            output.stream_unless_among(cursors[: len(read_as)], wanted)

    def converted(value: Value, element: dtype | None) -> Value:
        return value if element is None else value.cast(element)

    first_unit = builder.task * task_units
    for unit in builder.range(first_unit, minimum(first_unit + task_units, units)):
        *outer, row_index, column_index = unravel(unit, grid)
        first_row, first_column = row_index * row_block, column_index * column_block
        for row in builder.range(first_row, minimum(first_row + row_block, rows)):
            starts = [dot([*outer, row], strides[index::count]) for index in range(count)]
            uniforms = [cursor.uniform(start) for cursor, start, _ in zip(cursors, starts, read_as)]
            uniforms = [each if each is None else converted(each, element) for each, element in zip(uniforms, read_as)]
            last_column = minimum(first_column + column_block, columns)
            for column, mask in builder.vectors(first_column, last_column, builder.lanes):
                values = [
                    converted(cursor.load(start, column, mask), element) if uniform is None else uniform
                    for cursor, start, uniform, element in zip(cursors, starts, uniforms, read_as)
                ]
                results = function(*(value.splat(builder.lanes) for value in values), *constants)
                results = [results] if isinstance(results, Value) else results
                for index, result in enumerate(results, len(read_as)):
                    cursors[index].store(starts[index], column, result, mask)


def identity(value: Value) -> Value:
    return value


def map_elements(
    program: Program,
    function: Callable[..., Any],
    outputs: Sequence[Operand],
    inputs: Sequence[Operand | float],
    constants: tuple[Hashable, ...] = (),
    read_as: Sequence[dtype | None] | None = None,
    cost: int = 1,
) -> None:
    """Stores `function(*input values, *constants)`, one value or one for each output, at every element.

    Inputs broadcast to the outputs' shape. Kernels are cached by `function`, so define it once and not in a closure.
    A function that costs as much as several plain ones gets tasks that are `cost` times smaller.
    """
    shape = outputs[0].shape
    if 0 in shape:
        return
    if function is identity and isinstance(inputs[0], Operand) and transpose.try_copy(program, outputs[0], inputs[0]):
        return
    program.operations += 0 if function is identity else outputs[0].numel
    inputs = [_untransposed(program, each, outputs[0]) if isinstance(each, Operand) else each for each in inputs]
    operands = [*(as_operand(each, shape) for each in inputs), *outputs]
    dims = coalesce(shape, outputs[0].order, operands)
    dims = [(1, (1,) * len(operands))] * (2 - len(dims)) + dims
    (rows, _), (columns, column_strides) = dims[-2:]
    per_task = ceil_divide(task_elements(), cost)
    if function is identity and program.device is CPU and not any(operands[0].strides):
        # A fill only streams stores, and a small one ends before another thread would wake.
        program.work -= outputs[0].numel - outputs[0].numel * outputs[0].dtype.itemsize // _FILLED_BYTES_PER_WORK
        per_task *= _FILLED_BYTES_PER_WORK // 8
    column_block = min(columns, per_task)
    row_block = min(rows, per_task // column_block)
    grid = [*(size for size, _ in dims[:-2]), ceil_divide(rows, row_block), ceil_divide(columns, column_block)]
    units, task_units = math.prod(grid), per_task // (row_block * column_block)
    tasks, accesses = ceil_divide(units, task_units), tuple(map(describe, operands, column_strides))
    is_dense, is_flat = outputs[0].is_dense(outputs[0].order), len(dims) == 2 and rows == 1 and tasks > 1
    if is_flat:
        # Only bounds, which stay true when a chain makes the tasks shorter.
        grid[-1] = units = columns
    streams = is_dense and program.streams(outputs[0])
    built = _elementwise(function, constants, accesses, tuple(read_as or [None] * len(inputs)), len(dims) - 2, streams)
    program.launch(
        built,
        tasks,
        grid=grid,
        extents=(rows, columns, row_block, units, task_units),
        column_block=column_block,
        streams=1,
        strides=[stride for _, strides in dims for stride in strides],
        **sources_by_name([*inputs, *outputs]),
    )
    in_order = is_dense and len(dims) == 2 and (is_flat or column_block == columns)
    if (tasks == 1 or (in_order and tasks >= FEWEST_TASKS)) and program.device is CPU and not built.checks_data:
        run = task_units * row_block * column_block
        program.sweep = functools.partial(describe_sweep, built, operands[: len(inputs)], outputs, run, is_flat)


def _untransposed(program: Program, source: Operand, output: Operand) -> Operand:
    """Transposing a large input in registers first is far cheaper than gathering it lane by lane."""
    if source.slot == POSITION or source.numel < task_elements() or not transpose.applies(output, source):
        return source
    turned = program.temporary(output.shape, source.dtype, output.order)
    return turned if transpose.try_copy(program, turned, source) else source


def copy(program: Program, destination: Operand, source: Operand | float) -> None:
    """Copies, broadcasting and converting; a number fills."""
    map_elements(program, identity, [destination], [source])


def arranged(
    program: Program, source: Operand, order: Sequence[int] | None = None, element: dtype | None = None
) -> Operand:
    """`source` dense in this order of dimensions and of this type: itself if it already is, or else a copy."""
    element = element or source.dtype
    if source.dtype is element and source.is_dense(order):
        return source
    result = program.temporary(source.shape, element, order)
    copy(program, result, source)
    return result


def private_order(program: Program, shape: Sequence[int]) -> Sequence[int] | None:
    """The physical order of the first input of this shape whose layout is private."""
    for layout, operand in zip(program.input_layouts, program.inputs):
        if isinstance(layout, Layout) and layout.private and layout.meta.shape == shape:
            assert operand is not None
            if 0 not in operand.strides:
                return operand.order
    return None


def followed_order(program: Program) -> Sequence[int] | None:
    """The physical order that the first output takes from the inputs."""
    return private_order(program, program.metas[0].shape)


def schedule_expression(program: Program, op: Op, read_as: Sequence[dtype | None], *attributes: Hashable) -> None:
    assert op.expression is not None
    order = followed_order(program)
    outputs = [program.output(index, order) for index in range(len(program.metas))]
    inputs = [operand for operand in program.inputs if operand is not None]
    map_elements(program, op.expression, outputs, inputs, attributes, read_as)
