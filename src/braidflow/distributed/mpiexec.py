"""Finds the mpiexec that belongs to mpi4py's MPI, and words its command line."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from braidflow.core import world
from braidflow.runtime import mpi

# It runs in a child, so that this process stays free of MPI.
_PROBE = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
name, version = MPI.get_vendor()
print(name, ".".join(map(str, version)), mpi4py.__version__, sep="\\n")
print(next(line.split(None, 5)[5] for line in open("/proc/self/maps") if "/libmpi" in line), end="")
"""
# Scripts read these before they import braidflow.
_WITH_VARIABLES = """
export RANK=${OMPI_COMM_WORLD_RANK:-$PMI_RANK} WORLD_SIZE=${OMPI_COMM_WORLD_SIZE:-$PMI_SIZE}
export LOCAL_RANK=${OMPI_COMM_WORLD_LOCAL_RANK:-$MPI_LOCALRANKID}
export LOCAL_WORLD_SIZE=${OMPI_COMM_WORLD_LOCAL_SIZE:-$MPI_LOCALNRANKS}
exec "$@"
"""
_FORWARDED = ("BRAIDFLOW_", "ONEFLOW_", "MASTER_", "PYTHON", "PATH", "LD_LIBRARY_PATH")


class Installation(NamedTuple):
    vendor: str
    version: str
    mpi4py_version: str
    mpiexec: str


@functools.cache
def installation() -> Installation:
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if probe.returncode:
        raise ImportError(f"{mpi.MISSING} ({probe.stderr.strip().rpartition(os.linesep)[2]})")
    vendor, version, mpi4py_version, library = probe.stdout.splitlines()[-4:]
    # Debian keeps several MPIs in one folder, each with its own suffix. Another MPI's mpiexec starts lone processes.
    folders = os.pathsep.join([*(str(each / "bin") for each in Path(library).parents), os.environ.get("PATH", "")])
    names = ["mpiexec." + vendor.lower().replace(" ", ""), "mpiexec"]
    found = (shutil.which(name, path=folder) for folder in folders.split(os.pathsep) for name in names)
    if (mpiexec := next(filter(None, found), None)) is None:
        raise FileNotFoundError(f"there is no mpiexec beside {library} or on PATH; install that of {vendor}")
    return Installation(vendor, version, mpi4py_version, mpiexec)


def command(count: int, program: Sequence[str], hosts: Sequence[str] = (), per_host: int | None = None) -> list[str]:
    """A host may be "name:ranks". Otherwise the ranks are divided among the hosts, in runs."""
    if world.size() > 1:
        raise RuntimeError(f"this process is already rank {world.rank()} of {world.size()}, and cannot start a job")
    if count < 1:
        raise ValueError(f"the number of ranks must be at least 1, but got {count}")
    found = installation()
    shares = [count // len(hosts) + (index < count % len(hosts)) for index in range(len(hosts))]
    slots = ",".join(host if ":" in host else f"{host}:{share}" for host, share in zip(hosts, shares) if share)
    if found.vendor == "Open MPI":
        options = ["--oversubscribe", "--bind-to", "none", *(["--host", slots] if hosts else [])]
        options += ["--npernode", str(per_host)] if per_host and not hosts else []
        options += [word for name in os.environ if name.startswith(_FORWARDED) for word in ("-x", name)]
    else:
        options = ["-hosts", slots] if hosts else ["-ppn", str(per_host)] if per_host else []
    # mpiexec would take an argument ":" for the start of another program.
    if ":" in program:
        raise ValueError("mpiexec cannot pass on an argument that is just ':'; join it to its option with '='")
    return [found.mpiexec, *options, "-n", str(count), "/bin/sh", "-c", _WITH_VARIABLES, "braidflow", *program]
