"""How a tensor lies along one axis of a mesh of ranks: split, broadcast or as a partial sum."""

from __future__ import annotations

import functools
import operator
from typing import Any

from braidflow.core.shapes import MOST_DIMENSIONS

__all__ = ["broadcast", "partial_sum", "sbp", "split"]


class sbp:
    """Interned: compare them with `is`. `dim` is None unless it is a split."""

    __slots__ = ("name", "dim")

    def __init__(self, name: str, dim: int | None = None) -> None:
        self.name, self.dim = name, dim

    def __call__(self) -> sbp:
        return self

    def __str__(self) -> str:
        return self.name[0].upper() + ("" if self.dim is None else f"({self.dim})")

    def __repr__(self) -> str:
        return f"braidflow.sbp.{self.name}" + ("" if self.dim is None else f"(dim={self.dim})")

    def __reduce__(self) -> Any:
        return self.name if self.dim is None else (split, (self.dim,))


broadcast, partial_sum = sbp("broadcast"), sbp("partial_sum")
_split = functools.cache(functools.partial(sbp, "split"))


def split(dim: int) -> sbp:
    """Each rank has one run of this dimension, as `numpy.array_split` cuts it."""
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise TypeError(f"sbp.split takes a dimension, but got {dim!r}")
    if not 0 <= operator.index(dim) < MOST_DIMENSIONS:
        raise ValueError(f"sbp.split takes a dimension from 0 to {MOST_DIMENSIONS - 1}, but got {dim}")
    return _split(operator.index(dim))
