"""Ops that choose each element from among their operands."""

from __future__ import annotations

from typing import Any

import numpy as np

from braidflow.core import dtypes
from braidflow.core.meta import TensorMeta, result_type
from braidflow.core.op import Op, Rule
from braidflow.kernel import Value, math
from braidflow.ops.copying import check_representable
from braidflow.ops.families import binary, call, elementwise, meta_of, numeric, publish, require_tensor
from braidflow.ops.registration import attach, export, public
from braidflow.tensor import Tensor, apply, apply_into

Operand = Tensor | float


def _check_condition(condition: TensorMeta, *choices: TensorMeta) -> None:
    if condition.dtype not in (dtypes.bool, dtypes.uint8):
        raise RuntimeError(f"where expected condition to be a boolean tensor, but got one with {condition.dtype}")


WHERE: Op = elementwise(
    "where",
    ["condition", "input", "other"],
    math.select,
    [None, lambda grad, condition: kept(grad, condition), lambda grad, condition: dropped(grad, condition)],
    np.where,
    linear=[["input", "other"]],
    masks=["condition"],
    check=_check_condition,
)


def kept(grad: Tensor, condition: Tensor) -> Tensor:
    """Zero where the condition fails, even if `grad` is NaN or infinite there."""
    return apply(WHERE, (condition, grad, 0))


def dropped(grad: Tensor, condition: Tensor) -> Tensor:
    return apply(WHERE, (condition, 0, grad))


@public(method=False)
def where(
    condition: Tensor, input: Operand | None = None, other: Operand | None = None, *, out: Tensor | None = None
) -> Any:
    require_tensor("where", condition, "condition")
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    return call(WHERE, (condition, input, other), (), out)


attach("where", lambda self, condition, other: where(condition, self, other))


@public(out=True, inplace=True)
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    if input.dtype is not values.dtype:
        raise RuntimeError(f"heaviside: the dtypes must be the same, but got {input.dtype} and {values.dtype}")
    return where(input == 0, values, input > 0)


def _check_fill(input: TensorMeta, mask: TensorMeta, value: TensorMeta) -> None:
    if mask.dtype is not dtypes.bool:
        raise RuntimeError(f"masked_fill only supports boolean masks, but got mask with dtype {mask.dtype}")
    if value.ndim:
        raise RuntimeError(f"masked_fill only supports a 0-dimensional value tensor, but got shape {list(value.shape)}")


MASKED_FILL = elementwise(
    "masked_fill",
    ["input", "mask", "value"],
    lambda x, mask, value: math.select(mask, value, x),
    [lambda grad, mask: dropped(grad, mask), None, lambda grad, mask: kept(grad, mask)],
    lambda x, mask, value: np.where(mask, value, x),
    linear=[["input", "value"]],
    weak=["value"],
    masks=["mask"],
    check=_check_fill,
)
# PyTorch's result is contiguous whatever the input's strides.
MASKED_FILL.strides = None


def _check_number(name: str, value: Any, dtype: dtypes.dtype) -> None:
    if isinstance(value, Tensor):
        return
    check_representable(name, value, dtype)
    if dtype.is_floating_point and dtype.itemsize == 2 and float(dtypes.float_limits(dtype).max) < abs(value) < np.inf:
        raise RuntimeError(f"{name}: value {value} cannot be converted to type {dtype.name} without overflow")


def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    _check_number("masked_fill", value, require_tensor("masked_fill", input).dtype)
    return apply(MASKED_FILL, (input, require_tensor("masked_fill", mask, "mask"), value))


def masked_fill_(self: Tensor, mask: Tensor, value: Operand) -> Tensor:
    _check_number("masked_fill_", value, self.dtype)
    return apply_into(MASKED_FILL, self, (self, require_tensor("masked_fill_", mask, "mask"), value))


publish(["masked_fill"], masked_fill, masked_fill_)


def _shared(grad: Tensor, loses: Tensor, ties: Tensor) -> Tensor:
    return dropped(where(ties, grad / 2, grad), loses)


maximum = binary(
    "maximum",
    math.maximum,
    [
        lambda grad, input, other: _shared(grad, input < other, input == other),
        lambda grad, input, other: _shared(grad, input > other, input == other),
    ],
    np.maximum,
    inplace=False,
    tensors="both",
)
minimum = binary(
    "minimum",
    math.minimum,
    [
        lambda grad, input, other: _shared(grad, input > other, input == other),
        lambda grad, input, other: _shared(grad, input < other, input == other),
    ],
    np.minimum,
    inplace=False,
    tensors="both",
)


