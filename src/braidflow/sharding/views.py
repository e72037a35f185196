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
from braidflow.sharding.bounds import box, local_layout, sizes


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


def padded(frame: Frame) -> Layout:
    """The storage, as a partial sum along the axes where the view has become one."""
    whole, view = frame.whole, frame.layout.meta.device
    where: Any = whole.meta.device
    sbp = [own if own is partial_sum else each for each, own in zip(where.sbp, view.sbp)]
    return Layout(whole.meta.on(where.having(sbp)), whole.strides)


@functools.lru_cache(maxsize=4096)
def local_frame(frame: Frame, rank: int) -> Frame:
    """The view within this rank's piece of the `padded` storage."""
    whole, layout = padded(frame), frame.layout
    own, bounds = local_layout(whole, rank), box(layout.meta, rank)
    assert own is not None and bounds is not None
    itemsize = layout.meta.dtype.itemsize
    moves = [frame.offset // itemsize, *layout.strides]
    for dim in strides.order_of(whole.strides):
        if own.meta.shape[dim] != whole.meta.shape[dim]:
            period, shorter = (each.meta.shape[dim] * whole.strides[dim] for each in (whole, own))
            moves = [move // period * shorter + move % period for move in moves]
    return Frame(own, Layout(TensorMeta(sizes(bounds), layout.meta.dtype), tuple(moves[1:])), moves[0] * itemsize)
