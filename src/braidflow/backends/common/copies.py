"""Ops that only move elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from braidflow.backends.common.access import positions
from braidflow.backends.common.elementwise import copy, followed_order, map_elements, task_elements
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program, portable
from braidflow.core.devices import CPU
from braidflow.core.dtypes import dtype
from braidflow.core.meta import Layout
from braidflow.core.shapes import Shape, ceil_divide
from braidflow.core.strides import dense
from braidflow.kernel import Builder, Value, kernel
from braidflow.kernel.math import minimum, select

# With more pieces than this, one launch over a table of them beats a launch for each.
_FEW_PIECES = 8


@portable("copy")
@portable("zeros")
@portable("ones")
@portable("full")
def _copy(program: Program, source: Operand, layout: Layout) -> None:
    program.output_layouts[:] = [layout for _ in program.output_layouts]
    copy(program, _as_pairs(program.output()), _as_pairs(source))


def _as_pairs(operand: Operand) -> Operand:
    """A graph moves its complex inputs and results whole."""
    if not operand.dtype.is_complex:
        return operand
    shape, steps = (*operand.shape, 2), (*(2 * stride for stride in operand.strides), 1)
    return Operand(operand.slot, operand.dtype.to_real(), shape, steps, 2 * operand.offset)


def _private_order(program: Program) -> Shape | None:
    """The physical order of the first input that has a private layout and the output's rank."""
    for layout, operand in zip(program.input_layouts, program.inputs):
        if isinstance(layout, Layout) and layout.private and operand is not None:
            if operand.ndim == program.metas[0].ndim and 0 not in operand.strides:
                return operand.order
    return None


@kernel
def _join(builder: Builder, element: dtype) -> None:
    """Each piece is (address, first column, columns): dense rows that go side by side into the output's."""
    output, pieces = builder.buffer("output", element), builder.table("pieces")
    count, task_pieces, rows, row_stride = builder.integers("extents", 4)
    first = builder.task * task_pieces
    for piece in builder.range(first, minimum(first + task_pieces, count)):
        address, start, columns = (pieces[piece * 3 + field] for field in range(3))
        for row in builder.range(rows):
            source = builder.pointer_at(address, element) + row * columns
            destination = output + (row * row_stride + start)
            for column, mask in builder.vectors(0, columns, builder.lanes):
                (destination + column).store((source + column).load(builder.lanes, mask), mask)


@portable("cat")
def _cat(program: Program, *arguments: Any) -> None:
    *pieces, dim, stacks = arguments
    output = program.output(0, _private_order(program))
    pieces = [piece.inserted(dim) if stacks else piece for piece in pieces if piece.numel]
    starts = itertools.accumulate((piece.shape[dim] for piece in pieces), initial=0)
    order = output.order
    # Only the CPU's kernels can take a table of addresses.
    joins = len(pieces) > _FEW_PIECES and program.device is CPU
    if not joins or not all(each.dtype is output.dtype and each.is_dense(order) for each in pieces):
        for piece, start in zip(pieces, starts):
            copy(program, output.narrow(dim, start, piece.shape[dim]), piece)
        return
    inner = math.prod(output.shape[each] for each in order[order.index(dim) + 1 :])
    row_stride = inner * output.shape[dim]
    task_pieces = ceil_divide(task_elements() * len(pieces), output.numel)
    program.launch(
        _join(output.dtype),
        ceil_divide(len(pieces), task_pieces),
        output=output,
        pieces=[word for each, start in zip(pieces, starts) for word in (each, start * inner, each.shape[dim] * inner)],
        extents=(len(pieces), task_pieces, output.numel // row_stride, row_stride),
    )


@portable("flip")
def _flip(program: Program, input: Operand, dims: Shape) -> None:
    for dim in dims:
        input = input.narrow(dim, input.shape[dim] - 1, input.shape[dim], -1)
    copy(program, program.output(0, followed_order(program)), input)


@portable("repeat")
def _repeat(program: Program, input: Operand, spaced: Shape, expanded: Shape, merged: Shape) -> None:
    source = input.view(spaced)
    assert source is not None, "strides can always add a dimension of size one"
    copy(program, program.output().window(expanded, dense(expanded)), source)


@portable("regroup")
def _regroup(program: Program, input: Operand, split: Shape, order: Shape, merged: Shape) -> None:
    output = program.output(0, _private_order(program))
    source, destination = input.view(split), output.view([split[dim] for dim in order])
    assert source is not None and destination is not None, "strides can always split a dimension"
    copy(program, destination, source.permute(order))


@portable("pad")
def _pad(program: Program, input: Operand, value: Operand, widths: Sequence[tuple[int, int]], mode: str) -> None:
    """The interior first; then the borders of one dimension at a time, from what is already filled."""
    output = program.output(0, _private_order(program))

    def interior(first_dim: int) -> Operand:
        window = output
        for dim in range(first_dim, output.ndim):
            window = window.narrow(dim, widths[dim][0], input.shape[dim])
        return window

    copy(program, interior(0), input)
    for dim, (before, after) in enumerate(widths):
        filled, size = interior(dim + 1), input.shape[dim]
        end = before + size
        # Where the leading and the trailing border start reading, and in which direction.
        leading, trailing, step = {
            "reflect": (2 * before, end - 2, -1),
            "replicate": (before, end - 1, 0),
        }.get(mode, (size, before, 1))
        for start, width, origin in ((0, before, leading), (end, after, trailing)):
            source = value if mode == "constant" else filled.narrow(dim, origin, width, step)
            copy(program, filled.narrow(dim, start, width), source)


def _keep_triangle(value: Value, distance: Value, diagonal: Value, upper: bool) -> Value:
    return select(distance >= diagonal if upper else distance <= diagonal, value, 0)


@portable("triangle")
def _triangle(program: Program, input: Operand, diagonal: Operand, upper: bool) -> None:
    distances = positions(input.shape[-2:], (-1, 1))
    output = program.output(0, followed_order(program))
    map_elements(program, _keep_triangle, [output], [input, distances, diagonal], (upper,))
