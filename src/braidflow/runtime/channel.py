"""Moves the data of one collective, once its ranks have agreed on it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from braidflow.core import dtypes, world
from braidflow.runtime import attendance, job, mailbox, mpi
from braidflow.runtime.attendance import Call
from braidflow.runtime.mpi import Connection

# Every MPI has at least this many tags.
_TAGS = 32767
# Fits a core's second cache, beside as much of another array.
_BLOCK_BYTES = 1 << 18
_FAILED = "my part failed"

_failures: dict[tuple[int, int], str] = {}
mailbox.handlers[_FAILED] = lambda _, notice: _failures.__setitem__(*notice)


@functools.cache
def _communicator(members: tuple[int, ...]) -> Any:
    """Making one blocks, but only just after the handshake, when all its ranks are here."""
    if len(members) == world.size():
        return Connection.data
    return Connection.data.Create_group(Connection.data.group.Incl(members))


def _flat(array: np.ndarray) -> np.ndarray:
    assert array.flags.c_contiguous, "a flat copy would take the data in place of the array"
    return array.reshape(-1)


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    data = _flat(array).view(np.uint8)
    return (data[start : start + mpi.CHUNK_BYTES] for start in range(0, data.size, mpi.CHUNK_BYTES))


class Channel:
    """What the ranks of one collective can do together, on the host thread. Arrays are contiguous."""

    def __init__(self, call: Call, number: int = 0) -> None:
        self.ranks, self._call = call.ranks, call
        self._members = tuple(sorted(call.ranks))
        self._others = [rank for rank in call.ranks if rank != world.rank()]
        # The lowest rank numbers its collectives, so what a failed one left in flight matches no later one.
        self._key, self._tag = (self._members[0], number), number % _TAGS

    def report(self, error: BaseException) -> None:
        """Tells the others of an error in this rank's part, in case they are waiting for its data."""
        if self._others:
            reason = f"rank {world.rank()} failed in the midst of {self._call}: {type(error).__name__}: {error}"
            mailbox.send(self._others, _FAILED, (self._key, reason))

    def _check(self) -> None:
        if self._key in _failures:
            job.end(_failures[self._key])

    def _finish(self, requests: list[Any]) -> None:
        attendance.wait(self._call, lambda: Connection.api.Request.Testall(requests), self._check)

    def exchange(self, sends: Sequence[tuple[int, np.ndarray]], receives: Sequence[tuple[int, np.ndarray]]) -> None:
        """Each pair is another rank and an array."""
        if sends or receives:
            link, tag = Connection.data, self._tag
            requests = [link.Irecv(chunk, other, tag) for other, array in receives for chunk in _chunks(array)]
            requests += [link.Isend(chunk, other, tag) for other, array in sends for chunk in _chunks(array)]
            self._finish(requests)

    def broadcast(self, array: np.ndarray, root: int) -> None:
        for chunk in _chunks(array) if self._others else ():
            self._finish([_communicator(self._members).Ibcast(chunk, self._members.index(root))])

    def all_reduce(self, source: np.ndarray, result: np.ndarray, combine: Any = np.add, average: bool = False) -> None:
        """Every rank gets the same sum, or other ufunc, of any dtype. For bool a sum is the logical or.

        The result may be the source itself.
        """
        wide = dtypes.arithmetic_type(dtypes.from_numpy(source.dtype)).numpy
        source, result, step = _flat(source), _flat(result), mpi.CHUNK_BYTES // np.dtype(wide).itemsize
        for start in range(0, source.size, step):
            part, place = source[start : start + step], result[start : start + step]
            total = place if place.dtype == wide else np.empty(place.shape, wide)
            if total.ctypes.data != part.ctypes.data:
                total[...] = part
            if self._others and combine is np.add and total.dtype.kind == "f" and not average:
                self._finish([_communicator(self._members).Iallreduce(Connection.api.IN_PLACE, total)])
            elif self._others:
                self._combine(total, combine, average)
            with np.errstate(all="ignore"):
                if total is not place:
                    place[...] = total

    def _combine(self, total: np.ndarray, combine: Any, average: bool) -> None:
        """Each rank combines a share. MPI's own maximum may drop a NaN, and its narrow sums may saturate.

        An average is divided while each block is in the cache, where MPI's sum would need another pass.
        """
        shares = dict(zip(self.ranks, np.array_split(total, len(self.ranks))))
        own = shares.pop(world.rank())
        arrived = [(other, np.empty_like(own)) for other in self._others]
        self.exchange(list(shares.items()), arrived)
        with np.errstate(all="ignore"):
            for start in range(0, own.size, step := _BLOCK_BYTES // own.itemsize):
                block = own[start : start + step]
                for _, part in arrived:
                    combine(block, part[start : start + step], out=block)
                if average:
                    block /= len(self.ranks)
        self.exchange(list(zip(self._others, itertools.repeat(own))), list(shares.items()))

    def _receive(self, sender: int) -> Any:
        return attendance.receive(self._call, sender, self._key, self._check)

    def gather(self, value: Any, root: int) -> list[Any]:
        """Each rank's Python value at the root, and an empty list elsewhere."""
        if world.rank() != root:
            mailbox.send([root], self._key, value)
            return []
        return [value if rank == root else self._receive(rank) for rank in self.ranks]

    def scatter(self, values: Sequence[Any], root: int) -> Any:
        """This rank's one of the root's Python values."""
        if world.rank() != root:
            return self._receive(root)
        # Ranks that get the same object share one message's memory.
        for _, pairs in itertools.groupby(zip(self.ranks, values), lambda pair: id(pair[1])):
            ranks, same = zip(*pairs)
            if others := [rank for rank in ranks if rank != root]:
                mailbox.send(others, self._key, same[0])
        return values[self.ranks.index(root)]

    def share(self, value: Any) -> list[Any]:
        """Each rank's Python value."""
        root = self._members[0]
        return self.scatter([self.gather(value, root)] * len(self.ranks), root)