def _ignoring_nan(name: str, wins: Rule, reference: Rule) -> Rule:
    def first(input: Any, other: Any) -> Any:
        return wins(input, other) | (other != other)

    gradient: list[Rule] = [
        lambda grad, input, other: kept(grad, first(input, other)),
        lambda grad, input, other: dropped(grad, first(input, other)),
    ]
    return binary(name, lambda x, y: math.select(first(x, y), x, y), gradient, reference, inplace=False, tensors="both")


fmax = _ignoring_nan("fmax", lambda x, y: x >= y, np.fmax)
fmin = _ignoring_nan("fmin", lambda x, y: x <= y, np.fmin)

CLAMP_MIN = elementwise(
    "clamp_min",
    ["input", "min"],
    math.maximum,
    [lambda grad, input, min: kept(grad, input >= min), lambda grad, input, min: kept(grad, input < min)],
    np.maximum,
)
CLAMP_MAX = elementwise(
    "clamp_max",
    ["input", "max"],
    math.minimum,
    [lambda grad, input, max: kept(grad, input <= max), lambda grad, input, max: kept(grad, input > max)],
    np.minimum,
)
CLAMP = elementwise(
    "clamp",
    ["input", "min", "max"],
    lambda x, low, high: math.minimum(math.maximum(x, low), high),
    [
        lambda grad, input, min, max: kept(grad, (input >= min) & (input <= max)),
        lambda grad, input, min, max: kept(grad, (input < min) & (min < max)),
        lambda grad, input, min, max: kept(grad, (input > max) | (max < min)),
    ],
    lambda x, low, high: np.minimum(np.maximum(x, low), high),
    numeric,
)


def _clamping(input: Tensor, min: Operand | None, max: Operand | None) -> tuple[Op, tuple[Any, ...]]:
    bounds = [bound for bound in (min, max) if bound is not None]
    if not bounds:
        raise RuntimeError("clamp: At least one of 'min' or 'max' must not be None")
    inputs = (require_tensor("clamp", input), *bounds)
    # A bound that wrapped around would clamp to the wrong value.
    if input.dtype is not dtypes.float32:
        for bound in bounds:
            _check_number("clamp", bound, result_type(*map(meta_of, inputs)))
    return CLAMP_MAX if min is None else CLAMP_MIN if max is None else CLAMP, inputs


def clamp(
    input: Tensor, min: Operand | None = None, max: Operand | None = None, *, out: Tensor | None = None
) -> Tensor:
    return call(*_clamping(input, min, max), (), out)


def clamp_(self: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    op, inputs = _clamping(self, min, max)
    return apply_into(op, self, inputs)


def clamp_min(input: Tensor, min: Operand, *, out: Tensor | None = None) -> Tensor:
    return clamp(input, min, None, out=out)


def clamp_min_(self: Tensor, min: Operand) -> Tensor:
    return clamp_(self, min, None)


def clamp_max(input: Tensor, max: Operand, *, out: Tensor | None = None) -> Tensor:
    return clamp(input, None, max, out=out)


def clamp_max_(self: Tensor, max: Operand) -> Tensor:
    return clamp_(self, None, max)


def _replace_non_finite(x: Value, nan: Value, posinf: Value, neginf: Value) -> Value:
    if not x.dtype.is_floating_point:
        return x
    return math.select(math.is_nan(x), nan, math.select(x == np.inf, posinf, math.select(x == -np.inf, neginf, x)))


NAN_TO_NUM = elementwise(
    "nan_to_num",
    ["input", "nan", "posinf", "neginf"],
    _replace_non_finite,
    [lambda grad, input: grad * input.isfinite(), None, None, None],
    lambda x, nan, posinf, neginf: np.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf),
    weak=["nan", "posinf", "neginf"],
)


def _replacements(input: Tensor, *given: float | None) -> tuple[Any, ...]:
    dtype = require_tensor("nan_to_num", input).dtype.to_real()
    largest = float(dtypes.float_limits(dtype).max) if dtype.is_floating_point else 0.0
    return input, *(default if own is None else own for own, default in zip(given, (0.0, largest, -largest)))


def nan_to_num(
    input: Tensor,
    nan: float | None = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    return call(NAN_TO_NUM, _replacements(input, nan, posinf, neginf), (), out)


def nan_to_num_(
    self: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    return apply_into(NAN_TO_NUM, self, _replacements(self, nan, posinf, neginf))


for _names, _function, _in_place in (
    (["clamp", "clip"], clamp, clamp_),
    (["clamp_min"], clamp_min, clamp_min_),
    (["clamp_max"], clamp_max, clamp_max_),
    (["nan_to_num"], nan_to_num, nan_to_num_),
):
    publish(_names, _function, _in_place)
    for _name in _names:
        export(_name + "_", _in_place)
