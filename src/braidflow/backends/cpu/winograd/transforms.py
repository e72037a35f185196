"""The transforms of one line of values. A tile's transform applies one along its columns and then along its rows.

A line is taken as a polynomial and evaluated at 0, +-NEAR, +-FAR and infinity. Points on both sides of one
keep the powers close together, and so the rounding small.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from braidflow.core import dtypes
from braidflow.kernel import Builder, Value
from braidflow.kernel.math import fma

NEAR, FAR = 0.625, 1.5
FINITE_POINTS = 0, NEAR, -NEAR, FAR, -FAR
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


def _patch(line: Line) -> Line:
    first, last = (fma(line[at], _AT_ZERO, fma(line[at + 2], -(NEAR**2 + FAR**2), line[at + 4])) for at in (0, 1))
    near, far = (
        _both_signs(fma(line[2], -(other**2), line[4]), fma(line[1], -(other**2), line[3]), point)
        for point, other in ((NEAR, FAR), (FAR, NEAR))
    )
    return first, *near, *far, last


def evaluated(line: Line) -> Line:
    """At the six points, of a line of three or four values."""

    def at(point: float) -> Line:
        odd = fma(line[3], point**2, line[1]) if len(line) > 3 else line[1]
        return _both_signs(fma(line[2], point**2, line[0]), odd, point)

    return line[0], *at(NEAR), *at(FAR), line[-1]


def _gathered(count: int, line: Line) -> Line:
    """The transpose of `evaluated`. It also divides each point by its distances, which here is nearly free."""
    pairs = (line[1] + line[2], line[3] + line[4]), (line[1] - line[2], line[3] - line[4])
    results = []
    for power in range(count):
        (near, far), factors = pairs[power % 2], [point**power / divisor for point, divisor in _DIVISORS.items()]
        own = line[0] * (1 / _AT_ZERO) if power == 0 else line[5] if power == count - 1 else None
        results.append(fma(far, factors[1], near * factors[0] if own is None else fma(near, factors[0], own)))
    return results


PATCH = Transform(6, 6, _patch)
RESULT, RESULT_GRADIENT = Transform(6, 4, partial(_gathered, 4)), Transform(4, 6, evaluated)
FILTER_GRADIENT = Transform(6, 3, partial(_gathered, 3))


def is_any_unusable(total: Value) -> Value:
    """Whether a lane is infinite or NaN."""
    return (total * 0 != 0).reduce(lambda first, second: first | second)
