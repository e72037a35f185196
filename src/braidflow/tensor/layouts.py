"""Moves a storage between its logical layout and a private one. Values, strides and versions stay as users see them."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING

from braidflow._native import new_tensor, owns_storage
from braidflow.core import strides as stride_rules
from braidflow.core.meta import Layout
from braidflow.core.op import REGISTRY
from braidflow.tensor import execution
from braidflow.tensor.state import state

if TYPE_CHECKING:
    from braidflow.tensor.tensor import Tensor

# How often storages were "restored" and "rearranged"; each costs a pass over memory.
counts: collections.Counter[str] = collections.Counter()


def restore(tensor: Tensor) -> None:
    """Puts the tensor's storage in logical order, for all its aliases."""
    storage = tensor._storage
    if storage is None or state.tracer is not None or (storage.aliases is None and not tensor._layout.private):
        return
    whole = tensor._layout if storage.aliases is None else storage.aliases.whole
    ordered = execution.execute(REGISTRY["copy"], (new_tensor(storage, whole),), (Layout(whole.meta, whole.strides),))
    counts["restored"] += 1
    for sharer in [tensor, *(reference() for reference in (storage.aliases.references if storage.aliases else ()))]:
        if sharer is not None and sharer._storage is storage:
            layout = Layout(sharer._layout.meta, sharer._layout.strides)
            sharer._storage, sharer._layout, sharer._offset = ordered._storage, layout, sharer._logical_offset


def rearrange(tensor: Tensor, order: Sequence[int]) -> None:
    """Stores a long-lived tensor in this physical order from now on, if nothing else can see its memory."""
    if state.tracer is not None:
        return state.tracer.rearrange(tensor, order)
    old = tensor._layout
    if old.meta.device.sbp is not None:
        piece = tensor._storage.local
        return rearrange(piece, order) if piece is not None and tensor._storage.whole is old else None
    if not owns_storage(tensor) or tensor._storage.nbytes != old.meta.numel * old.meta.dtype.itemsize:
        return
    new = Layout(old.meta, old.strides, stride_rules.dense(old.meta.shape, order))
    if new is not old and stride_rules.is_dense(old.meta.shape, old.strides):
        moved = execution.execute(REGISTRY["copy"], (tensor,), (new,))
        counts["rearranged"] += 1
        tensor._storage, tensor._layout = moved._storage, new
