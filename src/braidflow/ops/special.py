"""The error and gamma functions, and the logit."""

from __future__ import annotations

import math as scalar_math
from functools import partial
from typing import Any, NoReturn

import numpy as np

from braidflow.core import dtypes
from braidflow.core.op import Rule
from braidflow.kernel import Value, math, transcendental
from braidflow.ops.families import elementwise, require_tensor, to_float, unary
from braidflow.ops.registration import public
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

# The Bernoulli numbers B2, B4, ... of the asymptotic series, which is accurate to float64 from _SHIFT upward.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_SHIFT = 12


def _digamma_series(x: Any, log: Rule) -> Any:
    """For positive kernel values or arrays."""
    inverse = 1 / (x + _SHIFT)
    tail: Any = 0
    for index, number in reversed(list(enumerate(_BERNOULLI, 1))):
        tail = (tail + number / (2 * index)) * inverse * inverse
    return log(x + _SHIFT) - inverse / 2 - tail - sum(1 / (x + step) for step in range(_SHIFT))


def _trigamma_series(x: Any) -> Any:
    inverse = 1 / (x + _SHIFT)
    tail: Any = 0
    for number in reversed(_BERNOULLI):
        tail = (tail + number) * inverse * inverse
    return inverse * (1 + inverse / 2 + tail) + sum(1 / ((x + step) * (x + step)) for step in range(_SHIFT))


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


def _no_further_derivative() -> NoReturn:
    raise NotImplementedError("lgamma has only two derivatives here, and digamma one")


TRIGAMMA = elementwise("trigamma", ["input"], _trigamma, [_no_further_derivative], _trigamma_reference, to_float)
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
