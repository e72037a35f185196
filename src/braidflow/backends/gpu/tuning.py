"""Chooses among a kernel's tilings by timing them, and remembers the winners on disk."""

from __future__ import annotations

import contextlib
import contextvars
import hashlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from braidflow.backends.gpu.products.epilogue import PRODUCTS
from braidflow.core.errors import OutOfMemoryError
from braidflow.core.op import REGISTRY
from braidflow.kernel import disk_cache

T = TypeVar("T")

_RUNS = 3
_enabled = contextvars.ContextVar("tuning", default=False)


@contextlib.contextmanager
def tuning() -> Iterator[None]:
    """Products are planned afresh, and inside it this thread tunes those whose driver has a `Tuner`."""
    for name in PRODUCTS:
        REGISTRY[name].plans.clear()
        REGISTRY[name].plans_into.clear()
    token = _enabled.set(True)
    try:
        yield
    finally:
        _enabled.reset(token)


def seconds(run: Callable[[], Any], synchronize: Callable[[], None]) -> float:
    """The best of a few runs, after one in which the driver may still be compiling."""
    times = []
    for _ in range(1 + _RUNS):
        start = time.perf_counter()
        run()
        synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:])


class Tuner:
    """One device's winners."""

    def __init__(self, identity: str, synchronize: Callable[[], None], refusal: type[Exception]) -> None:
        """`refusal` is what the driver raises for a kernel that the device cannot build or run."""
        self._identity, self._synchronize, self._refusal = identity, synchronize, refusal
        self._winners: dict[str, bytes] = {}
        # Two threads' trials would slow each other.
        self._timing = threading.Lock()

    def choose(
        self, problem: str, candidates: Sequence[T], trial: Callable[[T], Callable[[], Any]], always: bool = False
    ) -> T:
        """With `always`, it tunes outside `tuning` too."""
        key = "tuned_" + hashlib.sha256(repr((problem, self._identity)).encode()).hexdigest()[:40]
        named = {repr(each).encode(): each for each in candidates}
        if self._winner(key) not in named and (always or _enabled.get()):
            with self._timing:
                if self._winner(key) not in named:
                    self._tune(key, named, trial)
        return named.get(self._winners.get(key, b""), candidates[0])

    def _winner(self, key: str) -> bytes | None:
        if key not in self._winners and (stored := disk_cache.read(key)) is not None:
            self._winners[key] = stored
        return self._winners.get(key)

    def _tune(self, key: str, named: dict[bytes, T], trial: Callable[[T], Callable[[], Any]]) -> None:
        times = {}
        for name, candidate in named.items():
            with contextlib.suppress(self._refusal, OutOfMemoryError):
                times[name] = seconds(trial(candidate), self._synchronize)
        if times:
            self._winners[key] = min(times, key=times.__getitem__)
            disk_cache.write(key, self._winners[key])
