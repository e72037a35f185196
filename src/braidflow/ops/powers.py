"""Powers, roots, exponentials and logarithms."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from braidflow.core import dtypes
from braidflow.core.meta import result_type
from braidflow.kernel import Value, math, transcendental
from braidflow.ops.conditionals import dropped
from braidflow.ops.families import (
    attach_operators,
    binary,
    call,
    elementwise,
    floating,
    meta_of,
    publish,
    require_operands,
    require_tensor,
    to_float,
    unary,
)
from braidflow.ops.registration import public
from braidflow.tensor import Tensor, apply_into

sqrt = unary("sqrt", math.sqrt, lambda grad, result: grad / (2 * result), np.sqrt)
rsqrt = unary(
    "rsqrt",
    lambda x: 1 / math.sqrt(x),
    lambda grad, result: -0.5 * grad * (result * result * result),
    lambda x: 1 / np.sqrt(x),
)
exp = unary("exp", transcendental.exp, lambda grad, result: grad * result, np.exp)
log = unary("log", transcendental.log, lambda grad, input: grad / input, np.log)
expm1 = unary("expm1", transcendental.expm1, lambda grad, result: grad * (result + 1), np.expm1)
log1p = unary("log1p", transcendental.log1p, lambda grad, input: grad / (input + 1), np.log1p)

_LN2, _LN10 = float(np.log(2)), float(np.log(10))
exp2 = unary("exp2", partial(math.library, "exp2"), lambda grad, result: grad * result * _LN2, np.exp2)
log2 = unary("log2", partial(math.library, "log2"), lambda grad, input: grad / (input * _LN2), np.log2)
log10 = unary("log10", partial(math.library, "log10"), lambda grad, input: grad / (input * _LN10), np.log10)


def _log_of_sum(name: str, unit: float, reference: Callable[..., Any]) -> Callable[..., Tensor]:
    """`unit` is the natural logarithm of the base."""

    def expression(x: Value, y: Value) -> Value:
        # Equal infinities have no difference.
        gap = math.select(x == y, 0, math.absolute(x - y))
        return math.maximum(x, y) + transcendental.log1p(transcendental.exp(gap * -unit)) * (1 / unit)

    gradient: list[Callable[..., Tensor]] = [
        lambda grad, input, other: grad * ((input - other) * unit).sigmoid(),
        lambda grad, input, other: grad * ((other - input) * unit).sigmoid(),
    ]
    return binary(name, expression, gradient, reference, floating, inplace=False, tensors="both")


logaddexp, logaddexp2 = _log_of_sum("logaddexp", 1, np.logaddexp), _log_of_sum("logaddexp2", _LN2, np.logaddexp2)


def _xlogy_gradient(grad: Tensor, input: Tensor, other: Tensor | float) -> Tensor:
    return dropped(xlogy(grad, other), (input == 0) & (other <= 0))


xlogy = binary(
    "xlogy",
    lambda x, y: math.select((x == 0) & ~math.is_nan(y), 0, x * transcendental.log(y)),
    [_xlogy_gradient, lambda grad, input, other: grad * input / other],
    lambda x, y: np.where((x == 0) & ~np.isnan(y), 0, x * np.log(y)),
    to_float,
    tensors="either",
)
hypot = binary(
    "hypot",
    partial(math.library, "hypot"),
    [lambda grad, input, result: grad * (input / result), lambda grad, other, result: grad * (other / result)],
    np.hypot,
    floating,
    tensors="both",
)

# Exponents that get a kernel of their own. The fractions include the derivatives of the roots.
_SHORTCUTS: dict[float, Callable[[Value], Value]] = {
    0: lambda x: x.builder.constant(1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
    0.5: math.sqrt,
    -0.5: lambda x: 1 / math.sqrt(x),
}


def _integer_power(base: Value, exponent: Value) -> Value:
    """By repeated squaring. A negative power is the reciprocal, rounded toward zero."""
    builder = base.builder
    product, square, bits = (
        builder.variable(1, base.dtype, base.lanes),
        builder.variable(base),
        builder.variable(exponent),
    )
    for _ in builder.range(8 * base.dtype.itemsize):
        product.value = math.select((bits.value & 1) == 1, product.value * square.value, product.value)
        square.value = square.value * square.value
        bits.value = bits.value >> 1
    return math.select((exponent < 0) & (math.absolute(base) != 1), 0, product.value)


def _power(base: Value, exponent: Value, shortcut: float | None) -> Value:
    if shortcut is not None:
        return _SHORTCUTS[shortcut](base)
    if base.dtype is dtypes.bool:
        return base | ~exponent
    return transcendental.pow(base, exponent) if base.dtype.is_floating_point else _integer_power(base, exponent)


def _power_reference(base: Any, exponent: Any, shortcut: float | None) -> Any:
    if np.result_type(base, exponent).kind != "i":
        return np.power(base, exponent)
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, np.power(base, np.abs(exponent)))


def _base_gradient(grad: Tensor, input: Tensor, exponent: Tensor | float) -> Tensor:
    if isinstance(exponent, Tensor):
        exponent = exponent if exponent.is_floating_point() else exponent.to(grad.dtype)
        return dropped(grad * (exponent * power(input, exponent - 1)), exponent == 0)
    if exponent == 0:
        return grad.new_zeros(grad.shape)
    return grad * (exponent * (input if exponent == 2 else power(input, exponent - 1)))


def _exponent_gradient(grad: Tensor, input: Tensor | float, exponent: Tensor, result: Tensor) -> Tensor:
    base = input.to(result.dtype) if isinstance(input, Tensor) else result.new_full((), input)
    return grad * dropped(result * log(base), (base == 0) & (exponent >= 0))


POW = elementwise(
    "pow",
    ["input", "exponent"],
    _power,
    [_base_gradient, _exponent_gradient],
    _power_reference,
    attributes=["shortcut"],
)


def _shortcut(input: Tensor | float, exponent: Tensor | float) -> tuple[float | None]:
    if isinstance(exponent, Tensor):
        return (None,)
    if not result_type(meta_of(input), meta_of(exponent)).is_differentiable and exponent < 0:
        raise RuntimeError(f"pow: Integers to negative integer powers are not allowed; use {float(exponent)} instead")
    return (float(exponent) if exponent in _SHORTCUTS else None,)


def power(input: Tensor | float, exponent: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    result = call(POW, (input, exponent), _shortcut(input, exponent), out)
    # In PyTorch, the powers of a number do not follow the exponent's strides.
    return result if isinstance(input, Tensor) or out is not None else result.contiguous()


def power_(self: Tensor, exponent: Tensor | float) -> Tensor:
    return apply_into(POW, self, (self, exponent), _shortcut(self, exponent))


def square(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    return call(POW, (require_tensor("square", input), 2), (2.0,), out)


def square_(self: Tensor) -> Tensor:
    return power_(self, 2)


def _exported_power(input: Tensor | float, exponent: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    require_operands("pow", "either", input, exponent)
    return power(input, exponent, out=out)


publish(["pow"], power, power_, _exported_power)
publish(["square"], square, square_)
attach_operators("pow", lambda operands: power(*operands), power_)


@public(out=True)
def float_power(input: Tensor | float, exponent: Tensor | float) -> Tensor:
    require_operands("float_power", "either", input, exponent)
    if result_type(meta_of(input), meta_of(exponent)).is_complex:
        return power(*(each.cdouble() if isinstance(each, Tensor) else each for each in (input, exponent)))
    return power(*(each.double() if isinstance(each, Tensor) else float(each) for each in (input, exponent)))


@public(out=True, inplace=True)
def ldexp(input: Tensor, other: Tensor) -> Tensor:
    require_operands("ldexp", "both", input, other)
    exponent = other.to(to_float("ldexp", result_type(meta_of(input), meta_of(other)))[0])
    if other.dtype.is_differentiable:
        return input * exp2(exponent)
    # The whole power of two may be out of range where the product is not.
    half = (exponent.real / 2).floor()
    return input * exp2(half) * exp2(exponent - half)
