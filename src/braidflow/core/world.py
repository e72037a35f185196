"""This process's place among the ranks of its job. It comes from the launcher's variables, and needs no MPI."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

_rank = int(os.environ.get("PMI_RANK", 0))
_size = int(os.environ.get("PMI_SIZE", 1))
is_imagined = False


def rank() -> int:
    return _rank


def size() -> int:
    return _size


@contextlib.contextmanager
def imagined(count: int) -> Iterator[None]:
    """A world of `count` ranks, for planning. Its placements are all of type meta, so nothing runs."""
    global _rank, _size, is_imagined
    outer, (_rank, _size, is_imagined) = (_rank, _size, is_imagined), (0, count, True)
    try:
        yield
    finally:
        _rank, _size, is_imagined = outer
