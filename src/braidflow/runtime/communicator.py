"""The one gateway to MPI."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from braidflow._native import Storage
from braidflow.core import world
from braidflow.runtime import host


@functools.cache
def _mpi() -> Any:
    from mpi4py import MPI

    return MPI


def _finish(requests: list[Any]) -> None:
    while not _mpi().Request.Testall(requests):
        time.sleep(1e-4)


class Channel:
    """What the ranks of one collective can do together, on the host thread. Arrays are contiguous."""

    DISAGREEMENT = "the ranks disagree"

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = ranks

    def exchange(self, sends: Sequence[tuple[int, np.ndarray]], receives: Sequence[tuple[int, np.ndarray]]) -> None:
        """Each pair is another rank and an array."""
        if sends or receives:
            everyone = _mpi().COMM_WORLD
            requests = [everyone.Irecv(array.reshape(-1).view(np.uint8), other, 0) for other, array in receives]
            _finish(requests + [everyone.Isend(array.reshape(-1).view(np.uint8), other, 0) for other, array in sends])

    def all_reduce(self, source: np.ndarray, result: np.ndarray, combine: Any = np.add, average: bool = False) -> None:
        """Every rank gets the same sum, of any dtype. For bool it is the logical or."""
        parts = {other: source if other == world.rank() else np.empty_like(source) for other in self.ranks}
        others = [other for other in self.ranks if other != world.rank()]
        self.exchange([(other, source) for other in others], [(other, parts[other]) for other in others])
        total = functools.reduce(combine, parts.values())
        result[...] = total / len(parts) if average else total

    def broadcast(self, array: np.ndarray, root: int) -> None:
        if world.rank() == root:
            self.exchange([(other, array) for other in self.ranks if other != root], [])
        else:
            self.exchange([], [(root, array)])

    def share(self, value: Any) -> list[Any]:
        return _share(self.ranks, value, 2)

    def gather(self, value: Any, root: int) -> list[Any]:
        return self.share(value) * (world.rank() == root)

    def scatter(self, values: Sequence[Any], root: int) -> Any:
        return self.share(values)[self.ranks.index(root)][self.ranks.index(world.rank())]


def submit(
    name: str,
    ranks: Sequence[int],
    signature: str,
    work: Callable[[Channel], None],
    read: Sequence[Storage] = (),
    updated: Sequence[Storage] = (),
    created: Sequence[Storage] = (),
    timeout: float | None = None,
) -> Callable[[], bool]:
    """Queues a collective of `ranks`, which must all give the same name and signature."""
    done: list[Any] = []
    host.submit(name, lambda: done.extend([_share(ranks, None, 2), work(Channel(ranks))]), read, updated, created)
    return lambda: bool(done)


def share(name: str, ranks: Sequence[int], value: Any) -> list[Any]:
    """Each rank's small Python value. It runs on the calling thread, and does not wait for queued collectives."""
    return _share(ranks, value, 1)


def _share(ranks: Sequence[int], value: Any, tag: int) -> list[Any]:
    if len(ranks) == 1:
        return [value]
    everyone = _mpi().COMM_WORLD
    requests = [everyone.isend(value, other, tag) for other in ranks]
    found = []
    for other in ranks:
        while not everyone.iprobe(other, tag):
            time.sleep(1e-4)
        found.append(everyone.recv(None, other, tag))
    _finish(requests)
    return found


def announce(name: str, ranks: Sequence[int], value: Any) -> Any:
    """The first rank's small Python value, as `share` would give it."""
    return share(name, ranks, value)[0]
