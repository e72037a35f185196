"""This process's place among the ranks of its job. It comes from the launcher's variables, and needs no MPI."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

HOW_TO_START = "Start the ranks with `braidflow launch -n N script.py`, mpiexec or braidflow.multiprocessing.spawn."
# Holds the id of the rank's own process: its children inherit the launcher's variables, but are no ranks.
OWNER_VARIABLE = "BRAIDFLOW_RANK_PROCESS"

# Rank and size. mpiexec comes before Slurm, as it may run inside one of Slurm's steps.
_LAUNCHERS = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


def _number(*names: str, default: int) -> int:
    for name in names:
        if text := os.environ.get(name, "").strip():
            if not text.isdecimal():
                raise ValueError(f"{name}={text!r} is not valid: it must be a whole number")
            return int(text)
    return default


_names = next((pair for pair in _LAUNCHERS if all(name in os.environ for name in pair)), ())
_rank, _size = _number(*_names[:1], default=0), _number(*_names[1:], default=1)
_local_rank, _node_count = 0, 1
if _size > 1:
    _local_rank = _number("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID", default=_rank)
    _local_size = _number("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", default=0)
    _node_count = -(-_size // _local_size) if _local_size else _number("SLURM_STEP_NUM_NODES", default=1)
is_imagined = False


class OnlyImagined(RuntimeError):
    """An imagined world has no values to send or to save."""


def refuse_if_imagined(name: str) -> None:
    if is_imagined:
        raise OnlyImagined(f"{name}: there are no values while planning")


def rank() -> int:
    return _rank


def size() -> int:
    return _size


def local_rank() -> int:
    return _local_rank


def node_count() -> int:
    return _node_count


def set_node_count(count: int) -> None:
    """The variables give only an estimate where machines hold different numbers of ranks."""
    global _node_count
    _node_count = count


def check_variables() -> None:
    """A launcher that knows nothing of MPI would leave each process to train alone."""
    if (claimed := _number("WORLD_SIZE", default=_size)) != _size:
        raise RuntimeError(
            f"WORLD_SIZE is {claimed}, but for MPI this is rank {_rank} of {_size}. {HOW_TO_START} "
            "If the variable is left over, unset it."
        )


@contextlib.contextmanager
def imagined(count: int) -> Iterator[None]:
    """A world of `count` ranks, for planning. Its placements are all of type meta, so nothing runs."""
    global _rank, _size, is_imagined
    outer, (_rank, _size, is_imagined) = (_rank, _size, is_imagined), (0, count, True)
    try:
        yield
    finally:
        _rank, _size, is_imagined = outer
