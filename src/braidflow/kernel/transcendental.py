"""Transcendental functions of kernel values: vector polynomials for float32, and the C library for float64.

A float32 result is within this many units in the last place of the exact one, subnormal results included:

    pow                                          1
    exp, log, log1p, tanh, erf                   1.5
    expm1, sin, cos                              2
    erfinv                                       4
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from math import factorial, inf, nan, pi, sqrt

from braidflow.core.dtypes import float32, float64, int32, int64
from braidflow.kernel import coefficients, math
from braidflow.kernel.math import absolute, copysign, fma, library, select
from braidflow.kernel.values import Value

_LN2 = 0.6931471805599453
# Constants in two parts. The first is short, so that its product with a whole number is exact.
_LN2_HIGH = 45426 / 2**16
_LN2_LOW = _LN2 - _LN2_HIGH
_HALF_PI_HIGH, _HALF_PI_LOW = 6746518852 / 2**32, 6.077100506506192e-11
_LARGEST_REDUCED_ANGLE = 2.0**20


def _or_library(function: Callable[..., Value]) -> Callable[..., Value]:
    """Leaves float64 to the C function of the same name."""

    @functools.wraps(function)
    def choose(value: Value, *others: Value) -> Value:
        return function(value, *others) if value.dtype is float32 else library(function.__name__, value, *others)

    return choose


def polynomial(x: Value, terms: Sequence[float]) -> Value:
    """The coefficients start at the lowest power."""
    return functools.reduce(lambda total, term: fma(total, x, term), terms[-3::-1], fma(terms[-1], x, terms[-2]))


def _at_most(x: Value, bound: float) -> Value:
    """NaN passes. This form is one instruction."""
    return select(x > bound, bound, x)


def _at_least(x: Value, bound: float) -> Value:
    return select(x < bound, bound, x)


def _nearest(x: Value, factor: float) -> tuple[Value, Value]:
    """The whole number nearest to `x * factor`, as a float and as an integer."""
    # Adding this leaves no bits for a fraction, and the whole number in the lowest ones.
    integer, shifter = (int32, 1.5 * 2**23) if x.dtype is float32 else (int64, 1.5 * 2**52)
    shifted = fma(x, factor, shifter)
    return shifted - shifter, shifted.bitcast(integer) - x.builder.constant(shifter, x.dtype).bitcast(integer)


def _power_of_two(exponent: Value) -> Value:
    if exponent.dtype is int32:
        return ((exponent + 127) << 23).bitcast(float32)
    return ((exponent + 1023) << 52).bitcast(float64)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """n and q with exp(x) = 2^n (1 + q)."""
    whole, exponent = _nearest(x, 1 / _LN2)
    rest = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x))
    return exponent, fma(rest * rest, polynomial(rest, coefficients.EXP), rest)


def _normal_exp(x: Value) -> Value:
    """For |x| < 87, where the result neither overflows nor is subnormal."""
    exponent, excess = _exp_parts(x)
    scale = _power_of_two(exponent)
    return fma(excess, scale, scale)


@_or_library
def exp(x: Value) -> Value:
    exponent, excess = _exp_parts(_at_most(_at_least(x, -104), 89))
    # Two factors reach the subnormals and infinity. An exact zero spares masked scores the slow underflow.
    half = exponent >> 1
    first, second = _power_of_two(half), select(x < -104, 0, _power_of_two(exponent - half))
    return fma(excess, first, first) * second


def exp_of_negative(x: Value) -> Value:
    """A cheaper `exp` for x <= 0. Results under 1e-28 are zero, since subnormals would slow the products after it."""
    return select(x < -64, 0, _normal_exp(x)) if x.dtype is float32 else exp(x)


@_or_library
def expm1(x: Value) -> Value:
    exponent, excess = _exp_parts(_at_most(_at_least(x, -20), 89))
    # Half the scale, since 2^128 is not a float32.
    scale = _power_of_two(exponent - 1)
    return select(absolute(x) < 2**-25, x, fma(excess, scale, scale - 0.5) * 2)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def _log_parts(x: Value) -> tuple[Value, Value]:
    """n and f with x = 2^n (1 + f), where 1 + f lies between sqrt(1/2) and sqrt(2)."""
    subnormal = x < 2.0**-126
    bits = select(subnormal, x * 2.0**23, x).bitcast(int32)
    exponent = (bits - x.builder.constant(sqrt(0.5), float32).bitcast(int32)) >> 23
    return select(subnormal, exponent - 23, exponent).cast(float32), (bits - (exponent << 23)).bitcast(float32) - 1


def _log(x: Value, correction: Value | None = None) -> Value:
    exponent, fraction = _log_parts(x)
    small = exponent * _LN2_LOW if correction is None else fma(exponent, _LN2_LOW, correction)
    small = fma(fraction * fraction, polynomial(fraction, coefficients.LOG), small)
    result = fma(exponent, _LN2_HIGH, fraction + small)
    return select(x > 0, select(x == inf, x, result), select(x == 0, -inf, x.builder.constant(nan, float32)))


@_or_library
def log(x: Value) -> Value:
    return _log(x)


@_or_library
def log1p(x: Value) -> Value:
    total = 1 + x
    # The correction puts back what rounding the sum lost.
    return select(absolute(x) < 2**-25, x, _log(total, (x - (total - 1)) / total))


@_or_library
def tanh(x: Value) -> Value:
    size, square = absolute(x), x * x
    near = fma(size * square, polynomial(square, coefficients.TANH), size)
    far = 1 - 2 / (_normal_exp(2 * _at_most(size, 10)) + 1)
    return copysign(select(size < 0.625, near, far), x)


@_or_library
def erf(x: Value) -> Value:
    size = absolute(x)
    near = fma(size, polynomial(x * x, coefficients.ERF_NEAR), size)
    far = 1 - _normal_exp(polynomial(_at_most(size, 4) - 1, coefficients.ERF_FAR))
    return copysign(select(size < 1, near, far), x)


def bell(x: Value) -> Value:
    return exp_of_negative(-0.5 * (x * x))


def normal_cdf(x: Value) -> Value:
    """Its error is absolute, about 1e-7 in float32. GELU's gradient needs the `bell` too, and so computes it once."""
    if x.dtype is not float32:
        return 0.5 + 0.5 * erf(x * sqrt(0.5))
    ratio = 1 / fma(absolute(x), 0.25, 1)
    tail = polynomial(ratio, coefficients.NORMAL_TAIL) * ratio * bell(x)
    return select(x < 0, tail, 1 - tail)


