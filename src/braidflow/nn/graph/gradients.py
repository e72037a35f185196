"""What a step asks of all its gradients together. They may lie on several placements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from braidflow.amp import grad_scaler
from braidflow.core import dtypes
from braidflow.nn.utils.clip_grad import get_total_norm
from braidflow.ops import namespace as ops
from braidflow.ops.global_tensors import moved
from braidflow.tensor import Tensor


def _beside(number: Tensor, other: Tensor) -> Tensor:
    return moved(number, other.device) if number.is_global and other.is_global else number  # type: ignore[arg-type]


def _total(numbers: Sequence[Tensor]) -> Tensor:
    """Those of one distribution are added first, so that their partial sums take one reduction."""
    alike: dict[Any, list[Tensor]] = {}
    for each in numbers:
        alike.setdefault(each._layout.meta.device, []).append(each)
    return ops.stack([_beside(ops.stack(each).sum(), numbers[0]) for each in alike.values()]).sum()


def any_not_finite(gradients: Sequence[Tensor]) -> Tensor:
    if not any(each.is_global for each in gradients):
        return grad_scaler.any_not_finite(gradients)
    return _total([(each * 0).float().sum() for each in gradients]).isnan()


def _norm(gradients: Sequence[Tensor], order: float) -> Tensor:
    if not any(each.is_global for each in gradients):
        return get_total_norm(gradients, order)
    if not 0 < order < math.inf:
        return ops.stack([_beside(each.norm(order), gradients[0]) for each in gradients]).norm(order)
    wide = [each.to(dtypes.arithmetic_type(each.dtype)) for each in gradients]
    return _total([each.abs().pow(order).sum() for each in wide]).pow(1 / order)


def clip(gradients: Sequence[Tensor], most: float, order: float) -> None:
    """As `clip_grad_norm_`, which would compile the limit in."""
    scale = ((_norm(gradients, order) + 1e-6).reciprocal() * most).clamp(max=1.0)
    for gradient in gradients:
        gradient.mul_(_beside(scale, gradient))
