"""This process's place in its job, under OneFlow's names. No call is needed before these."""

from __future__ import annotations

from braidflow.core import world
from braidflow.core.placement import placement

__all__ = ["all_device_placement", "get_local_rank", "get_node_size", "get_rank", "get_world_size"]


def get_rank() -> int:
    return world.rank()


def get_local_rank() -> int:
    """The rank's number among those on its machine."""
    return world.local_rank()


def get_world_size() -> int:
    return world.size()


def get_node_size() -> int:
    """How many machines the job runs on."""
    return world.node_count()


def all_device_placement(type: str) -> placement:
    return placement.all(type)
