"""The loader's side of its worker processes: starts them, hands out tasks, collects replies and ends them."""

from __future__ import annotations

import collections
import contextlib
import math
import multiprocessing
import os
import signal
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from typing import Any, NoReturn

from braidflow.utils.data import channel, worker
from braidflow.utils.data.fetching import Source
from braidflow.utils.data.worker import Failure, Notice

_HEALTH_CHECK_SECONDS = 0.25
# How long workers get to finish a batch and clean up, before they are killed.
_GRACE_SECONDS = 2.0


class Pool:
    """Each worker replies in the order of its tasks, so `_pending`, the workers in order of submission, says it all."""

    def __init__(
        self,
        source: Source,
        count: int,
        base_seed: int,
        initialize: Callable[[int], object] | None,
        context: Any,
        timeout: float,
    ) -> None:
        self._pending: collections.deque[int] = collections.deque()
        self._timeout = timeout
        self._ends: list[socket.socket] = []
        self._processes: list[Any] = []
        self.stop = weakref.finalize(self, _stop, os.getpid(), self._ends, self._processes)
        context = context or multiprocessing.get_context(multiprocessing.get_start_method(allow_none=True) or "fork")
        for index in range(count):
            own_end, worker_end = channel.pair()
            self._ends.append(own_end)
            with worker_end:
                arguments = (worker_end, source, index, count, base_seed, initialize)
                process = context.Process(target=worker.main, args=arguments, name=f"flow-loader-{index}", daemon=True)
                process.start()
            self._processes.append(process)

    def start_epoch(self, tasks: Iterator[Any], prefetch: int) -> None:
        while self._pending:
            self._take(in_order=False, discard=True)
        self._tasks = tasks
        workers = range(len(self._ends))
        for index in workers:
            self._send(index, Notice.NEW_EPOCH)
        for index in [*workers] * min(prefetch, channel.MOST_UNREAD):
            self._submit(index)

    def next_batch(self, in_order: bool) -> Any:
        """Raises StopIteration at the end of the epoch."""
        if not self.stop.alive:
            raise RuntimeError("this DataLoader iterator's workers were stopped after an error; make a new one")
        while self._pending:
            index, reply = self._take(in_order)
            if reply is not Notice.EXHAUSTED:
                self._submit(index)
                return reply.reraise() if isinstance(reply, Failure) else reply
        raise StopIteration

    def _submit(self, index: int) -> None:
        if (keys := next(self._tasks, Notice.EXHAUSTED)) is not Notice.EXHAUSTED:
            self._send(index, keys)
            self._pending.append(index)

    def _send(self, index: int, message: Any) -> None:
        # A worker that has died is reported when its reply is due.
        with contextlib.suppress(channel.Closed):
            channel.send(self._ends[index], message)

    def _take(self, in_order: bool, discard: bool = False) -> tuple[int, Any]:
        """A worker and its reply: to the oldest task, or to whichever is ready."""
        index = self._await([self._pending[0]] if in_order else list(dict.fromkeys(self._pending)))
        self._pending.remove(index)
        try:
            reply = channel.receive(self._ends[index], discard)
        except channel.Closed:
            self._report_death(index)
        except BaseException:
            # The reply may or may not have been read, so later ones could be taken for the wrong tasks.
            self.stop()
            raise
        if isinstance(reply, Failure) and reply.fatal:
            self.stop()
            reply.reraise()
        return index, reply

    def _await(self, candidates: list[int]) -> int:
        deadline = time.monotonic() + (self._timeout or math.inf)
        ends = [self._ends[index] for index in candidates]
        while not (ready := wait(ends, min(deadline - time.monotonic(), _HEALTH_CHECK_SECONDS))):
            for index, process in enumerate(self._processes):
                if not process.is_alive():
                    self._report_death(index)
            if time.monotonic() >= deadline:
                late = " and ".join(map(self._name, candidates))
                for index in candidates:
                    self._processes[index].kill()
                self.stop()
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds, waiting for {late}")
        return next(index for index, end in zip(candidates, ends) if end in ready)

    def _name(self, index: int) -> str:
        return f"worker {index} (pid {self._processes[index].pid})"

    def _report_death(self, index: int) -> NoReturn:
        name, process = self._name(index), self._processes[index]
        self.stop()
        code = process.exitcode
        cause = (
            f"with exit code {code}" if code is None or code >= 0 else f"on signal {-code} ({signal.strsignal(-code)})"
        )
        raise RuntimeError(f"DataLoader {name} exited unexpectedly {cause}; num_workers=0 may show why") from None


def _stop(owner: int, ends: list[socket.socket], processes: list[Any]) -> None:
    # A process forked later has a copy of the pool, but no say over its workers.
    if os.getpid() != owner:
        return
    for end in ends:
        # Closing would not be noticed, as forked processes hold this end too.
        end.shutdown(socket.SHUT_RDWR)
        # For the same reason, unread batches are released by hand.
        with end, contextlib.suppress(channel.Closed, OSError):
            while True:
                channel.receive(end, discard=True)
    deadline = time.monotonic() + _GRACE_SECONDS
    try:
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
    finally:
        for process in processes:
            process.kill()
            process.join()
