"""Activation functions. In the formulas, `f` is the library: see `fused`."""

from __future__ import annotations

import math as scalar_math
from typing import Any

import numpy as np

from braidflow.core import dtypes, shapes
from braidflow.core.op import Op
from braidflow.kernel import Value, math, transcendental
from braidflow.ops.conditionals import dropped, kept
from braidflow.ops.families import elementwise, floating, numeric, require_tensor, unary, zero_gradient
from braidflow.ops.fused import activation, derivative, fused
from braidflow.ops.registration import functional, public
from braidflow.tensor import Tensor, apply
from braidflow.tensor.autocast import lower_precision
from braidflow.tensor.dispatch import apply_to_gradient

RELU_BACKWARD: Op = elementwise(
    "relu_backward",
    ["incoming", "activation"],
    lambda incoming, activation: math.select(activation <= 0, 0, incoming),
    [lambda grad, activation: apply(RELU_BACKWARD, (grad, activation)), zero_gradient],
    lambda incoming, activation: np.where(activation <= 0, 0, incoming),
    linear=[["incoming"]],
)
_relu = unary(
    "relu",
    lambda x: math.select(x < 0, 0, x),
    lambda grads, result: apply_to_gradient(RELU_BACKWARD, grads, result),
    lambda x: np.where(x < 0, 0, x),
    numeric,
)


@functional
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return require_tensor("relu", input).relu_() if inplace else _relu(input)


_sigmoid_backward = derivative("sigmoid", lambda f, grad, y: grad * (1 - y) * y)
_tanh_backward = derivative("tanh", lambda f, grad, y: grad * (1 - y * y))
sigmoid = unary(
    "sigmoid",
    transcendental.sigmoid,
    lambda grad, result: _sigmoid_backward(grad, result),
    lambda x: 1 / (1 + np.exp(-x)),
)
tanh = unary("tanh", transcendental.tanh, lambda grad, result: _tanh_backward(grad, result), np.tanh)
functional(sigmoid)
functional(tanh)

# Piecewise linear functions


def _leak(f: Any, x: Any, slope: Any) -> Any:
    return f.where(x > 0, x, x * slope)


_leak_backward = derivative("leaky_relu", lambda f, grad, x, slope: f.where(x > 0, grad, grad * slope), ["slope"])
_leaky_relu = activation("leaky_relu", _leak, lambda grad, input, slope: _leak_backward(grad, input, slope), ["slope"])
# The result has the input's sign unless the slope is negative, so working in place needs no copy of the input.
_leaky_relu_from_result = activation(
    "leaky_relu_from_result", _leak, lambda grad, result, slope: _leak_backward(grad, result, slope), ["slope"]
)
PRELU = fused(
    "prelu",
    ["input", "weight"],
    _leak,
    [
        lambda grad, input, weight: _leak_backward(grad, input, weight),
        lambda grad, input: dropped(grad * input, input > 0),
    ],
    floating,
)


@functional
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    function = _leaky_relu_from_result if inplace and negative_slope >= 0 else _leaky_relu
    return function(input, negative_slope, inplace=inplace)


@public
@functional
@lower_precision
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    if input.dtype is not weight.dtype:
        raise RuntimeError(f"prelu: the input and weight must have one dtype, but got {input.dtype} and {weight.dtype}")
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels):
        raise RuntimeError(
            f"prelu: an input of shape {list(input.shape)} needs one weight, or a vector of {channels}, "
            f"but the weight has shape {list(weight.shape)}"
        )
    return apply(PRELU, (input, weight.reshape((weight.numel(), *[1] * (input.ndim - 2)) if input.ndim > 1 else ())))


@public(method=False)
@functional
def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    if lower > upper:
        raise RuntimeError(f"rrelu: the lower bound {lower} must not be above the upper bound {upper}")
    slope = input.new_empty(input.shape).uniform_(lower, upper) if training else (lower + upper) / 2
    result = _leaky_relu(input, slope, inplace=inplace)
    return result if inplace else result.contiguous()


def _between(f: Any, x: Any, low: Any, high: Any) -> Any:
    """Two instructions, where a clamp that also passes a NaN limit on takes six."""
    raised = f.where(x < low, low, x)
    return f.where(raised > high, high, raised)


