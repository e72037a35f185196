"""Counter-based random numbers: Philox-4x32-10 (Salmon et al., 2011), and distributions made from its words.

A 32-bit word travels in a uint64 lane, where its widening product needs no shuffles. A distribution takes an element's
four words, the dtype of the result, and its parameters.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import pi

from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.kernel import math, transcendental
from braidflow.kernel.values import Value

Words = Sequence[Value]

WORDS = 4

_LOW = 0xFFFFFFFF
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10


def philox(seed: Value, counter: Value, position: Value) -> Words:
    """The four words for the 64-bit key `seed` and the 128-bit block number `counter` * 2^64 + `position`."""
    seed, counter, position = (each.cast(dtypes.uint64) for each in (seed, counter, position))
    keys = [seed, seed >> 32]
    words = [position, position >> 32, counter, counter >> 32]
    # The upper halves hold leftovers, which never reach a lower half.
    for _ in range(_ROUNDS):
        first, second = (words[0] & _LOW) * _MULTIPLIERS[0], (words[2] & _LOW) * _MULTIPLIERS[1]
        words = [(second >> 32) ^ words[1] ^ keys[0], second, (first >> 32) ^ words[3] ^ keys[1], first]
        keys = [key + step for key, step in zip(keys, _KEY_STEPS)]
    return [word & _LOW for word in words]


def _joined(words: Words) -> Value:
    return (words[0] << 32) | words[1]


def _from_zero(words: Words, element: dtype) -> Value:
    """Uniform in [0, 1), from two words."""
    if element is dtypes.float64:
        return (_joined(words) >> 11).cast(dtypes.int64).cast(element) * 2.0**-53
    return (words[0] >> 8).cast(dtypes.int32).cast(dtypes.float32) * 2.0**-24


def _above_zero(words: Words, element: dtype) -> Value:
    """Uniform in (0, 1), from two words. Small values keep all their bits, since logarithms make tails of them."""
    if element is dtypes.float64:
        return math.minimum(((_joined(words) >> 1).cast(dtypes.int64).cast(element) + 0.5) * 2.0**-63, 1 - 2.0**-53)
    return math.minimum(((words[0] >> 1).cast(dtypes.int32).cast(dtypes.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)


def uniform(words: Words, element: dtype, low: Value, width: Value, highest: Value) -> Value:
    """`highest` is a value of the dtype, so no rounding afterwards can pass it."""
    value = math.fma(_from_zero(words, element), width.cast(element), low.cast(element))
    return math.minimum(value, highest.cast(element))


def normal(words: Words, element: dtype, mean: Value, deviation: Value) -> Value:
    """The Box-Muller transform."""
    radius = math.sqrt(-2 * transcendental.log(_above_zero(words, element)))
    direction = transcendental.sin((_above_zero(words[2:], element) - 0.5) * pi)
    return math.fma(radius * direction, deviation.cast(element), mean.cast(element))


def log_normal(words: Words, element: dtype, mean: Value, deviation: Value) -> Value:
    return transcendental.exp(normal(words, element, mean, deviation))


def exponential(words: Words, element: dtype, rate: Value) -> Value:
    return -transcendental.log(_above_zero(words, element)) / rate.cast(element)


def cauchy(words: Words, element: dtype, median: Value, scale: Value) -> Value:
    return math.fma(math.library("tan", (_above_zero(words, dtypes.float64) - 0.5) * pi), scale, median)


def geometric(words: Words, element: dtype, log_failure: Value) -> Value:
    """`log_failure` is the logarithm of the chance that one trial fails."""
    return math.ceil(transcendental.log(_above_zero(words, dtypes.float64)) / log_failure)


def bernoulli(words: Words, element: dtype, chance: Value) -> Value:
    return _from_zero(words, dtypes.float64) < chance.cast(dtypes.float64)


def dropout_factor(word: Value, threshold: Value, boost: Value) -> Value:
    return math.select(word < threshold.cast(word.dtype), 0, boost)


def _upper_product(first: Value, second: Value) -> Value:
    """The upper 64 bits of the 128-bit product."""
    middle = (first >> 32) * (second & _LOW) + (((first & _LOW) * (second & _LOW)) >> 32)
    crossed = (first & _LOW) * (second >> 32) + (middle & _LOW)
    return (first >> 32) * (second >> 32) + (middle >> 32) + (crossed >> 32)


def integer(words: Words, element: dtype, low: Value, count: Value) -> Value:
    """One of `count` integers from `low`; a count of 0 stands for 2^64.

    It scales a 128-bit fraction, which leaves no measurable bias however large the count is.
    """
    count, upper, lower = count.cast(dtypes.uint64), _joined(words), _joined(words[2:])
    rest = upper * count
    carry = (rest + _upper_product(lower, count) < rest).cast(dtypes.uint64)
    return low + math.select(count == 0, upper, _upper_product(upper, count) + carry).cast(dtypes.int64)
