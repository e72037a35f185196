"""Evenly spaced values, and the identity matrix."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from braidflow.backends.drivers import widest_float
from braidflow.core import devices, dtypes
from braidflow.core.meta import TensorMeta, result_type
from braidflow.core.op import Op
from braidflow.ops.creation import filled, new_layout
from braidflow.ops.families import meta_of
from braidflow.ops.registration import public
from braidflow.ops.sparsity import check_strided
from braidflow.tensor import Tensor, apply
from braidflow.tensor.execution import execute
from braidflow.tensor.pieces import Piece


def _own_part(piece: Piece) -> tuple[TensorMeta, int]:
    return piece.layouts[0].meta, piece.box(piece.outputs[0])[0][0]


# The result holds the values from number `first` on.
ARANGE: Op = Op(
    "arange",
    ["start", "step"],
    ["meta", "first"],
    infer=lambda start, step, meta, first: meta,
    piece=lambda piece, start, step, meta, first: execute(ARANGE, (start, step), _own_part(piece)),
    reference=lambda start, step, meta, first: start + np.arange(first, first + meta.numel) * step,
)
LINSPACE: Op = Op(
    "linspace",
    ["start", "end", "step"],
    ["meta", "first", "count"],
    infer=lambda start, end, step, meta, first, count: meta,
    piece=lambda piece, *arguments: execute(LINSPACE, arguments[:3], (*_own_part(piece), arguments[-1])),
    reference=lambda start, end, step, meta, first, count: np.linspace(start, end, count)[first : first + meta.numel],
)


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor | np.generic) else value


@public(method=False, out=True)
def arange(
    start: Any = 0,
    end: Any = None,
    step: Any = 1,
    *,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    check_strided("arange", layout)
    start, end, step = bounds = [_number(each) for each in ((0, start, step) if end is None else (start, end, step))]
    natural = result_type(*map(meta_of, (0, *bounds)))
    element = natural if dtype is None else dtypes.checked(dtype)
    if element is dtypes.bool:
        raise NotImplementedError("arange is not implemented for bool; choose a numeric dtype")
    if element is dtypes.int64 and all(map(math.isfinite, bounds)):
        if 0 < abs(step) < 1:
            raise ValueError(f"arange: a step of {step} is zero in {element}; choose a floating-point dtype")
        # PyTorch counts the elements after dropping the fractions, for this type alone.
        start, end, step = map(int, bounds)
    if not all(map(math.isfinite, bounds)) or step == 0 or (end - start) * step < 0:
        raise RuntimeError(f"arange: cannot go from {start} to {end} in steps of {step}; check the step's sign")
    count = math.ceil(min((end - start) / step, 2.0**63)) if natural.is_floating_point else -((start - end) // step)
    if count >= 2**63:
        raise RuntimeError(f"arange: going from {start} to {end} in steps of {step} takes too many elements")
    convert = float if element.is_floating_point else int
    result = apply(ARANGE, (convert(start), convert(step)), (new_layout(count, element, device).meta, 0))
    return result.requires_grad_() if requires_grad else result


@public(method=False, out=True)
def linspace(
    start: Tensor | float,
    end: Tensor | float,
    steps: int,
    *,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    check_strided("linspace", layout)
    steps = operator.index(steps)
    if steps < 0:
        raise RuntimeError(f"linspace: number of steps must be non-negative, but got {steps}")
    meta = new_layout(steps, dtype, device).meta
    first, last = (float(_number(each) if meta.dtype.is_floating_point else int(each)) for each in (start, end))
    inputs = (first, last, (last - first) / (steps - 1)) if steps > 1 else (first, first, 0.0)
    return apply(LINSPACE, inputs, (meta, 0, steps)).requires_grad_(requires_grad)


@public(method=False, out=True)
def logspace(
    start: Tensor | float,
    end: Tensor | float,
    steps: int,
    base: float = 10.0,
    *,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    check_strided("logspace", layout)
    wide = widest_float(devices.resolve(device, devices.defaults.stack[-1]))
    powers = base ** linspace(start, end, steps, dtype=wide, device=device)
    return powers.to(dtype or dtypes.get_default_dtype()).requires_grad_(requires_grad)


@public(method=False, out=True)
def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    check_strided("eye", layout)
    result = filled("eye", new_layout((n, n if m is None else m), dtype, device), 0)
    result.diagonal().fill_(1)
    return result.requires_grad_(requires_grad)
