"""Rounding to whole numbers and to decimal places."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from braidflow.core.op import Op
from braidflow.kernel import Value, math
from braidflow.ops.families import call, elementwise, floating, numeric, publish, require_tensor, unary, zero_gradient
from braidflow.ops.registration import export
from braidflow.tensor import Tensor, apply_into

floor = unary("floor", math.floor, zero_gradient, np.floor, numeric)
ceil = unary("ceil", math.ceil, zero_gradient, np.ceil, numeric)
trunc = unary("trunc", math.trunc, zero_gradient, np.trunc, numeric, aliases=["fix"])
frac = unary("frac", lambda x: x - math.trunc(x), lambda grad: grad, lambda x: x - np.trunc(x), floating)


def _round_decimals(x: Value, scale: Value, left_of_point: bool) -> Value:
    # Negative powers of ten are not exact, so the scale is always a positive one.
    return math.round_even(x / scale) * scale if left_of_point else math.round_even(x * scale) / scale


ROUND = elementwise("round", ["input"], math.round_even, [zero_gradient], np.round, numeric)
ROUND_DECIMALS = elementwise(
    "round_decimals",
    ["input", "scale"],
    _round_decimals,
    [zero_gradient, None],
    lambda x, scale, left_of_point: np.round(x / scale) * scale if left_of_point else np.round(x * scale) / scale,
    floating,
    attributes=["left_of_point"],
    weak=["scale"],
)


def _rounding(input: Tensor, decimals: int) -> tuple[Op, tuple[Any, ...], tuple[Any, ...]]:
    require_tensor("round", input)
    if operator.index(decimals) == 0:
        return ROUND, (input,), ()
    # Unlike `10.0 ** n`, this overflows to infinity.
    return ROUND_DECIMALS, (input, float(f"1e{abs(int(decimals))}")), (decimals < 0,)


def round(input: Tensor, *, decimals: int = 0, out: Tensor | None = None) -> Tensor:
    """Halves go to the even neighbour."""
    return call(*_rounding(input, decimals), out)


def round_(self: Tensor, *, decimals: int = 0) -> Tensor:
    op, inputs, attributes = _rounding(self, decimals)
    return apply_into(op, self, inputs, attributes)


publish(["round"], round, round_)
export("round_", round_)
