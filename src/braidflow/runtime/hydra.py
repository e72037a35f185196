"""Makes up for MPICH's mpiexec, which names no rank that dies, takes `_exit(0)` for success, and waits for ever for a
rank that ends before it starts MPI. Other launchers see to these themselves, and under them this does nothing."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import subprocess
from pathlib import Path

from braidflow.core import world

# mpiexec notices a death when the rank's socket closes. This holds it open as its standard output, and so speaks first.
# The witnesses of the other ranks are then killed together with them, and say nothing.
_WITNESS = """
read -r word || echo "braidflow: rank $0 ended without warning: it was killed (out of memory?), crashed or called \
os._exit. Ending the job." >&2
[ "$word" = done ] || { sleep 0.1; echo "cmd=abort exitcode=1"; }
"""

_socket = int(os.environ.get("PMI_FD", -1)) if "MPI_LOCALNRANKS" in os.environ else -1
_witness: subprocess.Popen[bytes] | None = None
_pipe = -1


def post_witness() -> None:
    global _witness, _pipe
    if _socket >= 0:
        listening, _pipe = os.pipe()
        _witness = subprocess.Popen(["/bin/sh", "-c", _WITNESS, str(world.rank())], stdin=listening, stdout=_socket)
        os.close(listening)
        os.register_at_fork(after_in_child=_close_pipe)


def _close_pipe() -> None:
    global _pipe
    if _pipe >= 0:
        os.close(_pipe)
        _pipe = -1


def dismiss_witness(failed: bool) -> None:
    """After a failure, it ends the job without a word of its own."""
    if _witness is not None and _pipe >= 0:
        with contextlib.suppress(BrokenPipeError):
            os.write(_pipe, b"failed\n" if failed else b"done\n")
        _close_pipe()
        _witness.wait()


def ended_ranks() -> list[int]:
    """The ranks of this machine whose processes are gone, where a machine's ranks are consecutive."""
    if _socket < 0:
        return []
    with socket.socket(fileno=os.dup(_socket)) as link:
        starter, _, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    living = set()
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if int(parent) == starter and state != b"Z":
                living.add(folder)
    count, first = int(os.environ["MPI_LOCALNRANKS"]), world.rank() - world.local_rank()
    # None at all means that a container hides the starter's processes.
    if not 0 < len(living) < count:
        return []
    variables = set()
    for folder in living:
        with contextlib.suppress(OSError):
            variables |= set((folder / "environ").read_bytes().split(b"\0"))
    return [first + index for index in range(count) if b"MPI_LOCALRANKID=%d" % index not in variables]
