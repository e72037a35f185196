"""How a product's plan may depart from the cost model. Only tuning makes it do so."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple


class Leanings(NamedTuple):
    # Places in the cost model's ranking: of the register tiles, and of a transposed product's cuts.
    tile: int = 0
    cut: int = 0
    # Factors: on a packed block's share of the cache, the count of tasks, a block's rows, and its points.
    cache: float = 1
    tasks: float = 1
    rows: float = 1
    points: float = 1


ALTERNATIVES: dict[str, tuple[float, ...]] = {"tile": (1, 2), "cut": (1, 2, 3)}
ALTERNATIVES |= dict.fromkeys(("cache", "tasks", "rows", "points"), (0.5, 2))

_NONE = Leanings()
_current = contextvars.ContextVar("leanings", default=_NONE)
leanings = _current.get


@contextlib.contextmanager
def leaning(chosen: Leanings) -> Iterator[None]:
    token = _current.set(chosen)
    try:
        yield
    finally:
        _current.reset(token)