_hardtanh_backward = derivative(
    "hardtanh", lambda f, grad, x, low, high: f.where((x > low) & (x < high), grad, 0), ["low", "high"]
)
_hardtanh = activation(
    "hardtanh",
    _between,
    lambda grad, input, low, high: _hardtanh_backward(grad, input, low, high),
    ["low", "high"],
    numeric,
)


@functional
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val ({min_val}) cannot be greater than max_val ({max_val})")
    if min_val <= -1 and require_tensor("hardtanh", input).dtype is dtypes.uint8:
        raise RuntimeError(f"hardtanh: an unsigned type cannot have the negative limit {min_val}")
    if min_val != min_val or max_val != max_val:
        return input.clamp_(min_val, max_val) if inplace else input.clamp(min_val, max_val)
    return _hardtanh(input, min_val, max_val, inplace=inplace)


@functional
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return _hardtanh(input, 0, 6, inplace=inplace)


def _ramp(f: Any, x: Any) -> Any:
    return f.clamp_max(f.clamp_min(x + 3, 0), 6) / 6


_hardsigmoid_backward = derivative("hardsigmoid", lambda f, grad, x: f.where(f.abs(x) < 3, grad / 6, 0))
_hardsigmoid = activation("hardsigmoid", _ramp, lambda grad, input: _hardsigmoid_backward(grad, input))
_hardswish_backward = derivative(
    "hardswish", lambda f, grad, x: f.where(x <= -3, 0, f.where(x >= 3, grad, grad * (x / 3 + 0.5)))
)
_hardswish = activation("hardswish", lambda f, x: x * _ramp(f, x), lambda grad, input: _hardswish_backward(grad, input))


@functional
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return _hardsigmoid(input, inplace=inplace)


@functional
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return _hardswish(input, inplace=inplace)


_threshold = activation(
    "threshold",
    lambda f, x, limit, value: f.where(x <= limit, value, x),
    lambda grad, input, limit: dropped(grad, input <= limit),
    ["limit", "value"],
    numeric,
)


@public(method=False)
@functional
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    return _threshold(input, threshold, value, inplace=inplace)


def _outside(grad: Tensor, input: Tensor, width: float) -> Tensor:
    return kept(grad, input.abs() > width)


_hardshrink = activation("hardshrink", lambda f, x, width: f.where(f.abs(x) <= width, 0, x), _outside, ["width"])
_softshrink = activation(
    "softshrink",
    lambda f, x, width: f.where(x > width, x - width, f.where(x < -width, x + width, x * 0)),
    _outside,
    ["width"],
)


@public
@functional
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return _hardshrink(input, lambd)


@functional
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    if not lambd >= 0:
        raise RuntimeError(f"softshrink: lambd must not be negative, but got {lambd}")
    return _softshrink(input, lambd)


# Smooth functions

_ELU_NUMBERS = ["depth", "rate", "gain"]
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
# The clamp keeps an overflow in the branch that is not taken out of the second derivative.
_elu_backward = derivative(
    "elu",
    lambda f, grad, x, depth, rate, gain: grad * f.where(x > 0, gain, depth * rate * f.exp(f.clamp_max(x, 0) * rate)),
    _ELU_NUMBERS,
)
_elu = activation(
    "elu",
    lambda f, x, depth, rate, gain: f.where(x > 0, x * gain, depth * f.expm1(x * rate)),
    lambda grad, input, depth, rate, gain: _elu_backward(grad, input, depth, rate, gain),
    _ELU_NUMBERS,
)


@functional
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _elu(input, alpha, 1.0, 1.0, inplace=inplace)


@public(method=False)
@functional
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    return _elu(input, _SELU_ALPHA * _SELU_SCALE, 1.0, _SELU_SCALE, inplace=inplace)


@public(method=False)
@functional
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    if alpha == 0:
        raise RuntimeError("celu: ZeroDivisionError: alpha cannot be 0")
    return _elu(input, alpha, 1 / alpha, 1.0, inplace=inplace)


def _gate_slope(x: Any, gate: Any, inner_slope: Any) -> Any:
    """The derivative of x * gate, where gate = sigmoid(inner(x))."""
    return gate * (1 + x * (1 - gate) * inner_slope)


def _normal_cdf(f: Any, x: Any) -> Any:
    return transcendental.normal_cdf(x) if isinstance(x, Value) else 0.5 + 0.5 * f.erf(x * scalar_math.sqrt(0.5))


def _normal_density(f: Any, x: Any) -> Any:
    return (transcendental.bell(x) if isinstance(x, Value) else f.exp(-0.5 * (x * x))) * (2 * np.pi) ** -0.5


