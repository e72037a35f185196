"""Finds what holds the memory. It scans the heap when asked, so that making a tensor records nothing."""

from __future__ import annotations

import gc
from typing import NamedTuple

from braidflow._native import Handle, Storage
from braidflow.core.meta import TensorMeta
from braidflow.runtime import sites


class LiveTensor(NamedTuple):
    """A storage, described by the largest tensor on it. A tiny op that ran at its call leaves no site."""

    bytes: int
    meta: TensorMeta
    site: sites.Site | None


def live_tensors() -> list[LiveTensor]:
    """Largest first. Those that autograd saved are among them, and NumPy's or a device's memory is not."""
    largest: dict[Storage, TensorMeta] = {}
    for each in gc.get_objects():
        # Sparse and global tensors have no storage of their own: their parts are found as tensors.
        if issubclass(type(each), Handle) and isinstance(each._storage, Storage) and not each._storage.borrowed:
            meta = each._layout.meta
            largest[each._storage] = max(largest.get(each._storage, meta), meta, key=lambda meta: meta.numel)
    found = [
        LiveTensor(storage.nbytes, meta, sites.resolve(storage.site) if storage.site[0] >= 0 else None)
        for storage, meta in largest.items()
    ]
    return sorted(found, key=lambda tensor: -tensor.bytes)
