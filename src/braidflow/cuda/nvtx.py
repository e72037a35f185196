"""Named ranges. They appear in `braidflow.profiler`, and not in NVIDIA's tools."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from braidflow.runtime import ranges


def range_push(msg: str) -> None:
    ranges.range_push(msg)


def range_pop() -> None:
    ranges.range_pop()


def mark(msg: str) -> None:
    range_push(msg)
    range_pop()


@contextlib.contextmanager
def range(msg: str, *args: Any, **kwargs: Any) -> Iterator[None]:
    range_push(msg.format(*args, **kwargs) if args or kwargs else msg)
    try:
        yield
    finally:
        range_pop()
