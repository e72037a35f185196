"""The SBP of a view, and its place in a rank's piece. One rule on strides serves every kind of view.

A view stays split if one of its dimensions is cut at the same places as the storage's. Otherwise it is a partial sum,
in which each rank has its own elements and zeros for the rest. So taking a view never communicates.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from braidflow.core import strides
from braidflow.core.frames import Frame
from braidflow.core.meta import Layout, TensorMeta
from braidflow.core.sbp import broadcast, partial_sum, split
from braidflow.sharding.bounds import Box, box, piece_meta, sizes


def _carrier(whole: Layout, dim: int, layout: Layout, offset: int) -> int | None:
    """The view's dimension that decides alone which rank has an element of the storage's split `dim`."""
    where: Any = whole.meta.device
    size, shape = whole.meta.shape[dim], layout.meta.shape
    if size == 1:
        ones = [own for own in range(len(shape)) if shape[own] == 1]
        return min(ones, key=lambda own: (layout.strides[own] != whole.strides[dim], abs(own - dim)), default=None)
    period = size * whole.strides[dim]
    parts = math.prod(where.placement.shape[axis] for axis in where.axes_splitting(dim))
    moving = {own: stride for own, stride in enumerate(layout.strides) if shape[own] > 1 and stride % period}
    if not moving:
        return None
    carrier = max(moving, key=moving.__getitem__)
    inner = offset % period + sum((shape[own] - 1) * stride for own, stride in moving.items() if own != carrier)
    is_cut_alike = shape[carrier] == size or shape[carrier] % parts == size % parts == 0
    return carrier if is_cut_alike and shape[carrier] * moving[carrier] == period and inner < moving[carrier] else None


def _carriers(whole: Layout, layout: Layout, offset: int) -> dict[int, int | None]:
    where: Any = whole.meta.device
    found: dict[int, int | None] = {}
    for dim in sorted({each.dim for each in where.sbp} - {None}):
        carrier = _carrier(whole, dim, layout, offset)
        found[dim] = None if carrier in found.values() else carrier
    return found


@functools.lru_cache(maxsize=4096)
def framed(whole: Layout, layout: Layout, offset: int) -> Layout:
    """The view's layout with its true SBP. The offset counts elements."""
    where: Any = whole.meta.device
    shape, element = layout.meta.shape, layout.meta.dtype
    if element is not whole.meta.dtype and where is not where.whole:
        raise RuntimeError(
            f"view: only a broadcast tensor can be seen as another dtype, but this one has {whole.meta}; "
            "convert it with to_global(sbp=broadcast)"
        )
    if shape == whole.meta.shape and not offset and layout.strides == whole.strides:
        sbp = where.sbp
    elif not layout.meta.numel:
        sbp = [broadcast] * len(where.sbp)
    else:
        carriers = {
            dim: partial_sum if own is None else split(own) for dim, own in _carriers(whole, layout, offset).items()
        }
        sbp = [carriers.get(each.dim, each) for each in where.sbp]
    return Layout(TensorMeta(shape, element, where.having(sbp)), layout.strides)


def is_direct(frame: Frame) -> bool:
    """Whether each rank's piece of the view is a view of its piece of the storage."""
    return not _cut_dims(frame)


def _cut_dims(frame: Frame) -> set[int]:
    pairs = zip(frame.whole.meta.device.sbp, frame.layout.meta.device.sbp)
    return {each.dim for each, own in pairs if own is partial_sum and each.dim is not None}


def extent(frame: Frame, rank: int) -> Box:
    """The part of the storage that this rank's piece of the view lies in. What the rank lacks of it counts as zero."""
    whole, layout, offset = frame
    bounds = list(box(whole.meta, rank) or ())
    for dim in _cut_dims(frame):
        size, stride = whole.meta.shape[dim], whole.strides[dim]
        if size == 1:
            bounds[dim] = 0, 1
            continue
        first = offset // layout.meta.dtype.itemsize % (size * stride)
        last = first + sum((own - 1) * (step % (size * stride)) for own, step in zip(layout.meta.shape, layout.strides))
        bounds[dim] = (first // stride, last // stride + 1) if last < size * stride else (0, size)
    return tuple(bounds)


@functools.lru_cache(maxsize=4096)
def local_frame(frame: Frame, rank: int) -> Frame:
    """The view within this rank's `extent` of the storage."""
    whole, layout, offset = frame
    bounds, order, itemsize = extent(frame, rank), strides.order_of(whole.strides), layout.meta.dtype.itemsize
    shape = sizes(bounds)
    skipped = sum(bounds[dim][0] * whole.strides[dim] for dim in _cut_dims(frame))
    moves = [offset // itemsize - skipped, *layout.strides]
    for dim in order:
        if shape[dim] != whole.meta.shape[dim] > 1:
            period, shorter = whole.meta.shape[dim] * whole.strides[dim], shape[dim] * whole.strides[dim]
            moves = [move // period * shorter + move % period for move in moves]
    own = piece_meta(layout.meta, sizes(box(layout.meta, rank) or ()))
    storage = Layout(piece_meta(whole.meta, shape), strides.dense(shape, order))
    return Frame(storage, Layout(own, tuple(moves[1:])), moves[0] * itemsize)
