"""Copies with the elements reversed, shifted, repeated or partly replaced."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from braidflow.core import dtypes, shapes
from braidflow.core.meta import TensorMeta, contiguous_layout, preserved_layout
from braidflow.core.op import Op
from braidflow.core.shapes import Shape, normalize_dim, replaced
from braidflow.core.strides import memory_format
from braidflow.ops.joining import cat
from braidflow.ops.labels import reduction_labels
from braidflow.ops.registration import method, public
from braidflow.ops.selection import INDEX_TYPES
from braidflow.ops.views import SPLIT
from braidflow.tensor import Tensor, apply, memory

FLIP: Op = Op(
    "flip",
    ["input"],
    ["dims"],
    infer=lambda input, dims: input,
    strides=lambda result, input, dims: preserved_layout(input).strides,
    gradient=[lambda grad, dims: apply(FLIP, (grad,), (dims,))],
    labels=lambda input, dims: reduction_labels(input, dims, True),
    linear=[["input"]],
    reference=np.flip,
)


@public
def flip(input: Tensor, *given: Any, dims: Sequence[int] | None = None) -> Tensor:
    chosen = shapes.integers(given if dims is None else dims)
    return apply(FLIP, (input,), (chosen and shapes.normalize_dims("flip", chosen, input.ndim),))


def _flip_existing(name: str, input: Tensor, dim: int) -> Tensor:
    if input.ndim <= dim:
        raise RuntimeError(f"{name} needs at least {dim + 1} dimensions, but the shape is {list(input.shape)}")
    return flip(input, dim)


@public
def flipud(input: Tensor) -> Tensor:
    return _flip_existing("flipud", input, 0)


@public
def fliplr(input: Tensor) -> Tensor:
    return _flip_existing("fliplr", input, 1)


@public
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    rank = input.ndim
    if len(dims) != 2 or not all(-rank <= dim < rank for dim in dims) or (dims[0] - dims[1]) % rank == 0:
        raise RuntimeError(f"rot90: expected two different dimensions of shape {list(input.shape)}, but got {dims}")
    if k % 4 == 0:
        return input.clone(memory_format=memory_format.contiguous_format)
    return flip(input, dims) if k % 4 == 2 else flip(input, dims[1 if k % 4 == 1 else 0]).transpose(*dims)


@public
def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Tensor:
    shifts, dims = shapes.integers(shifts), () if dims is None else shapes.integers(dims)
    if not dims and len(shifts) == 1:
        return roll(input.reshape(-1), shifts, 0).view(input.shape)
    if len(shifts) != len(dims) or not shifts:
        raise RuntimeError(f"roll: expected a shift for each dimension, but got shifts {shifts} and dims {dims}")
    for shift, dim in zip(shifts, dims):
        size = input.size(dim)
        moved = shift % size if size else 0
        input = cat(apply(SPLIT, (input,), (normalize_dim("roll", dim, input.ndim), (size - moved, moved)))[::-1], dim)
    return input


def _scattered(input: Tensor, source: Tensor, window_of: Callable[[Tensor], Tensor]) -> Tensor:
    result = input.clone()
    window = window_of(result)
    if window.shape != source.shape:
        raise RuntimeError(
            f"src must have the shape {list(window.shape)} of what it replaces, not {list(source.shape)}"
        )
    window.copy_(source)
    return result


@public
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    return _scattered(input, src, lambda whole: whole.select(dim, index))


@public
def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    key = (*[slice(None)] * normalize_dim("slice_scatter", dim, input.ndim), slice(start, end, step))
    return _scattered(input, src, lambda whole: whole[key])


@public
def diagonal_scatter(input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return _scattered(input, src, lambda whole: whole.diagonal(offset, dim1, dim2))


def _repeated(input: Tensor, spaced: Shape, expanded: Shape, merged: Shape) -> Tensor:
    return input.view(spaced).expand(expanded).clone(memory_format=memory_format.contiguous_format).view(merged)


# One copy that adds dimensions of size one, expands them, and merges each with a neighbour.
REPEAT = Op(
    "repeat",
    ["input"],
    ["spaced", "expanded", "merged"],
    infer=lambda input, spaced, expanded, merged: input.like(merged),
    spread=lambda *_: _repeated,
    decomposition=_repeated,
)


@public
def narrow_copy(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    return input.narrow(dim, start, length).clone(memory_format=memory_format.contiguous_format)


@method
def repeat(self: Tensor, *sizes: Any, repeats: Sequence[int] | None = None) -> Tensor:
    return apply(REPEAT, (self,), _repeated_shapes(self.shape, shapes.integers(sizes if repeats is None else repeats)))


@functools.lru_cache(maxsize=1024)
def _repeated_shapes(shape: Shape, counts: Shape) -> tuple[Shape, Shape, Shape]:
    if len(counts) < len(shape) or min(counts, default=0) < 0:
        raise RuntimeError(
            f"repeat: expected a count of at least 0 for each dimension of {list(shape)}, but got {list(counts)}"
        )
    pairs = list(zip(counts, (1,) * (len(counts) - len(shape)) + shape))
    return sum(((1, size) for _, size in pairs), ()), sum(pairs, ()), tuple(map(math.prod, pairs))


@public
def tile(input: Tensor, *given: Any, dims: Sequence[int] | None = None) -> Tensor:
    counts = shapes.integers(given if dims is None else dims)
    return repeat(input, (1,) * (input.ndim - len(counts)) + counts)


def _repeated_positions(counts: np.ndarray) -> np.ndarray:
    if (counts < 0).any():
        raise RuntimeError(f"repeat_interleave: repeats can not be negative, but got {counts.min()}")
    # NumPy must not be the first to learn that the total is absurd.
    memory.allocate(contiguous_layout((sum(counts.tolist()),), dtypes.int64), "repeat_interleave")
    return np.repeat(np.arange(len(counts), dtype=counts.dtype), counts)


def _infer_positions(counts: TensorMeta) -> None:
    if counts.ndim != 1:
        raise RuntimeError(f"repeat_interleave: repeats must be a vector, but its shape is {list(counts.shape)}")
    if counts.dtype not in INDEX_TYPES:
        raise NotImplementedError(f"repeat_interleave: repeats must be int64 or int32, but got {counts.dtype}")


REPEATED_POSITIONS = Op("repeat_interleave", ["counts"], infer=_infer_positions, reference=_repeated_positions)


def _interleaved(input: Tensor, repeats: Tensor | int, dim: int) -> Tensor:
    size = input.size(dim)
    if isinstance(repeats, Tensor):
        if repeats.ndim > 1 or repeats.numel() not in (1, size):
            raise RuntimeError(
                f"repeat_interleave: repeats must have one element, or {size} as dimension {dim} has, but its shape "
                f"is {list(repeats.shape)}"
            )
        return input.index_select(dim, apply(REPEATED_POSITIONS, (repeats.expand(size),)))
    count, shape = operator.index(repeats), tuple(input.shape)
    if count < 0:
        raise RuntimeError(f"repeat_interleave: repeats can not be negative, but got {count}")
    sizes = (size, 1), (size, count), (size * count,)
    return apply(REPEAT, (input,), tuple([replaced(shape, dim, *each) for each in sizes]))


@public
def repeat_interleave(
    input: Tensor, repeats: Tensor | int | None = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Without `repeats`, the input holds the counts, and each of its positions is repeated that often."""
    along = 0 if dim is None else normalize_dim("repeat_interleave", dim, input.ndim)
    if repeats is None:
        result = apply(REPEATED_POSITIONS, (input,))
    else:
        result = _interleaved(input.reshape(-1) if dim is None else input, repeats, along)
    if output_size not in (None, result.shape[along]):
        raise RuntimeError(
            f"repeat_interleave: output_size is {output_size}, but the repeats make {result.shape[along]}"
        )
    return result
