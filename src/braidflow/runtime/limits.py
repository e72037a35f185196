"""What the machine and its container allow this process."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

_ranks_on_machine = _ranks_on_cores = 1


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's control groups and their ancestors, for both cgroup versions."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / level for level in (relative, *relative.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The positive numbers in whichever files exist: `max` and -1 mean no limit."""
    words = (word for name in names if (folder / name).exists() for word in (folder / name).read_text().split())
    return [int(word) for word in words if word.isdigit()]


def share(machine: int, cores: int) -> None:
    """Notes how many ranks are on this machine, and how many of them may run on this one's cores."""
    global _ranks_on_machine, _ranks_on_cores
    _ranks_on_machine, _ranks_on_cores = machine, cores


def is_shared() -> bool:
    return _ranks_on_machine > 1


def usable_cores(root: Path = Path("/")) -> int:
    return _cores(root, 1, 1)


def own_cores(root: Path = Path("/")) -> int:
    """This rank's share, which is 0 if there are more ranks than cores."""
    return _cores(root, _ranks_on_cores, _ranks_on_machine)


def _cores(root: Path, sharing_affinity: int, sharing_quota: int) -> int:
    cores = len(os.sched_getaffinity(0)) // sharing_affinity
    for folder in _control_groups("cpu", root):
        quota_and_period = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota_and_period) == 2:
            cores = min(cores, math.ceil(quota_and_period[0] / quota_and_period[1]) // sharing_quota)
    return cores


def usable_memory(root: Path = Path("/")) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _control_groups("memory", root):
        limits += _numbers(folder, "memory.max", "memory.limit_in_bytes")
    return min(limits)
