"""The time spent compiling. Only the thread that holds the compiler's lock runs it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

_seconds = 0.0
_since: float | None = None


@contextlib.contextmanager
def running() -> Iterator[None]:
    global _seconds, _since
    if _since is not None:
        yield
        return
    _since = time.perf_counter()
    try:
        yield
    finally:
        _seconds, _since = take(), None


def take() -> float:
    """The seconds since the last call."""
    global _seconds, _since
    seconds, _seconds = _seconds, 0.0
    if _since is not None:
        before, _since = _since, time.perf_counter()
        seconds += _since - before
    return seconds
