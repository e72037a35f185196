"""The error, gamma, zeta and modified Bessel functions, the logit, and their relatives."""

from __future__ import annotations

import math as scalar_math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from braidflow.core import dtypes
from braidflow.core.op import Op, Rule
from braidflow.kernel import Value, math, transcendental
from braidflow.ops import special_formulas as formulas
from braidflow.ops.families import call, elementwise, floating, require_operands, require_tensor, to_float, unary
from braidflow.ops.registration import attach, public
from braidflow.ops.special_formulas import BERNOULLI, SHIFT
from braidflow.tensor import Tensor, apply

_ERF_SLOPE = 2 / scalar_math.sqrt(np.pi)


def _each(function: Rule) -> Rule:
    return np.vectorize(function, otypes=[np.float64])


def _erfinv_reference(x: float) -> float:
    # `statistics` takes long to import.
    from statistics import NormalDist

    if not abs(x) < 1:
        return x * np.inf if abs(x) == 1 else np.nan
    return scalar_math.copysign(NormalDist().inv_cdf((1 - abs(x)) / 2) / scalar_math.sqrt(2), x)


erf = unary(
    "erf", transcendental.erf, lambda grad, input: grad * _ERF_SLOPE * (-input * input).exp(), _each(scalar_math.erf)
)
erfc = unary(
    "erfc",
    partial(math.library, "erfc"),
    lambda grad, input: grad * -_ERF_SLOPE * (-input * input).exp(),
    _each(scalar_math.erfc),
)
erfinv = unary(
    "erfinv",
    transcendental.erfinv,
    lambda grad, result: grad * (result * result).exp() / _ERF_SLOPE,
    _each(_erfinv_reference),
)


def _digamma_series(x: Any, log: Rule) -> Any:
    """For positive kernel values or arrays."""
    inverse = 1 / (x + SHIFT)
    tail: Any = 0
    for index, number in reversed(list(enumerate(BERNOULLI, 1))):
        tail = (tail + number / (2 * index)) * inverse * inverse
    return log(x + SHIFT) - inverse / 2 - tail - sum(1 / (x + step) for step in range(SHIFT))


def _trigamma_series(x: Any) -> Any:
    inverse = 1 / (x + SHIFT)
    tail: Any = 0
    for number in reversed(BERNOULLI):
        tail = (tail + number) * inverse * inverse
    return inverse * (1 + inverse / 2 + tail) + sum(1 / ((x + step) * (x + step)) for step in range(SHIFT))


def _digamma(value: Value) -> Value:
    x = value.cast(dtypes.float64)
    series, fraction = _digamma_series(math.select(x < 0, 1 - x, x), transcendental.log), x - math.trunc(x)
    reflected = math.select(fraction == 0, np.nan, series - np.pi / math.library("tan", np.pi * fraction))
    return math.select(x == 0, -1 / x, math.select(x < 0, reflected, series))


def _digamma_reference(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.float64)
    series, fraction = _digamma_series(np.where(x < 0, 1 - x, x), np.log), x - np.trunc(x)
    reflected = np.where(fraction == 0, np.nan, series - np.pi / np.tan(np.pi * fraction))
    return np.where(x == 0, -1 / x, np.where(x < 0, reflected, series))


def _trigamma(value: Value) -> Value:
    x = value.cast(dtypes.float64)
    series, pole = _trigamma_series(math.select(x < 0, 1 - x, x)), np.pi / transcendental.sin(np.pi * x)
    return math.select(x < 0, pole * pole - series, series)


def _trigamma_reference(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.float64)
    series = _trigamma_series(np.where(x < 0, 1 - x, x))
    return np.where(x < 0, (np.pi / np.sin(np.pi * x)) ** 2 - series, series)


TRIGAMMA: Op = elementwise(
    "trigamma", ["input"], _trigamma, [lambda grad, input: grad * input.polygamma(2)], _trigamma_reference, to_float
)
digamma = unary("digamma", _digamma, lambda grad, input: grad * apply(TRIGAMMA, (input,)), _digamma_reference)
lgamma = unary(
    "lgamma",
    partial(math.library, "lgamma"),
    lambda grad, input: grad * digamma(input),
    _each(lambda x: np.inf if x <= 0 and x == np.floor(x) else scalar_math.lgamma(x)),
)

LOGIT = elementwise(
    "logit",
    ["input"],
    lambda x: transcendental.log(x / (1 - x)),
    [lambda grad, input: (grad / (input * (1 - input))).masked_fill((input < 0) | (input > 1), np.nan)],
    lambda x: np.log(x / (1 - x)),
    to_float,
)


@public(out=True, inplace=True)
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    require_tensor("logit", input)
    return apply(LOGIT, (input if eps is None or eps < 0 else input.clamp(float(eps), 1.0 - eps),))


