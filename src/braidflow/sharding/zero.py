"""How ZeRO cuts a parameter's state, its gradient or itself among the data-parallel ranks."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

from braidflow.core.meta import TensorMeta
from braidflow.core.placement import Distribution
from braidflow.core.sbp import broadcast, split
from braidflow.sharding.bounds import box, sizes


def data_axis(inputs: Iterable[TensorMeta]) -> int:
    """The first mesh axis along which a batch is split; failing that, the first of all."""
    devices: list[Any] = [meta.device for meta in inputs if meta.device.sbp is not None]
    return min((axis for where in devices for axis in where.axes_splitting(0)), default=0)


def with_axis(where: Any, axis: int, sbp: Any) -> Distribution:
    return where.having([sbp if at == axis else each for at, each in enumerate(where.sbp)])


@functools.lru_cache(maxsize=4096)
def scattered(meta: TensorMeta, axis: int | None) -> Any:
    """The distribution with the smallest pieces. It is the tensor's own, unless that is broadcast along the axis."""
    where: Any = meta.device
    if where.sbp is None or axis is None or where.sbp[axis : axis + 1] != (broadcast,):
        return where
    # Cutting a dimension that another axis cuts too would move data along both, so those come last.
    dims = sorted(range(meta.ndim), key=lambda dim: bool(where.axes_splitting(dim)))
    choices = [where, *(with_axis(where, axis, split(dim)) for dim in dims)]
    # The first rank's piece is the largest.
    return min(choices, key=lambda each: math.prod(sizes(box(meta.on(each), where.placement.flat[0]) or ())))
