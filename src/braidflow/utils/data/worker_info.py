"""Lets a dataset find out which loader worker it runs in."""

from __future__ import annotations

from typing import Any, NamedTuple

__all__ = ["get_worker_info"]


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    seed: int
    # This worker's own copy.
    dataset: Any


current: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """None outside a loader's worker process."""
    return current
