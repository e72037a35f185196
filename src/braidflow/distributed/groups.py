"""Process groups. A group is only a list of ranks, so making one needs no communication."""

from __future__ import annotations

import enum
import operator
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from braidflow.core import world

__all__ = [
    "Backend",
    "GroupMember",
    "ProcessGroup",
    "destroy_process_group",
    "get_backend",
    "get_global_rank",
    "get_group_rank",
    "get_process_group_ranks",
    "get_rank",
    "get_world_size",
    "group",
    "init_process_group",
    "is_available",
    "is_gloo_available",
    "is_initialized",
    "is_mpi_available",
    "is_nccl_available",
    "new_group",
]


class Backend(str, enum.Enum):
    """Three names for one transport, which is MPI."""

    GLOO = "gloo"
    NCCL = "nccl"
    MPI = "mpi"

    def __str__(self) -> str:
        return self.value


class ProcessGroup:
    def __init__(self, ranks: Sequence[int], backend: Backend = Backend.MPI, timeout: float | None = None) -> None:
        self.ranks, self.backend, self.timeout = tuple(ranks), backend, timeout

    def rank(self) -> int:
        return self.ranks.index(world.rank())

    def size(self) -> int:
        return len(self.ranks)

    def __repr__(self) -> str:
        return f"ProcessGroup(ranks={list(self.ranks)})"


class _World(ProcessGroup):
    """Its size changes while a world is imagined."""

    def __init__(self) -> None:
        self.backend, self.timeout = Backend.MPI, None

    @property
    def ranks(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(range(world.size()))


class GroupMember:
    WORLD: ProcessGroup = _World()
    # What `new_group` gives to the ranks outside it.
    NON_GROUP_MEMBER = -100


class group:
    WORLD = GroupMember.WORLD


_is_initialized = False


def resolve(group: Any) -> ProcessGroup | None:
    """The group that an argument stands for, or None if this rank is outside it."""
    if group is None:
        return GroupMember.WORLD
    if isinstance(group, ProcessGroup):
        return group
    if type(group) is int and group == GroupMember.NON_GROUP_MEMBER:
        return None
    raise TypeError(f"group must be None or come from new_group(), but got {group!r}")


def _joined(name: str, group: Any) -> ProcessGroup:
    if (found := resolve(group)) is None:
        raise ValueError(f"{name}: rank {world.rank()} is not in this group")
    return found


def _backend(name: str, given: str | None) -> Backend:
    if given is None:
        return GroupMember.WORLD.backend
    try:
        # PyTorch also takes one a device, as in "cpu:gloo,cuda:nccl".
        return [Backend(part.rpartition(":")[2]) for part in str(given).lower().split(",")][0]
    except ValueError:
        raise ValueError(f"{name}: there is no backend {given!r}; use 'gloo', 'nccl' or 'mpi'") from None


def _seconds(name: str, timeout: timedelta | None) -> float | None:
    if timeout is None:
        return GroupMember.WORLD.timeout
    if not isinstance(timeout, timedelta):
        raise TypeError(f"{name}: timeout must be a datetime.timedelta, but got {timeout!r}")
    if timeout.total_seconds() <= 0:
        raise ValueError(f"{name}: timeout must be positive, but got {timeout!r}")
    return timeout.total_seconds()


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: Any = None,
    group_name: str = "",
    pg_options: Any = None,
    device_id: Any = None,
) -> None:
    """Checks the arguments against the job. MPI has already joined the ranks, so `init_method` is not contacted."""
    global _is_initialized
    name = "init_process_group"
    if _is_initialized:
        raise ValueError("trying to initialize the default process group twice!")
    if store is not None or pg_options is not None:
        raise NotImplementedError(f"{name}: MPI joins the ranks, so there is no store and no pg_options")
    world.check_variables()
    if world_size not in (-1, world.size()) or rank not in (-1, world.rank()):
        raise RuntimeError(
            f"{name}: got rank={rank} and world_size={world_size}, but for MPI this is rank {world.rank()} of "
            f"{world.size()}. {world.HOW_TO_START}"
        )
    GroupMember.WORLD.backend, GroupMember.WORLD.timeout = _backend(name, backend), _seconds(name, timeout)
    _is_initialized = True


def destroy_process_group(group: Any = None) -> None:
    """Queued collectives still complete, and the ranks stay joined until they exit."""
    global _is_initialized
    if resolve(group) is GroupMember.WORLD:
        GroupMember.WORLD.backend, GroupMember.WORLD.timeout, _is_initialized = Backend.MPI, None, False


def new_group(
    ranks: Sequence[int] | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: Any = None,
) -> Any:
    if pg_options is not None:
        raise NotImplementedError("new_group: there are no pg_options")
    members = sorted(map(operator.index, range(world.size()) if ranks is None else ranks))
    if len(set(members)) != len(members) or any(not 0 <= each < world.size() for each in members):
        raise ValueError(f"new_group: ranks must be distinct and from 0 to {world.size() - 1}, but got {members}")
    made = ProcessGroup(members, _backend("new_group", backend), _seconds("new_group", timeout))
    return made if world.rank() in members else GroupMember.NON_GROUP_MEMBER


def is_initialized() -> bool:
    return _is_initialized


def is_available() -> bool:
    return True


is_gloo_available = is_mpi_available = is_available


def is_nccl_available() -> bool:
    """Scripts take this to mean that there is a GPU."""
    return False


def get_rank(group: Any = None) -> int:
    return -1 if (found := resolve(group)) is None else found.rank()


def get_world_size(group: Any = None) -> int:
    return -1 if (found := resolve(group)) is None else found.size()


def get_backend(group: Any = None) -> Backend:
    return _joined("get_backend", group).backend


def get_process_group_ranks(group: Any) -> list[int]:
    return list(_joined("get_process_group_ranks", group).ranks)


def get_group_rank(group: Any, global_rank: int) -> int:
    ranks = _joined("get_group_rank", group).ranks
    return ranks.index(member("get_group_rank", ranks, global_rank, None))


def get_global_rank(group: Any, group_rank: int) -> int:
    return member("get_global_rank", _joined("get_global_rank", group).ranks, None, group_rank)


def member(name: str, ranks: Sequence[int], rank: int | None, position: int | None, default: int | None = None) -> int:
    """The rank that a call names, either as the job numbers it or by its position in the group."""
    if position is not None:
        if rank is not None:
            raise ValueError(f"{name}: give a global rank or a group rank, not both ({rank} and {position})")
        if not 0 <= operator.index(position) < len(ranks):
            raise ValueError(f"{name}: there is no group rank {position} in a group of {len(ranks)}")
        return ranks[position]
    if (rank := default if rank is None else operator.index(rank)) is None:
        raise ValueError(f"{name}: give the other rank, as src or dst")
    if rank not in ranks:
        raise ValueError(f"{name}: rank {rank} is not in the group, which has the ranks {list(ranks)}")
    return rank
