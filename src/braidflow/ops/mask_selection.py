"""Finds the elements that a mask marks, and reads or writes them."""

from __future__ import annotations

from typing import Any

import numpy as np

from braidflow.core import dtypes, shapes
from braidflow.core.addressing import Addressing
from braidflow.core.op import Op
from braidflow.ops.families import require_tensor
from braidflow.ops.gathering import unravel_index
from braidflow.ops.joining import stack
from braidflow.ops.ranges import arange
from braidflow.ops.registration import apart, exact_type, public
from braidflow.ops.selection import read, written
from braidflow.tensor import Tensor, apply


def _coordinates(input: np.ndarray) -> np.ndarray:
    """A row for each dimension. NumPy's search is much faster in one dimension than in several."""
    places = np.flatnonzero(input.astype(bool, copy=False))
    rows = np.empty((input.ndim, len(places)), np.int64)
    rows[-1:] = places
    for dim in range(input.ndim - 1, 0, -1):
        np.floor_divide(rows[dim], input.shape[dim], out=rows[dim - 1])
        rows[dim] -= np.multiply(rows[dim - 1], input.shape[dim], out=places)
    return rows


NONZERO = Op("nonzero", ["input"], infer=lambda input: None, reference=_coordinates)


@public(out=True)
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    return (
        apply(NONZERO, (input if input.ndim else input.unsqueeze(0),)).unbind(0)
        if as_tuple
        else apply(NONZERO, (input,)).t()
    )


@public
def argwhere(input: Tensor) -> Tensor:
    return nonzero(input)


def _masked(name: str, input: Tensor, mask: Tensor) -> tuple[Tensor, tuple[Tensor, ...], Addressing]:
    """The input broadcast against the mask, and how to reach the elements that the mask marks."""
    require_tensor(name, mask, "mask")
    if mask.dtype is not dtypes.bool:
        raise RuntimeError(f"{name}: expected a bool tensor for mask, but got {mask.dtype}")
    shape = shapes.broadcast(name, input.shape, mask.shape) or (1,)
    return (
        input.expand(shape),
        nonzero(mask.expand(shape), as_tuple=True),
        Addressing(name, tuple(range(len(shape))), 0),
    )


@public(out=[exact_type, apart])
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    return read(*_masked("masked_select", input, mask))


@public(inplace=True)
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    target, indices, addressing = _masked("masked_scatter", input, mask)
    count = indices[0].numel()
    if source.numel() < count:
        raise RuntimeError(f"masked_scatter: the mask marks {count} elements, but the source has {source.numel()}")
    result = written(target, source.reshape(-1).narrow(0, 0, count), indices, addressing)
    return result if input.ndim or mask.ndim else result.squeeze(0)


@public(out=True)
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """The first `size` rows of `nonzero`, padded. The shape is known, so graphs can hold it."""
    if size < 0:
        raise RuntimeError(f"nonzero_static: size cannot be negative, but got {size}")
    marks = input.reshape(-1) != 0
    # What is zero, or beyond the size, goes to one spare row.
    rows = (marks.cumsum(0) - 1).clamp(max=size).where(marks, size)
    places = rows.new_full((size + 1,), -1).scatter(0, rows, arange(len(rows), device=input.device))[:size]
    if not input.ndim or not input.numel():
        return places.new_full((size, input.ndim), fill_value)
    return stack(unravel_index(places, input.shape), 1).masked_fill(places.unsqueeze(1) < 0, fill_value)