def erfinv(x: Value) -> Value:
    size = absolute(x)
    depth = -log((1 - size) * (1 + size))
    near = polynomial(depth - 2.5, coefficients.ERFINV_NEAR)
    result = size * select(depth < 5, near, polynomial(math.sqrt(depth) - 3.5, coefficients.ERFINV_FAR))
    if x.dtype is float64:
        # One step of Halley's method triples the digits. Near one, only erfc has digits left to compare.
        miss = select(size < 0.5, erf(result) - size, (1 - size) - library("erfc", result))
        step = miss * exp(result * result) * (sqrt(pi) / 2)
        result -= step / fma(result, step, 1)
    return copysign(select(size == 1, inf, result), x)


def _sine(name: str, x: Value, quarter_turns: int) -> Value:
    if not x.builder.target.has_float64:
        return library(name, x)
    # Near a multiple of pi/2 nearly all digits cancel, so the reduction runs in float64.
    wide = x.cast(float64)
    whole, quadrant = _nearest(wide, 2 / pi)
    angle = fma(whole, -_HALF_PI_LOW, fma(whole, -_HALF_PI_HIGH, wide)).cast(float32)
    quadrant, square = quadrant.cast(int32) + quarter_turns, angle * angle
    sine = copysign(fma(angle * square, polynomial(square, coefficients.SIN), angle), angle)
    value = select((quadrant & 1) == 0, sine, fma(square, polynomial(square, coefficients.COS), 1))
    result = x.builder.variable(select((quadrant & 2) == 0, value, -value))
    huge = absolute(x) > _LARGEST_REDUCED_ANGLE
    with x.builder.when(huge.reduce(lambda first, second: first | second)):
        result.value = select(huge, library(name, x), result.value)
    return result.value


@_or_library
def sin(x: Value) -> Value:
    return _sine("sin", x, 0)


@_or_library
def cos(x: Value) -> Value:
    return _sine("cos", x, 1)


def _positive_power(base: Value, exponent: Value) -> Value:
    """exp(exponent * log(base)). The product magnifies the logarithm's error, so both are series in float64."""
    twos, fraction = (each.cast(float64) for each in _log_parts(base))
    ratio = fraction / (fraction + 2)
    logarithm = fma(twos, _LN2, ratio * polynomial(ratio * ratio, [2 / odd for odd in range(1, 15, 2)]))
    logarithm = select(base == 0, -inf, select(base < inf, logarithm, base.cast(float64)))
    product = _at_most(_at_least(logarithm * exponent.cast(float64), -110), 90)
    whole, twos = _nearest(product, 1 / _LN2)
    series = polynomial(fma(whole, -_LN2, product), [1 / factorial(power) for power in range(10)])
    return (series * _power_of_two(twos)).cast(float32)


@_or_library
def pow(base: Value, exponent: Value) -> Value:
    if not base.builder.target.has_float64:
        return library("pow", base, exponent)
    size, whole = absolute(base), math.trunc(exponent) == exponent
    result = select((size == 1) & whole, 1, _positive_power(size, exponent))
    odd = whole & (math.trunc(exponent * 0.5) * 2 != exponent)
    result = select((base < 0) & (base > -inf) & ~whole, nan, select(odd, copysign(result, base), result))
    return select((base == 1) | (exponent == 0), 1, result)
