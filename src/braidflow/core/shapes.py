"""Sizes, dimensions and broadcasting."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

Shape = tuple[int, ...]
MOST_DIMENSIONS = 64


class Size(tuple[int, ...]):
    """A tensor's shape."""

    __slots__ = ()

    def numel(self) -> int:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        item = tuple.__getitem__(self, index)
        return Size(item) if type(index) is slice else item

    def __add__(self, other: Any) -> Size:
        return Size(tuple.__add__(self, other)) if isinstance(other, tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"braidflow.Size({list(self)})"


def integers(values: Any) -> Shape:
    """Sizes or dimensions as users give them: one integer, a sequence, or `*args` that hold either."""
    if not isinstance(values, tuple | list | range):
        values = (values,) if getattr(values, "ndim", 0) == 0 else tuple(values)
    elif len(values) == 1 and (isinstance(values[0], tuple | list | range) or getattr(values[0], "ndim", 0) > 0):
        values = values[0]
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"expected integers for the sizes or dimensions, but got {values!r}") from None


def per_dimension(op: str, name: str, value: int | Iterable[int], count: int) -> Shape:
    """An argument such as `stride`, given once or for each of `count` spatial dimensions."""
    values = (value,) if type(value) is int else integers(value)
    if len(values) not in (1, count):
        raise RuntimeError(f"{op}: {name} must be one integer or {count} of them, but got {list(values)}")
    return values if len(values) == count else values * count


def normalize_dim(op: str, dim: int, rank: int) -> int:
    """`dim` counted from the front. As in PyTorch, a scalar answers to dimensions 0 and -1."""
    dim = operator.index(dim)
    rank = rank or 1
    if not -rank <= dim < rank:
        raise IndexError(
            f"{op}: Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})"
        )
    return dim % rank


def normalize_dims(op: str, dims: int | Iterable[int] | None, rank: int) -> Shape:
    """The sorted dimensions that a reduction covers; None and () mean all."""
    return _sorted_dims(op, () if dims is None else (dims,) if type(dims) is int else integers(dims), rank)


@functools.lru_cache(maxsize=1024)
def _sorted_dims(op: str, given: Shape, rank: int) -> Shape:
    if not given:
        return tuple(range(rank))
    result = sorted(normalize_dim(op, dim, rank) for dim in given)
    if len(set(result)) < len(result):
        raise RuntimeError(f"{op}: a dim appears multiple times in the list of dims {list(given)}")
    return tuple(result) if rank else ()


def broadcast(op: str, *shapes: Sequence[int]) -> Shape:
    rank = max(map(len, shapes), default=0)
    result = [1] * rank
    for shape in shapes:
        for dim, size in enumerate(shape, rank - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size not in (1, result[dim]):
                raise RuntimeError(
                    f"{op}: The size of tensor a ({result[dim]}) must match the size of tensor b ({size}) at "
                    f"non-singleton dimension {dim}; the shapes are {' and '.join(str(list(each)) for each in shapes)}"
                )
    return tuple(result)


def replaced(values: Sequence[int], dim: int, *new: int) -> Shape:
    """`values` with the entry at `dim` replaced by none, one or several."""
    return (*values[:dim], *new, *values[dim + 1 :])


def ceil_divide(value: int, unit: int) -> int:
    return -(-value // unit)


def round_up(value: int, unit: int) -> int:
    return ceil_divide(value, unit) * unit
