"""Brings saved values to where the tensors that take them live."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from braidflow.core.placement import Distribution, placement
from braidflow.core.sbp import broadcast
from braidflow.ops.global_tensors import moved
from braidflow.tensor import Tensor


def identity(tensor: Tensor) -> Hashable:
    """The same for tied tensors, which show the same elements of the same memory."""
    storage = id(tensor) if tensor._storage is None else tensor._storage
    return storage, tensor._layout, tensor._offset


def brought_to(source: Tensor, where: Any) -> Tensor:
    """The source's value in a distribution, or as a local tensor for a plain device. It stays meta, or real.

    Unless both are local, every rank must call it. Of local tensors, the one on the placement's first rank counts.
    """
    if where.sbp is None:
        if source.is_local:
            return source
        return source.to_global(placement.all(source.device.type), broadcast).to_local()
    where = Distribution(where.placement.of_type(source.device.type), where.sbp)
    return moved(source.to_global(where.placement, where.whole.sbp) if source.is_local else source, where)


def copy_value(target: Tensor, source: Tensor) -> None:
    """As `copy_`, between any two distributions, and between local and global tensors."""
    if not target.is_meta:
        target.copy_(brought_to(source, target._layout.meta.device))
