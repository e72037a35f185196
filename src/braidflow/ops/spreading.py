"""What composites need in order to work on global tensors without gathering them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from braidflow.core.meta import TensorMeta
from braidflow.core.sbp import broadcast, split
from braidflow.tensor import Tensor


def along(meta: TensorMeta, dims: Sequence[int]) -> Any:
    """The `device` of a new tensor that has these dimensions of another, and is split along them as that one is."""
    where: Any = meta.device
    if where.sbp is None:
        return where
    return where.having([split(dims.index(each.dim)) if each.dim in dims else broadcast for each in where.sbp])


def whole(tensor: Tensor) -> Tensor:
    """For a small result that is used more than once: every rank gets all of it, once."""
    return tensor if tensor.is_local else tensor.to_global(sbp=[broadcast] * len(tensor.sbp))