# GELU's approximation (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper; these are the coefficients of 2u.
_LINEAR = scalar_math.sqrt(8 / np.pi)
_CUBIC = 0.044715 * _LINEAR


def _approximate_cdf(f: Any, x: Any) -> Any:
    return f.sigmoid(x * (_LINEAR + _CUBIC * (x * x)))


_gelu_backward = derivative("gelu", lambda f, grad, x: grad * (_normal_cdf(f, x) + x * _normal_density(f, x)))
_gelu_tanh_backward = derivative(
    "gelu_tanh", lambda f, grad, x: grad * _gate_slope(x, _approximate_cdf(f, x), _LINEAR + 3 * _CUBIC * (x * x))
)
_GELUS = {
    "none": activation("gelu", lambda f, x: x * _normal_cdf(f, x), lambda grad, input: _gelu_backward(grad, input)),
    "tanh": activation(
        "gelu_tanh", lambda f, x: x * _approximate_cdf(f, x), lambda grad, input: _gelu_tanh_backward(grad, input)
    ),
}


@functional
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in _GELUS:
        raise RuntimeError(f"gelu: approximate must be either 'none' or 'tanh', but got {approximate!r}")
    return _GELUS[approximate](input)


_silu_backward = derivative("silu", lambda f, grad, x: grad * _gate_slope(x, f.sigmoid(x), 1))
_silu = activation("silu", lambda f, x: x / (1 + f.exp(-x)), lambda grad, input: _silu_backward(grad, input))


@functional
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return _silu(input, inplace=inplace)


def _mish_gate(f: Any, x: Any) -> Any:
    """tanh(softplus(x)) from one exponential. From 20 upward it rounds to one."""
    growth = f.exp(f.clamp_max(x, 20))
    product = growth * (growth + 2)
    return product / (product + 2)


def _mish_gradient(f: Any, grad: Any, x: Any) -> Any:
    gate = _mish_gate(f, x)
    return grad * (gate + x * f.sigmoid(x) * (1 - gate * gate))


_mish_backward = derivative("mish", _mish_gradient)
_mish = activation("mish", lambda f, x: x * _mish_gate(f, x), lambda grad, input: _mish_backward(grad, input))


@functional
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return _mish(input, inplace=inplace)


_softplus_backward = derivative(
    "softplus",
    lambda f, grad, x, beta, limit: f.where(x * beta > limit, grad, grad * f.sigmoid(x * beta)),
    ["beta", "limit"],
)
_softplus = activation(
    "softplus",
    lambda f, x, beta, limit: f.where(x * beta > limit, x, f.log1p(f.exp(x * beta)) / beta),
    lambda grad, input, beta, limit: _softplus_backward(grad, input, beta, limit),
    ["beta", "limit"],
)
_logsigmoid_backward = derivative("logsigmoid", lambda f, grad, x: grad * f.sigmoid(-x))
_logsigmoid = activation(
    "logsigmoid",
    lambda f, x: f.clamp_max(x, 0) - f.log1p(f.exp(-f.abs(x))),
    lambda grad, input: _logsigmoid_backward(grad, input),
)


@functional
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return _softplus(input, beta, threshold)


@functional
def logsigmoid(input: Tensor) -> Tensor:
    return _logsigmoid(input).contiguous()


@functional
def softsign(input: Tensor) -> Tensor:
    return input / (input.abs() + 1)


@functional
def tanhshrink(input: Tensor) -> Tensor:
    return input - tanh(input)


@functional
def glu(input: Tensor, dim: int = -1) -> Tensor:
    floating("glu", input.dtype)
    if not input.ndim or input.shape[shapes.normalize_dim("glu", dim, input.ndim)] % 2:
        raise RuntimeError(f"glu: dimension {dim} must have an even size, but the shape is {list(input.shape)}")
    values, gates = input.split([input.shape[dim] // 2] * 2, dim)
    return values * sigmoid(gates)


def _export_in_place(function: Any) -> None:
    def in_place(*arguments: Any, **keywords: Any) -> Tensor:
        return function(*arguments, **keywords, inplace=True)

    in_place.__name__ = function.__name__ + "_"
    functional(in_place)


for _function in (relu, leaky_relu, rrelu, hardtanh, threshold, elu, selu, celu):
    _export_in_place(_function)
