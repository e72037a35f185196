"""Host instructions: Python work that the VM orders with kernels, by the storages that each reads and writes."""

from __future__ import annotations

import builtins
import collections
import os
import threading
from collections.abc import Callable, Sequence

from braidflow import _native
from braidflow._native import Storage
from braidflow.runtime.faults import call_site

_THREAD_NAME = "flow-host"


class _Stream:
    def __init__(self) -> None:
        # The storages are held until the work is done, so that their memory is not reused under it.
        self.queue: collections.deque[tuple[Callable[[], object], list[Storage]]] = collections.deque()
        self.lock = threading.Lock()
        self.started = False

    def serve(self) -> None:
        _native.name_thread(_THREAD_NAME)
        while True:
            self.run_next(_native.begin_host())

    def run_next(self, inputs_are_good: bool) -> None:
        work, _storages = self.queue.popleft()
        kind, message = None, ""
        try:
            if inputs_are_good:
                work()
        except BaseException as error:
            kind = type(error).__name__
            message = str(error).encode(errors="backslashreplace").decode()
            if getattr(builtins, kind, None) is not type(error) or isinstance(error, SystemExit | UnicodeError):
                kind, message = "RuntimeError", f"{kind}: {message}"
        _native.end_host(kind, message)


_stream = _Stream()


def submit(
    name: str,
    work: Callable[[], object],
    read: Sequence[Storage] = (),
    updated: Sequence[Storage] = (),
    created: Sequence[Storage] = (),
) -> None:
    """Queues `work` for the host thread. It may use `Storage.bytes()` of the listed storages, and must run no op.

    An exception that it raises spoils the storages that it writes, and is raised again where they are read.
    """
    storages = [*read, *updated, *created]
    shared = any(storage.shared for storage in storages)
    site = call_site()
    _native.wait_for_room()
    with _stream.lock:
        if not _stream.started:
            threading.Thread(target=_stream.serve, name=_THREAD_NAME, daemon=True).start()
            _stream.started = True
        # No call lies between the two steps, so Ctrl-C cannot leave this queue out of step with the VM's.
        _stream.queue += [(work, storages)]
        try:
            _native.submit_host(name, read, updated, created, site)
        except TypeError:
            _stream.queue.pop()
            raise
    if shared:
        _native.drain()


def _restart() -> None:
    global _stream
    _stream = _Stream()


os.register_at_fork(after_in_child=_restart)
