"""Layer and group normalization, forward and backward."""

from __future__ import annotations

from typing import Any

from braidflow.backends.cpu.elementwise import arranged, followed_order, map_elements
from braidflow.backends.cpu.moments import moments
from braidflow.backends.cpu.operand import Operand
from braidflow.backends.cpu.program import Program, schedule
from braidflow.backends.cpu.reduction import reduce_elements
from braidflow.core.dtypes import arithmetic_type, float64
from braidflow.core.shapes import Shape
from braidflow.kernel import Value
from braidflow.kernel.math import fma, sqrt
from braidflow.kernel.reducer import Reducer, State, add_states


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


_SUMS = Reducer(lambda element: [(float64, 0)] * 2, add_states, _terms)
_MEANS = Reducer(_SUMS.identity, add_states, _terms, lambda state, count: [part / count for part in state])


def _seen(operand: Operand, shape: Shape) -> Operand:
    """The op's frame only splits dimensions, which any strides allow."""
    view = operand.view(shape)
    assert view is not None
    return view


def _parameter(program: Program, parameter: Operand | None, shape: Shape, default: float) -> Operand | float:
    return default if parameter is None else _seen(arranged(program, parameter), shape)


def _statistics(program: Program, source: Operand, eps: Operand, dims: Shape) -> list[Operand]:
    mean, squares = moments(program, source, dims)
    element = arithmetic_type(source.dtype)
    factors = [program.temporary(mean.shape, element, source.order) for _ in range(3)]
    map_elements(program, _factors, factors, [mean, squares, float(source.numel // mean.numel), eps], (element,))
    return factors


def _forward(
    program: Program, input: Operand, weight: Operand | None, bias: Operand | None, eps: Operand, *frame: Shape
) -> Any:
    if not input.numel:
        return None
    shape, parameter_shape, dims = frame
    source, result = _seen(input, shape), _seen(program.output(0, followed_order(program)), shape)
    parameters = _parameter(program, weight, parameter_shape, 1.0), _parameter(program, bias, parameter_shape, 0.0)
    inputs = [source, *parameters, *_statistics(program, source, eps, dims)]
    return map_elements(program, _normalized, [result], inputs, read_as=[input.dtype] * len(inputs))


def _backward(
    program: Program, incoming: Operand, input: Operand, weight: Operand | None, eps: Operand, *frame: Shape
) -> Any:
    if not input.numel:
        return NotImplemented
    shape, parameter_shape, dims = frame
    source, grad = _seen(input, shape), _seen(incoming, shape)
    factors = _statistics(program, source, eps, dims)
    scaling = _parameter(program, weight, parameter_shape, 1.0)
    means = [program.temporary(factors[0].shape, factors[0].dtype, source.order) for _ in range(2)]
    reduce_elements(program, _MEANS, means, [source, grad, scaling, *factors], dims)
    result = _seen(program.output(0, followed_order(program)), shape)
    inputs = [source, grad, scaling, *means, *factors]
    map_elements(program, _input_gradient, [result], inputs, read_as=[input.dtype] * len(inputs))
    shared = [dim for dim, size in enumerate(parameter_shape) if size == 1]
    return reduce_elements(
        program, _SUMS, [program.output(1), program.output(2)], [source, grad, 1.0, *factors], shared
    )


for _name in ("layer_norm", "group_norm"):
    schedule(_name)(_forward)
    schedule(f"{_name}_backward")(_backward)
