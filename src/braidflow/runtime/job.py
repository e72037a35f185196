"""A rank's life in its job: it joins at import, leaves with the others, and ends them all when it fails."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from braidflow import _native
from braidflow.core import settings, world
from braidflow.runtime import hydra, limits, mailbox, mpi
from braidflow.runtime.mpi import Connection

DISAGREEMENT = "the ranks disagree"
_THREAD_NAME = "flow-mpi"
_IDLE_SECONDS, _BUSY_SECONDS = 0.05, 0.001

_owner = 0
_joined, _leaving, _finished = threading.Event(), threading.Event(), threading.Event()
_ending = threading.Lock()


def default_timeout() -> float:
    return settings.COLLECTIVE_TIMEOUT.get() or 1800


def has_left() -> bool:
    """Whether this rank's program has ended, and its collectives are done."""
    return _leaving.is_set()


def listed(ranks: Iterable[int]) -> str:
    """Such as "rank 1" or "ranks 0, 2-5"."""
    runs: list[list[int]] = []
    for rank in (ordered := sorted(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    words = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"rank {words}" if len(ordered) == 1 else f"ranks {words}"


def require(name: str) -> None:
    """Raises unless this process can reach the other ranks."""
    world.refuse_if_imagined(name)
    if _owner != os.getpid():
        raise RuntimeError(
            f"{name}: only rank {world.rank()}'s own process can communicate, and this is a child of it, such as a "
            "DataLoader worker. Call it in the main process."
        )
    if has_left():
        raise RuntimeError(f"{name}: rank {world.rank()} is exiting and has left the job")


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def end(reason: str) -> NoReturn:
    """Ends every rank."""
    _ending.acquire()
    _flush()
    with contextlib.suppress(OSError):
        os.write(2, f"braidflow: {reason}\nbraidflow: rank {world.rank()} ends the job.\n".encode(errors="replace"))
    hydra.dismiss_witness(failed=True)
    if Connection.api is not None:
        Connection.api.COMM_WORLD.Abort(1)
    os._exit(1)


def _meet_neighbours(api: Any) -> None:
    """Launchers bind ranks in many ways, so the ranks compare the cores that they have."""
    record = np.dtype([("host", "S64"), ("is_first", "?"), ("cores", "u1", 512)])
    cores = np.packbits(np.isin(np.arange(4096), list(os.sched_getaffinity(0))))
    own = np.array([(api.Get_processor_name().encode()[:64], world.local_rank() == 0, cores)], record)
    everyone = np.empty(world.size(), record)
    mpi.poll(Connection.data.Iallgather(own.view(np.uint8), everyone.view(np.uint8)).Test)
    neighbours = everyone[everyone["host"] == own["host"]]
    limits.share(len(neighbours), int((neighbours["cores"] & cores).any(axis=1).sum()))
    world.set_node_count(int(everyone["is_first"].sum()))


def _serve(api: Any) -> None:
    """MPI must be finalized by the thread that started it. In between, this answers for a rank that is busy."""
    _native.name_thread(_THREAD_NAME)
    try:
        mpi.start(api)
        found = api.COMM_WORLD.rank, api.COMM_WORLD.size
        if found != (world.rank(), world.size()):
            raise RuntimeError(
                f"the launcher made this rank {world.rank()} of {world.size()}, but for MPI it is rank {found[0]} of "
                f"{found[1]}. Use the mpiexec of the MPI that `braidflow doctor` shows, or srun's --mpi option."
            )
        mpi.connect()
        _meet_neighbours(api)
        _joined.set()
        while not has_left():
            _leaving.wait(_IDLE_SECONDS if mailbox.collect() else _BUSY_SECONDS)
        # There is no deadline: one rank may well work on long after the others.
        mpi.poll(mailbox.collect)
        barrier = Connection.control.Ibarrier()
        mpi.poll(lambda: (mailbox.collect(), barrier.Test())[1])
        if Connection.is_ours:
            api.Finalize()
    except Exception as error:
        end(f"rank {world.rank()}: {error}")
    _finished.set()


def join() -> None:
    """Waits for all ranks. Starting MPI takes them all, so a first collective of only some would be too late."""
    global _owner
    world.check_variables()
    if world.size() == 1 or os.environ.setdefault(world.OWNER_VARIABLE, str(os.getpid())) != str(os.getpid()):
        return
    api = mpi.load()
    _owner = os.getpid()
    hydra.post_witness()
    # Under `python -u`, `print` writes each of its pieces alone, and another rank's would come between them.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.write_through:
            stream.reconfigure(line_buffering=True, write_through=False)
    # Python joins other threads before it runs `atexit`, and they may be waiting for other ranks.
    threading._register_atexit(_end_if_raised)  # type: ignore[attr-defined]
    threading.Thread(target=_serve, args=(api,), name=_THREAD_NAME, daemon=True).start()
    began = time.monotonic()
    suspects: list[int] = []
    while not _joined.wait(1):
        if (ended := hydra.ended_ranks()) and ended == suspects:
            end(f"{listed(ended)} exited before importing braidflow, which every rank must do.")
        if time.monotonic() - began > default_timeout():
            end(f"not every rank has imported braidflow after {default_timeout():g} s.")
        suspects = ended


def _end_if_raised() -> None:
    error = getattr(sys, "last_value", None)
    if error is not None and _owner == os.getpid() and not hasattr(sys, "ps1"):
        end(f"rank {world.rank()} raised {type(error).__name__}: {error}".removesuffix(": "))


def _finish_collectives() -> None:
    """A disagreement fails the job even if no rank has read the result."""
    while True:
        try:
            return _native.synchronize()
        except Exception as error:
            if DISAGREEMENT in str(error):
                end(str(error))
            print(f"braidflow: rank {world.rank()} never read this {type(error).__name__}: {error}", file=sys.stderr)


def leave() -> None:
    if _owner != os.getpid():
        return
    # Another rank may yet end the job, and this one with it.
    _flush()
    try:
        _finish_collectives()
        _leaving.set()
        _finished.wait()
    except KeyboardInterrupt:
        end(f"rank {world.rank()} was interrupted.")
    hydra.dismiss_witness(failed=False)
