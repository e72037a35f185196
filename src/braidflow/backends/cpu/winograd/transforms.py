"""The transforms of one line of values. A tile's transform applies one along its columns and then along its rows.

A line is taken as a polynomial and evaluated at 0, +-NEAR, +-FAR and infinity. Points on both sides of one
keep the powers close together, and so the rounding small.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from braidflow.core import dtypes
from braidflow.kernel import Builder, Value
from braidflow.kernel.math import fma

NEAR, FAR = 0.625, 1.5
# Each finite point's product of distances to the others.
_AT_ZERO = (NEAR * FAR) ** 2
_DIVISORS = {NEAR: 2 * NEAR**2 * (NEAR**2 - FAR**2), FAR: 2 * FAR**2 * (FAR**2 - NEAR**2)}

Line = Sequence[Value]


class Transform(NamedTuple):
    inputs: int
    outputs: int
    line: Callable[[Line], Line]

    def apply(
        self, builder: Builder, load: Callable[[int, Value], Value], store: Callable[[Value, int, Value], None]
    ) -> None:
        """`load(row, column)` and `store(row, column, value)` move one vector of channels."""
        lanes = builder.lanes
        halfway = builder.local(dtypes.float32, self.inputs * self.outputs * lanes)
        for column in builder.range(self.inputs):
            for row, value in enumerate(self.line([load(row, column) for row in range(self.inputs)])):
                (halfway + column * lanes + row * self.inputs * lanes).store(value)
        for line in builder.range(self.outputs):
            start = halfway + line * (self.inputs * lanes)
            for index, value in enumerate(self.line([(start + at * lanes).load(lanes) for at in range(self.inputs)])):
                store(line, index, value)


def _both_signs(even: Value, odd: Value, factor: float) -> Line:
    return fma(odd, factor, even), fma(odd, -factor, even)


def _sums_and_differences(line: Line) -> tuple[Line, Line]:
    return (line[1] + line[2], line[3] + line[4]), (line[1] - line[2], line[3] - line[4])


def _weighted(pair: Line, factor: Callable[[float], float], addend: Any = None) -> Value:
    near = pair[0] * factor(NEAR) if addend is None else fma(pair[0], factor(NEAR), addend)
    return fma(pair[1], factor(FAR), near)


def _patch(line: Line) -> Line:
    first, last = (fma(line[at], _AT_ZERO, fma(line[at + 2], -(NEAR**2 + FAR**2), line[at + 4])) for at in (0, 1))
    near, far = (
        _both_signs(fma(line[2], -(other**2), line[4]), fma(line[1], -(other**2), line[3]), point)
        for point, other in ((NEAR, FAR), (FAR, NEAR))
    )
    return first, *near, *far, last


def filter_line(line: Line) -> Line:
    near, far = (
        _both_signs(fma(line[2], point**2, line[0]) * (1 / divisor), line[1], point / divisor)
        for point, divisor in _DIVISORS.items()
    )
    return line[0] * (1 / _AT_ZERO), *near, *far, line[2]


def _result(line: Line) -> Line:
    sums, differences = _sums_and_differences(line)
    return (
        sums[0] + sums[1] + line[0],
        _weighted(differences, lambda point: point),
        _weighted(sums, lambda point: point**2),
        _weighted(differences, lambda point: point**3, line[5]),
    )


def _result_gradient(line: Line) -> Line:
    near, far = (
        _both_signs(fma(line[2], point**2, line[0]), fma(line[3], point**2, line[1]), point) for point in (NEAR, FAR)
    )
    return line[0], *near, *far, line[3]


def _filter_gradient(line: Line) -> Line:
    sums, differences = _sums_and_differences(line)
    return (
        _weighted(sums, lambda point: 1 / _DIVISORS[point], line[0] * (1 / _AT_ZERO)),
        _weighted(differences, lambda point: point / _DIVISORS[point]),
        _weighted(sums, lambda point: point**2 / _DIVISORS[point], line[5]),
    )


def combination(line: Line, factors: Line) -> Value:
    return fma(line[2], factors[2], fma(line[1], factors[1], line[0] * factors[0]))


# `filter_line` as a matrix: for each of its inputs, the factor at each point.
FILTER_FACTORS = [
    [
        (power == 0) / _AT_ZERO,
        *((sign * point) ** power / divisor for point, divisor in _DIVISORS.items() for sign in (1, -1)),
        float(power == 2),
    ]
    for power in range(3)
]
PATCH = Transform(6, 6, _patch)
RESULT = Transform(6, 4, _result)
# The transposes of that and of `filter_line`.
RESULT_GRADIENT = Transform(4, 6, _result_gradient)
FILTER_GRADIENT = Transform(6, 3, _filter_gradient)


def is_any_unusable(total: Value) -> Value:
    """Whether a lane is infinite or NaN."""
    return (total * 0 != 0).reduce(lambda first, second: first | second)
