"""Host instructions: Python work that the VM orders with kernels, by the storages that each reads and writes."""

from __future__ import annotations

import collections
import os
import threading
from collections.abc import Callable, Sequence

from braidflow import _native
from braidflow._native import Executor, Storage
from braidflow.runtime import faults, threads

_THREAD_NAME = "flow-host"

Work = Callable[[], object]


class _Stream:
    def __init__(self) -> None:
        # The storages are held until the work is done, so that their memory is not reused under it.
        self.queue: collections.deque[tuple[Work, Work | None, list[Storage]]] = collections.deque()
        self.lock = threading.Lock()
        self.started = False

    def start(self) -> None:
        if not self.started:
            threading.Thread(target=self.serve, name=_THREAD_NAME, daemon=True).start()
            self.started = True

    def serve(self) -> None:
        _native.name_thread(_THREAD_NAME)
        while True:
            self.run_next(_native.begin_host())

    def run_next(self, inputs_are_good: bool) -> None:
        work, instead, _storages = self.queue.popleft()
        kind, message = None, ""
        try:
            if inputs_are_good:
                work()
            elif instead is not None:
                instead()
        except BaseException as error:
            kind, message = faults.worded(error)
        _native.end_host(kind, message)


_stream = _Stream()


def submit(
    name: str,
    work: Work,
    read: Sequence[Storage] = (),
    updated: Sequence[Storage] = (),
    created: Sequence[Storage] = (),
    instead: Work | None = None,
) -> None:
    """Queues `work` for the host thread. It may use `Storage.bytes()` of the listed storages, and must run no op.

    An exception that it raises spoils the storages that it writes, and is raised again where they are read. If an
    input carries an error, the outputs inherit it, and `instead` runs in place of `work`.
    """
    storages = [*read, *updated, *created]
    shared = any(storage.shared for storage in storages)
    _native.wait_for_room()
    with _stream.lock:
        _stream.start()
        # No call lies between the two steps, so Ctrl-C cannot leave this queue out of step with the VM's.
        _stream.queue += [(work, instead, storages)]
        try:
            _native.submit_host(name, read, updated, created)
        except TypeError:
            _stream.queue.pop()
            raise
    if shared:
        _native.drain()
    elif threads.executor is Executor.CALLER:
        _native.wait_for_rest()


def mark() -> Storage:
    """Waiting for it waits for the host work queued so far, and raises none of that work's errors."""
    storage = Storage.allocate(1, "mark", None)
    submit("mark", lambda: None, created=[storage])
    return storage


def _refuse_inherited() -> None:
    raise RuntimeError("this was queued before the fork, and runs only in the parent")


def _restart() -> None:
    """A fork made while the VM was paused leaves the child with the parent's queue."""
    global _stream
    inherited, _stream = _stream.queue, _Stream()
    _stream.queue += [(_refuse_inherited, None, storages) for *_, storages in inherited]
    if inherited:
        _stream.start()


os.register_at_fork(after_in_child=_restart)
