"""Records a graph's launches once, and then queues them all with one call.

A recording holds addresses, so it keeps its own arena. A tensor that keeps arriving at new addresses gets a fixed
place, and is copied in and out. Numbers, such as a learning rate, are read from a table that each call may rewrite.
"""

from __future__ import annotations

import collections
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from braidflow.backends.gpu.steps import KernelStep, LibraryStep, Operands

if TYPE_CHECKING:
    from braidflow.backends.gpu.driver import Driver

# One move may be a checkpoint being loaded, which is better answered by recording again.
_MOVES_BEFORE_STAGING = 2
# Past these, copying or recording would cost more than replaying saves.
_MOST_STAGED_BYTES, _MOST_RECORDINGS = 1 << 28, 32


class Extent(NamedTuple):
    """A tensor among a plan's inputs and outputs."""

    slot: int
    size: int
    is_input: bool
    is_written: bool


class _Recording(NamedTuple):
    # Each but the last ends with a kernel that checks its data: its queueing function, and its last step.
    segments: list[tuple[Callable[[], None], int]]
    operands: Operands
    # What the segments use, and must outlive them.
    kept: list[Any]
    addresses: dict[int, Any]
    fixed_numbers: bytes


class Replay:
    def __init__(
        self, driver: Driver, name: str, steps: Sequence[Any], extents: Sequence[Extent], temporaries: Sequence[int]
    ) -> None:
        self._driver, self._name, self._steps = driver, name, steps
        self._extents, self._temporaries = extents, temporaries
        # A library's numbers are fixed in the recording.
        self._tabled = [index for index, step in enumerate(steps) if step.numbers and isinstance(step, KernelStep)]
        self._table_slots, self._fixed_slots = (
            sorted({slot for step in steps if isinstance(step, kind) for slot in step.numbers})
            for kind in (KernelStep, LibraryStep)
        )
        self._moves = collections.Counter[int]()
        self._recording: _Recording | None = None
        self._count, self._lock, self._written_numbers = 0, threading.Lock(), ""
        driver.replays.add(self)

    def release(self) -> None:
        """Frees the arena, unless a call is using it. The next call records again."""
        if self._lock.acquire(blocking=False):
            self._recording, self._count = None, 0
            self._lock.release()

    def run(self, operands: Operands, check: Callable[[int, Any], None]) -> bool:
        """False, with nothing queued, if this plan is better launched step by step. `check(step, report)` may raise."""
        with self._lock:
            recording = self._fitting(operands)
            if recording is None:
                return False
            own, (table, report, *_) = recording.operands, recording.kept
            staged = [each for each in self._extents if each.slot not in recording.addresses]

            def place(among: Operands, slot: int) -> tuple[Any, int]:
                return among.buffers[slot], among.addends[slot]

            for slot, size, is_input, _ in staged:
                if is_input:
                    self._driver.copy(place(own, slot), place(operands, slot), size)
            self._write_numbers(table, own, operands)
            for queue, last in recording.segments:
                queue()
                if self._steps[last].failures:
                    check(last, report)
            for slot, size, _, is_written in staged:
                if is_written:
                    self._driver.copy(place(operands, slot), place(own, slot), size)
            return True

    def _write_numbers(self, table: Any, own: Operands, operands: Operands) -> None:
        numbers = repr([operands.addends[slot] for slot in self._table_slots])
        if self._tabled and numbers != self._written_numbers:
            for slot in self._table_slots:
                own.addends[slot] = operands.addends[slot]
            packed = b"".join([self._steps[index].packed(own) for index in self._tabled])
            self._driver.write(table, np.frombuffer(packed, np.uint8))
            self._written_numbers = numbers

    def _fitting(self, operands: Operands) -> _Recording | None:
        if self._count > _MOST_RECORDINGS:
            return None
        found = {
            slot: (self._driver.identity_of(operands.buffers[slot]), operands.addends[slot])
            for slot, *_ in self._extents
        }
        fixed_numbers = repr([operands.addends[slot] for slot in self._fixed_slots]).encode()
        if self._recording is not None:
            moved = [slot for slot, address in self._recording.addresses.items() if found[slot] != address]
            if not moved and fixed_numbers == self._recording.fixed_numbers:
                return self._recording
            self._moves.update(moved)
        staged = {each.slot: each.size for each in self._extents if self._moves[each.slot] >= _MOVES_BEFORE_STAGING}
        self._recording, self._count = None, self._count + 1
        if sum(staged.values()) > _MOST_STAGED_BYTES:
            self._count = _MOST_RECORDINGS + 1
        if self._count <= _MOST_RECORDINGS:
            addresses = {slot: address for slot, address in found.items() if slot not in staged}
            self._recording = self._record(operands, staged, addresses, fixed_numbers)
        return self._recording

    def _record(
        self, operands: Operands, staged: dict[int, int], addresses: dict[int, Any], fixed_numbers: bytes
    ) -> _Recording:
        driver, kept = self._driver, list[Any]()

        def allocate(size: int) -> Any:
            kept.append(driver.allocate(size, self._name, None).buffer)
            return kept[-1]

        *starts, end = itertools.accumulate((self._steps[index].packing.size for index in self._tabled), initial=0)
        table, report, places = allocate(end), allocate(24), dict(zip(self._tabled, starts))
        driver.write(report, np.zeros(3, np.int64))
        own = Operands(
            [*operands.buffers, *map(allocate, self._temporaries)], [*operands.addends, *[0] * len(self._temporaries)]
        )
        for slot, size in staged.items():
            own.buffers[slot], own.addends[slot] = allocate(size), 0

        def enqueue(first: int, stop: int) -> None:
            for index in range(first, stop):
                self._steps[index].enqueue(
                    own, allocate, report, table if index in places else None, places.get(index, 0)
                )

        stops = sorted({len(self._steps), *(index + 1 for index, step in enumerate(self._steps) if step.failures)})
        segments = [
            (driver.record(functools.partial(enqueue, first, stop)), stop - 1)
            for first, stop in itertools.pairwise([0, *stops])
        ]
        # The caller's tensors are known by their addresses alone, or they could never be freed.
        for slot in addresses:
            own.buffers[slot] = None
        self._written_numbers = ""
        return _Recording(segments, own, kept, addresses, fixed_numbers)
