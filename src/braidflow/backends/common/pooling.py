"""Max pools and separable weighted sums. Gradients gather too, so each element is written once, by one task."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program, portable
from braidflow.backends.common.reduction import reduce_elements
from braidflow.backends.common.windows import Block, Blocking, Walk, blocking, launch, packed, packed_output
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.core.windows import Adaptive, Axis, Windows, tagged
from braidflow.kernel import Builder, Value, kernel
from braidflow.kernel.math import fma, is_nan, select
from braidflow.kernel.reducer import MEAN_REDUCER

# Longer sums run in float64, to stay accurate.
_MOST_SINGLE_TAPS = 256


@kernel
def _max_pool(builder: Builder, shape: Blocking, element: dtype, tag_type: dtype | None) -> None:
    """As in PyTorch, the first of equal maxima wins, and the last NaN."""
    source, destination = builder.buffer("source", element), builder.buffer("destination", element)
    saved = None if tag_type is None else builder.buffer("winners", tag_type)
    # Tags as wide as the values share their comparison masks.
    wide = dtypes.int64 if tag_type is dtypes.int64 else dtypes.int32
    for block in Walk(builder, shape):
        first_tag = sum(map(block.first_tag, range(1, shape.rank)), block.first_tag(0)).cast(wide).splat(shape.lanes)
        maxima = [builder.variable(dtypes.value_range(element)[0], element, shape.lanes) for _ in block.masks]
        winners = [builder.variable(first_tag) for _ in block.masks]
        for offset, tag in block.taps():
            tags = tag.cast(wide).splat(shape.lanes)
            for value, maximum, winner in zip(block.load(source + offset), maxima, winners):
                wins = (value > maximum.value) | is_nan(value)
                maximum.value = select(wins, value, maximum.value)
                winner.value = select(wins, tags, winner.value)
        block.store(destination + block.destination, [each.value for each in maxima])
        if saved is not None:
            block.store(saved + block.destination, [each.value for each in winners])


@portable("max_pool")
def _schedule_max_pool(program: Program, input: Operand, axes: Sequence[Windows], tag_type: dtype | None) -> None:
    rank = len(axes)
    output, winners = packed_output(program, 0, rank), tag_type and packed_output(program, 1, rank)
    pool = _max_pool(blocking(input, rank, input.dtype), input.dtype, tag_type)
    taps = tagged(axes, tag_type is dtypes.int64, False)
    launch(program, pool, taps, packed(program, input, rank), output, winners=winners)


@kernel
def _route(builder: Builder, shape: Blocking, element: dtype, tag_type: dtype, transposed: bool) -> None:
    """Sums the taps that won. `winners` lies like the pool's output, which is the source if `transposed`."""
    source, destination = builder.buffer("source", element), builder.buffer("destination", element)
    winners = builder.buffer("winners", tag_type)
    for block in Walk(builder, shape):
        totals = [builder.variable(0, element, shape.lanes) for _ in block.masks]
        for offset, tag in block.taps():
            tags = tag.cast(tag_type).splat(shape.lanes)
            won = block.load(winners + (offset if transposed else block.destination))
            for value, winner, total in zip(block.load(source + offset), won, totals):
                total.value = select(winner == tags, total.value + value, total.value)
        block.store(destination + block.destination, [each.value for each in totals])


@portable("max_pool_route")
def _schedule_route(
    program: Program, input: Operand, winners: Operand, axes: Sequence[Windows], transposed: bool
) -> None:
    rank = len(axes)
    output = packed_output(program, 0, rank)
    route = _route(blocking(input, rank, input.dtype), input.dtype, winners.dtype, transposed)
    taps = tagged(axes, winners.dtype is dtypes.int64, transposed)
    launch(program, route, taps, packed(program, input, rank), output, winners=packed(program, winners, rank))


@kernel
def _resample(builder: Builder, shape: Blocking, element: dtype, working: dtype, uniform: bool) -> None:
    """`uniform` says that all the taps of a window have one weight, which then multiplies their sum."""
    source, destination = builder.buffer("source", element), builder.buffer("destination", element)
    weights = [builder.table(f"weights{dim}").as_type(working) for dim in range(shape.rank)]

    def summed(block: Block, dim: int, start: Value) -> list[Value]:
        if dim == shape.rank:
            return [value.cast(working) for value in block.load(source + start)]
        totals = [builder.variable(0, working, shape.lanes) for _ in block.masks]
        for offset, tag in block.taps_along(dim):
            weight = None if uniform else weights[dim][tag]
            for value, total in zip(summed(block, dim + 1, start + offset), totals):
                total.value = total.value + value if weight is None else fma(value, weight, total.value)
        if not uniform:
            return [total.value for total in totals]
        weight = weights[dim][block.first_tag(dim)]
        return [total.value * weight for total in totals]

    for block in Walk(builder, shape):
        block.store(destination + block.destination, summed(block, 0, block.source))


def _words(weights: np.ndarray, element: dtype) -> list[int]:
    return np.pad(weights, (0, len(weights) % 2)).astype(element.numpy).view(np.int64).tolist()


@portable("resample")
def _schedule_resample(program: Program, input: Operand, axes: Sequence[Axis], transposed: bool) -> None:
    rank = len(axes)
    is_global = not transposed and all(isinstance(axis, Adaptive) and axis.output == 1 for axis in axes)
    if is_global and input.numel and input.strides[-rank - 1] != 1:
        # Moving the channels last would cost more than the sums.
        return reduce_elements(program, MEAN_REDUCER, [program.output()], [input], range(input.ndim - rank, input.ndim))
    output = packed_output(program, 0, rank)
    if not output.numel:
        return
    with np.errstate(divide="ignore"):
        taps = [axis.weighted(transposed) for axis in axes]
    long = any(each.counts.max() > _MOST_SINGLE_TAPS for each in taps)
    working = dtypes.float64 if long else dtypes.arithmetic_type(input.dtype)
    resample = _resample(blocking(input, rank, working), input.dtype, working, not any(each.tag_step for each in taps))
    weights = {f"weights{dim}": _words(each.weights, working) for dim, each in enumerate(taps)}
    launch(program, resample, taps, packed(program, input, rank), output, **weights)
