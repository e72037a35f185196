"""The MPI library: loading it, starting it, and waiting for it without spinning."""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Callable
from typing import Any

MISSING = "running on several ranks needs mpi4py and an MPI library: pip install 'braidflow[dist]'"
# MPI's counts are C ints, and its collectives allocate temporaries as large as the message.
CHUNK_BYTES = 1 << 28

_EAGER_SECONDS, _LONGEST_SLEEP, _PROGRESS_SECONDS = 5e-5, 2e-3, 1e-4


class Connection:
    """Filled in at the start. Communicators of our own keep us apart from a program that uses mpi4py itself."""

    api: Any = None
    control: Any = None
    data: Any = None
    is_ours = False


def load() -> Any:
    try:
        import mpi4py

        mpi4py.rc.initialize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(f"{MISSING} ({error})") from None
    return MPI


def start(api: Any) -> None:
    """Blocks until every rank has called it."""
    if not api.Is_initialized():
        # mpi4py's own call keeps the GIL, so nothing could answer Ctrl-C or notice that a rank never comes.
        provided = ctypes.c_int()
        ctypes.CDLL(api.__file__).MPI_Init_thread(None, None, api.THREAD_MULTIPLE, ctypes.byref(provided))
        api.COMM_WORLD.Set_errhandler(api.ERRORS_RETURN)
        Connection.is_ours = True
    Connection.api = api
    if api.Query_thread() != api.THREAD_MULTIPLE:
        raise RuntimeError("braidflow needs MPI_THREAD_MULTIPLE, but MPI was started or built without it")


def connect() -> None:
    for name in ("control", "data"):
        made, request = Connection.api.COMM_WORLD.Idup()
        poll(request.Test)
        setattr(Connection, name, made)


def poll(is_done: Callable[[], object], every_second: Callable[[float], None] | None = None) -> None:
    """MPI's own waits spin, and it makes progress only when called. `every_second` is told how long it has been."""
    began = active = time.monotonic()
    due, cpu = began + 1, time.thread_time()
    while not is_done():
        now = time.monotonic()
        # A test that worked this long has moved data, so more is about to come.
        if time.thread_time() - cpu > _PROGRESS_SECONDS:
            active = now
        if every_second is not None and now > due:
            every_second(now - began)
            due = now + 1
        if now - began < _EAGER_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min((now - active) / 16, _LONGEST_SLEEP))
        cpu = time.thread_time()