def _formula(
    name: str, formula: Rule, *gradient: Rule, inputs: Sequence[str] = ("input",), attributes: Sequence[str] = ()
) -> Op:
    count = len(inputs)

    def expression(*arguments: Any) -> Value:
        values = arguments[0].builder.align(*(each.cast(dtypes.float64) for each in arguments[:count]))
        return formula(formulas.KERNEL, *values, *arguments[count:])

    def reference(*arguments: Any) -> np.ndarray:
        arrays = (np.asarray(each, np.float64) for each in arguments[:count])
        return formula(formulas.ARRAYS, *arrays, *arguments[count:])

    return elementwise(name, inputs, expression, gradient, reference, to_float, attributes=attributes)


def _function(name: str, formula: Rule, gradient: Rule) -> Rule:
    op = _formula(name, formula, gradient)

    def function(input: Tensor, *, out: Tensor | None = None) -> Tensor:
        return call(op, (require_tensor(name, input),), (), out)

    function.__name__ = function.__qualname__ = name
    return function


def _over(values: Tensor, input: Tensor) -> Tensor:
    """A Bessel function of order 1 divided by its argument, which tends to a half."""
    small = input.abs() < 1e-20
    return (values / input.masked_fill(small, 1)).masked_fill(small, 0.5)


def _no_derivative_by_power() -> Tensor:
    raise NotImplementedError("the derivative of zeta by its first argument is not implemented")


_DENSITY = 1 / scalar_math.sqrt(2 * np.pi)
_I0: Op = _formula("i0", partial(formulas.bessel_i, order=0), lambda grad, input: grad * i1(input))
i1: Rule = _function(
    "i1", partial(formulas.bessel_i, order=1), lambda grad, input, result: grad * (input.i0() - _over(result, input))
)
i0e: Rule = _function(
    "i0e",
    partial(formulas.scaled_bessel_i, order=0),
    lambda grad, input, result: grad * (i1e(input) - input.sign() * result),
)
i1e: Rule = _function(
    "i1e",
    partial(formulas.scaled_bessel_i, order=1),
    lambda grad, input, result: grad * (i0e(input) - input.sign() * result - _over(result, input)),
)
erfcx = _function("erfcx", formulas.erfcx, lambda grad, input, result: grad * (2 * input * result - _ERF_SLOPE))
ndtr = _function(
    "ndtr",
    lambda on, x: on.erfc(-x / formulas.ROOT_TWO) / 2,
    lambda grad, input: grad * _DENSITY * (-input * input / 2).exp(),
)
ndtri = _function("ndtri", formulas.ndtri, lambda grad, result: grad * (result * result / 2).exp() / _DENSITY)
log_ndtr = _function(
    "log_ndtr", formulas.log_ndtr, lambda grad, input, result: grad * _DENSITY * (-result - input * input / 2).exp()
)
entr = _function("entr", formulas.entr, lambda grad, input: -grad * (1 + input.log()))
POLYGAMMA: Op = _formula(
    "polygamma", formulas.polygamma, lambda grad, input, n: grad * input.polygamma(n + 1), attributes=["n"]
)
ZETA = _formula(
    "zeta",
    formulas.zeta,
    _no_derivative_by_power,
    lambda grad, input, other: grad * -input * zeta(input + 1, other),
    inputs=["input", "other"],
)


def _xlog1py_by_factor(grad: Tensor, input: Tensor, other: Tensor | float) -> Tensor:
    return xlog1py(grad, other).masked_fill((input == 0) & (other <= -1), 0)


XLOG1PY = _formula(
    "xlog1py",
    formulas.xlog1py,
    _xlog1py_by_factor,
    lambda grad, input, other: grad * input / (other + 1),
    inputs=["input", "other"],
)


def zeta(input: Tensor | float, other: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    require_operands("zeta", "either", input, other)
    return call(ZETA, (input, other), (), out)


def xlog1py(input: Tensor | float, other: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    require_operands("xlog1py", "either", input, other)
    return call(XLOG1PY, (input, other), (), out)


@public(out=True, inplace=True)
def i0(input: Tensor) -> Tensor:
    return apply(_I0, (require_tensor("i0", input),))


@public(method=False, out=True)
def polygamma(n: int, input: Tensor) -> Tensor:
    n, input = operator.index(n), require_tensor("polygamma", input)
    if n < 0:
        raise RuntimeError(f"polygamma(n, x) does not support negative n, but got {n}")
    return digamma(input) if n == 0 else apply(TRIGAMMA, (input,)) if n == 1 else apply(POLYGAMMA, (input,), (n,))


def _polygamma(self: Tensor, n: int) -> Tensor:
    return polygamma(n, self)


def _polygamma_in_place(self: Tensor, n: int) -> Tensor:
    floating("polygamma_", self.dtype)
    return self.copy_(polygamma(n, self.clone()))


attach("polygamma", _polygamma)
attach("polygamma_", _polygamma_in_place)


@public(out=True, inplace=True)
def mvlgamma(input: Tensor, p: int) -> Tensor:
    if p < 1 or input.dtype is dtypes.bool:
        raise RuntimeError(f"mvlgamma: needs p >= 1 and a tensor of numbers, but got {p=} and {input.dtype}")
    terms = [lgamma(input - step / 2) for step in range(p)]
    return sum(terms[1:], terms[0]) + p * (p - 1) / 4 * scalar_math.log(np.pi)
