"""Layer, RMS and group normalization, forward and backward."""

from __future__ import annotations

import functools
import math
from typing import Any

from braidflow.backends.common.elementwise import arranged, followed_order, map_elements
from braidflow.backends.common.moments import moments
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program, schedule
from braidflow.backends.common.reduction import reduce_elements
from braidflow.backends.cpu import row_norms
from braidflow.core.dtypes import arithmetic_type, float64
from braidflow.core.shapes import Shape
from braidflow.kernel import Value
from braidflow.kernel.math import fma, sqrt
from braidflow.kernel.reducer import Reducer, State, add_states, float_zeros


def _factors(mean: Value, squares: Value, count: Value, eps: Value, element: Any) -> State:
    # What rounding takes from the mean is kept apart, for inputs whose spread is small beside their mean.
    return [mean, mean - mean.cast(element).cast(float64), 1 / sqrt(squares / count + eps)]


def _standard(value: Value, mean: Value, remainder: Value, scale: Value) -> Value:
    return (value - mean - remainder) * scale


def _normalized(value: Value, weight: Value, bias: Value, *factors: Value) -> Value:
    return fma(_standard(value, *factors), weight, bias)


def _input_gradient(value: Value, grad: Value, weight: Value, along: Value, mean: Value, *factors: Value) -> Value:
    return (grad * weight - mean - _standard(value, *factors) * along) * factors[-1]


def _terms(value: Value, grad: Value, weight: Value, *factors: Value) -> State:
    inner = grad * weight.cast(grad.dtype)
    return [inner * _standard(value, *factors), inner]


def _square(value: Value) -> Value:
    return value.cast(float64) * value.cast(float64)


_SUMS = Reducer(float_zeros(2), add_states, _terms)
_MEANS = Reducer(_SUMS.identity, add_states, _terms, lambda state, count: [part / count for part in state])
# Moments about zero, in the form that `moments` gives them.
_SQUARES = Reducer(_SUMS.identity, add_states, lambda value: [value.builder.constant(0, float64), _square(value)])


def _seen(operand: Operand, shape: Shape) -> Operand:
    """The op's frame only splits dimensions, which any strides allow."""
    view = operand.view(shape)
    assert view is not None
    return view


def _parameter(program: Program, parameter: Operand | None, shape: Shape, default: float) -> Operand | float:
    return default if parameter is None else _seen(arranged(program, parameter), shape)


def _row_length(program: Program, shape: Shape, parameter_shape: Shape, dims: Shape) -> int | None:
    """The length of the rows, if the kernels for contiguous rows apply."""
    length = math.prod(shape[dims[0] :])
    same_rows = parameter_shape == (1,) * dims[0] + shape[dims[0] :]
    contiguous = program.output(0, followed_order(program)).is_dense()
    return length if same_rows and contiguous and length <= row_norms.LONGEST_ROW else None


def _statistics(program: Program, source: Operand, eps: Operand, dims: Shape, centred: bool) -> list[Operand]:
    if centred:
        mean, squares = moments(program, source, dims)
    else:
        shape = [1 if dim in dims else size for dim, size in enumerate(source.shape)]
        mean, squares = (program.temporary(shape, float64, source.order) for _ in range(2))
        reduce_elements(program, _SQUARES, [mean, squares], [source], dims)
    element = arithmetic_type(source.dtype)
    factors = [program.temporary(mean.shape, element, source.order) for _ in range(3)]
    map_elements(program, _factors, factors, [mean, squares, float(source.numel // mean.numel), eps], (element,))
    return factors


def _forward(
    centred: bool,
    program: Program,
    input: Operand,
    weight: Operand | None,
    bias: Operand | None,
    eps: Operand,
    *frame: Shape,
) -> Any:
    if not input.numel:
        return None
    if length := _row_length(program, *frame):
        return row_norms.normalize(program, input, weight, bias, eps, length, centred)
    shape, parameter_shape, dims = frame
    source, result = _seen(input, shape), _seen(program.output(0, followed_order(program)), shape)
    parameters = _parameter(program, weight, parameter_shape, 1.0), _parameter(program, bias, parameter_shape, 0.0)
    inputs = [source, *parameters, *_statistics(program, source, eps, dims, centred)]
    return map_elements(program, _normalized, [result], inputs, read_as=[input.dtype] * len(inputs))


def _backward(
    centred: bool,
    program: Program,
    incoming: Operand,
    input: Operand,
    weight: Operand | None,
    eps: Operand,
    *frame: Shape,
) -> Any:
    if not input.numel:
        return NotImplemented
    if length := _row_length(program, *frame):
        return row_norms.differentiate(program, incoming, input, weight, eps, length, centred)
    shape, parameter_shape, dims = frame
    source, grad = _seen(input, shape), _seen(incoming, shape)
    factors = _statistics(program, source, eps, dims, centred)
    scaling = _parameter(program, weight, parameter_shape, 1.0)
    means = [program.temporary(factors[0].shape, factors[0].dtype, source.order) for _ in range(2)]
    reduce_elements(program, _MEANS, means, [source, grad, scaling, *factors], dims)
    result = _seen(program.output(0, followed_order(program)), shape)
    inputs = [source, grad, scaling, means[0], means[1] if centred else 0.0, *factors]
    map_elements(program, _input_gradient, [result], inputs, read_as=[input.dtype] * len(inputs))
    shared = [dim for dim, size in enumerate(parameter_shape) if size == 1]
    return reduce_elements(
        program, _SUMS, [program.output(1), program.output(2)], [source, grad, 1.0, *factors], shared
    )


for _name, _centred in (("layer_norm", True), ("group_norm", True), ("rms_norm", False)):
    schedule(_name)(functools.partial(_forward, _centred))
    schedule(f"{_name}_backward")(functools.partial(_backward, _centred))
