"""Which part of a global tensor a rank holds."""

from __future__ import annotations

import functools
from typing import Any

from braidflow.core import strides
from braidflow.core.meta import Layout, TensorMeta
from braidflow.core.placement import piece_device

# A start and a stop for each dimension.
Box = tuple[tuple[int, int], ...]


def box(meta: TensorMeta, rank: int) -> Box | None:
    """None outside the placement. Axes that split one dimension cut it in turn, each as `numpy.array_split` does."""
    where: Any = meta.device
    coordinates = where.placement.coordinates(rank)
    if coordinates is None:
        return None
    bounds = [(0, size) for size in meta.shape]
    for each, count, index in zip(where.sbp, where.placement.shape, coordinates):
        if each.dim is not None:
            start, stop = bounds[each.dim]
            length, longer = divmod(stop - start, count)
            start += index * length + min(index, longer)
            bounds[each.dim] = start, start + length + (index < longer)
    return tuple(bounds)


def sizes(bounds: Box) -> tuple[int, ...]:
    return tuple([stop - start for start, stop in bounds])


def overlap(first: Box, second: Box) -> Box | None:
    shared = tuple([(max(one[0], other[0]), min(one[1], other[1])) for one, other in zip(first, second)])
    return shared if all(start < stop for start, stop in shared) else None


def relative(inner: Box, outer: Box) -> tuple[slice, ...]:
    return tuple([slice(start - origin, stop - origin) for (start, stop), (origin, _) in zip(inner, outer)])


def piece_meta(meta: TensorMeta, shape: tuple[int, ...]) -> TensorMeta:
    """Of a local tensor that holds a part of this global one."""
    return TensorMeta(shape, meta.dtype, piece_device(meta.device.type))


@functools.lru_cache(maxsize=4096)
def local_layout(layout: Layout, rank: int) -> Layout | None:
    """A rank's piece is dense, with its dimensions in the order of the whole's."""
    bounds = box(layout.meta, rank)
    if bounds is None:
        return None
    own = piece_meta(layout.meta, shape := sizes(bounds))
    return Layout(own) if layout.contiguous else Layout(own, strides.dense(shape, strides.order_of(layout.strides)))
