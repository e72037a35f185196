"""Batch normalisation's arithmetic on kernel values. Eager schedules and the stages that graphs fuse share it."""

from __future__ import annotations

from braidflow.core import dtypes
from braidflow.kernel.math import fma, maximum, sqrt
from braidflow.kernel.reducer import Reducer, add_states, float_zeros
from braidflow.kernel.values import Value


def _moments(value: Value, pivot: Value | None = None) -> list[Value]:
    """Measured from one of the channel's own values, the sums stay accurate far from zero.

    Types narrower than float64 can do without: the sums have the digits to spare.
    """
    distance = value.cast(dtypes.float64)
    if pivot is not None:
        distance -= pivot.cast(dtypes.float64)
    return [distance, distance * distance]


def _gradient_terms(grad: Value, value: Value, mean: Value) -> list[Value]:
    return [grad, grad * (value - mean)]


MOMENTS = Reducer(float_zeros(2), add_states, _moments)
GRADIENT_SUMS = Reducer(float_zeros(2), add_states, _gradient_terms)


def statistics(first: Value, second: Value, pivot: Value, weight: Value, count: Value, eps: Value) -> list[Value]:
    """The mean, the inverse standard deviation, the unbiased variance, and the scale."""
    shift = first / count
    variance = maximum(second / count - shift * shift, 0)
    inverse_deviation = 1 / sqrt(variance + eps)
    return [pivot + shift, inverse_deviation, variance * count / (count - 1), weight * inverse_deviation]


def scale(variance: Value, weight: Value, eps: Value) -> Value:
    return weight / sqrt(variance + eps)


def normalized(value: Value, mean: Value, scale: Value, bias: Value) -> Value:
    return fma(value - mean, scale, bias)


def gradient_factors(total: Value, along: Value, inverse_deviation: Value, weight: Value, count: Value) -> list[Value]:
    """The gradients of the weight and the bias, then the last three arguments of `input_gradient`."""
    scale = weight * inverse_deviation
    slope = -scale * along * inverse_deviation * inverse_deviation / count
    return [along * inverse_deviation, total, scale, slope, -scale * total / count]


def input_gradient(grad: Value, value: Value, mean: Value, scale: Value, slope: Value, offset: Value) -> Value:
    return fma(grad, scale, fma(value - mean, slope, offset))
