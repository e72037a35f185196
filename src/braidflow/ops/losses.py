"""Losses that compare a prediction with its target element by element."""

from __future__ import annotations

import math
import warnings

import numpy as np

from braidflow.core import dtypes
from braidflow.core.meta import result_type
from braidflow.ops import functional_namespace as F
from braidflow.ops import namespace
from braidflow.ops.families import elementwise, floating, meta_of
from braidflow.ops.reductions import widened
from braidflow.ops.registration import functional
from braidflow.tensor import Tensor, apply


def chosen_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """The reduction that a loss's arguments ask for, the two deprecated flags included."""
    if size_average is not None or reduce is not None:
        averages, reduces = (flag is None or flag for flag in (size_average, reduce))
        reduction = ("mean" if averages else "sum") if reduces else "none"
        warnings.warn(f"size_average and reduce are deprecated; use {reduction=} instead", stacklevel=3)
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction!r} is not a valid value for reduction; use 'none', 'mean' or 'sum'")
    return reduction


def reduced(losses: Tensor, reduction: str) -> Tensor:
    if chosen_reduction(None, None, reduction) == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def _shape_mismatch(name: str, input: Tensor, target: Tensor) -> str:
    return (
        f"{name}: Using a target size ({list(target.shape)}) that is different to the input size ({list(input.shape)})"
    )


def _warn_of_broadcast(name: str, input: Tensor, target: Tensor) -> None:
    if input.shape != target.shape:
        warnings.warn(f"{_shape_mismatch(name, input, target)}; they broadcast, which is seldom meant", stacklevel=3)


def _weighted(name: str, losses: Tensor, input: Tensor, weight: Tensor | None) -> Tensor:
    if weight is not None and weight.shape != input.shape:
        raise ValueError(f"{name}: weight must have the input's size {list(input.shape)}, not {list(weight.shape)}")
    return losses if weight is None else losses * weight


def _weighted_mean(name: str, losses: Tensor, input: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
    losses = _weighted(name, losses, input, weight)
    return losses.sum() / weight.sum() if weight is not None and reduction == "mean" else reduced(losses, reduction)


SQUARED_ERROR = elementwise(
    "mse_loss",
    ["input", "target"],
    lambda input, target: (input - target) * (input - target),
    [
        lambda grad, input, target: (input - target) * grad * 2,
        lambda grad, input, target: (target - input) * grad * 2,
    ],
    lambda input, target: np.square(input - target),
    floating,
)


@functional
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    _warn_of_broadcast("mse_loss", input, target)
    reduction = chosen_reduction(size_average, reduce, reduction)
    return _weighted_mean("mse_loss", apply(SQUARED_ERROR, (input, target)), input, weight, reduction)
