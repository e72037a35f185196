"""Addition, multiplication and their relatives."""

from __future__ import annotations

import numpy as np

from braidflow.core import dtypes
from braidflow.core.meta import TensorMeta, result_type
from braidflow.core.op import Op
from braidflow.kernel import math
from braidflow.ops.families import attach_operators, binary, call, elementwise, numeric, publish, to_float, unary
from braidflow.tensor import Tensor, apply_into

_BOTH = [["input", "other"]]


def _no_booleans(input: TensorMeta, other: TensorMeta) -> None:
    if dtypes.bool in (input.dtype, other.dtype):
        raise NotImplementedError("sub: Subtraction with a bool tensor is not supported; use ~, ^ or logical_xor()")


def _check_alpha(input: TensorMeta, other: TensorMeta, alpha: TensorMeta) -> None:
    if alpha.dtype.is_floating_point and not result_type(input, other).is_floating_point:
        raise RuntimeError("add: For integral input tensors, argument alpha must not be a floating point number.")


ADD = elementwise(
    "add", ["input", "other"], lambda x, y: x + y, [lambda grad: grad, lambda grad: grad], np.add, linear=_BOTH
)
SUB = elementwise(
    "sub",
    ["input", "other"],
    lambda x, y: x - y,
    [lambda grad: grad, lambda grad: -grad],
    np.subtract,
    linear=_BOTH,
    check=_no_booleans,
)
ADD_SCALED = elementwise(
    "add_scaled",
    ["input", "other", "alpha"],
    lambda x, y, alpha: math.fma(alpha, y, x),
    [lambda grad: grad, lambda grad, alpha: grad * alpha, None],
    lambda x, y, alpha: x + alpha * y,
    linear=_BOTH,
    weak=["alpha"],
    check=_check_alpha,
)


def _publish_sum(names: list[str], op: Op, sign: int) -> None:
    def function(input: Tensor, other: Tensor | float, *, alpha: float = 1, out: Tensor | None = None) -> Tensor:
        return (
            call(op, (input, other), (), out) if alpha == 1 else call(ADD_SCALED, (input, other, sign * alpha), (), out)
        )

    def in_place(self: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor:
        if alpha == 1:
            return apply_into(op, self, (self, other))
        return apply_into(ADD_SCALED, self, (self, other, sign * alpha))

    publish(names, function, in_place)
    attach_operators(names[0], op)


_publish_sum(["add"], ADD, 1)
_publish_sum(["sub", "subtract"], SUB, -1)

neg = unary(
    "neg", lambda x: -x, lambda grad: -grad, np.negative, numeric, aliases=["negative"], operator="neg", linear=True
)
mul = binary(
    "mul",
    lambda x, y: x * y,
    [lambda grad, other: grad * other, lambda grad, input: grad * input],
    np.multiply,
    aliases=["multiply"],
    operator="mul",
    linear=[["input"], ["other"]],
)
true_divide = binary(
    "true_divide",
    lambda x, y: x / y,
    [lambda grad, other: grad / other, lambda grad, input, other: -grad * ((input / other) / other)],
    np.true_divide,
    to_float,
    operator="truediv",
    linear=[["input"]],
)
sqrt = unary("sqrt", math.sqrt, lambda grad, result: grad / (2 * result), np.sqrt)
rsqrt = unary(
    "rsqrt",
    lambda x: 1 / math.sqrt(x),
    lambda grad, result: -0.5 * grad * (result * result * result),
    lambda x: 1 / np.sqrt(x),
)
