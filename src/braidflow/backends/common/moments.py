"""Means and variances that stay accurate far from zero."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from braidflow.backends.common.elementwise import map_elements
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program, portable
from braidflow.backends.common.reduction import reduce_elements
from braidflow.core.dtypes import float64
from braidflow.core.strides import dense
from braidflow.kernel import Value
from braidflow.kernel.math import maximum, sqrt
from braidflow.kernel.reducer import Reducer, State, add_states, float_zeros


def _deviations(value: Value, pivot: Value) -> State:
    deviation = value.cast(float64) - pivot.cast(float64)
    return [value, deviation, deviation * deviation]


def _centred(state: State, count: Value) -> State:
    total, deviation, squares = state
    return [total / count, maximum(squares - deviation * (deviation / maximum(count, 1)), 0)]


_MOMENTS = Reducer(float_zeros(3), add_states, _deviations, _centred)


def moments(program: Program, source: Operand, dims: Sequence[int]) -> list[Operand]:
    """The mean and the sum of squared deviations from it, in float64, with `dims` kept at size one."""
    shape = [1 if dim in dims else size for dim, size in enumerate(source.shape)]
    results = [program.temporary(shape, float64, source.order) for _ in range(2)]
    # Deviations are taken from the first element, which cancels an offset common to all. What remains of the
    # cancellation falls within float64's spare digits, unless the input has none to spare.
    reduce_elements(program, _MOMENTS, results, [source, source.window(shape, source.strides)], dims)
    if source.dtype is float64:
        pivot, results = results[0], [program.temporary(shape, float64, source.order) for _ in range(2)]
        reduce_elements(program, _MOMENTS, results, [source, pivot], dims)
    return results


def _dispersion(mean: Value, squares: Value, divisor: Value, root: bool) -> State:
    return [sqrt(squares / divisor) if root else squares / divisor, mean]


def _schedule(root: bool, program: Program, input: Operand, divisor: Operand, dims: Sequence[int], _: bool) -> None:
    statistics: Sequence[Operand | float] = moments(program, input, dims) if input.numel else [math.nan] * 2
    shape = [1 if dim in dims else size for dim, size in enumerate(input.shape)]
    outputs = [program.output(index).window(shape, dense(shape)) for index in range(2)]
    map_elements(program, _dispersion, outputs, [*statistics, divisor], (root,))


portable("var_mean")(functools.partial(_schedule, False))
portable("std_mean")(functools.partial(_schedule, True))
