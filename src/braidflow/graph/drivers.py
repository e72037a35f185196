"""The four compile modes: who calls the planner for each rank, and how the plan gets there.

Every rank of the job takes part. Whatever fails on one of them raises on all.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from braidflow.core import settings, world
from braidflow.graph import encoding
from braidflow.graph.fingerprint import describe, fingerprints
from braidflow.graph.global_plan import GlobalPlan, Planner
from braidflow.graph.ir import Computation
from braidflow.runtime import communicator

T = TypeVar("T")

_SETTING = settings.LAZY_COMPILE_MODE
_MOST_THREADS = 8


def _together(name: str, work: Callable[[], T], summary: Callable[[T], Any] = lambda _: None) -> tuple[T, list[Any]]:
    """This rank's result, and each rank's summary of its own."""
    # Graphs are numbered by each process, so their names may differ.
    subject, ranks = "compiling a graph", range(world.size())
    try:
        result = work()
        own = summary(result)
    except Exception as error:
        communicator.share(subject, ranks, (f"{type(error).__name__}: {error}", None))
        raise
    answers = communicator.share(subject, ranks, (None, own))
    for rank, (failure, _) in enumerate(answers):
        if failure is not None:
            raise RuntimeError(f"{name}: compiling failed on rank {rank}: {failure}")
    return result, [each for _, each in answers]


def _check_agreement(name: str, logical: Computation) -> str:
    """Returns the mode."""
    (mode, own), answers = _together(
        name,
        lambda: (_SETTING.get() or _SETTING.default, fingerprints(logical) if world.size() > 1 else [b""]),
        lambda found: (found[0], found[1][-1]),
    )
    for rank, (other, _) in enumerate(answers):
        if other != answers[0][0]:
            raise RuntimeError(
                f"{name}: the ranks disagree on {_SETTING.name}: rank 0 has {answers[0][0]}, but rank {rank} has "
                f"{other}; give every rank the same"
            )
    differing = [rank for rank, answer in enumerate(answers) if answer != answers[0]]
    if not differing:
        return mode
    pair = 0, differing[0]
    is_shown = world.rank() in pair
    _, lists = _together(name, lambda: own if is_shown else None, lambda found: found)
    position = next(at for at, (first, second) in enumerate(zip(lists[0], lists[pair[1]])) if first != second)
    _, lines = _together(name, lambda: is_shown and describe(logical, position), lambda line: line)
    raise RuntimeError(
        f"{name}: the ranks compiled different graphs ({len(differing)} of {world.size()} unlike rank 0's). "
        f"The first difference is at op {position}:\n"
        + "".join(f"  rank {rank}: {lines[rank]}\n" for rank in pair)
        + "Every rank must run the same ops with the same numbers and constants; "
        "pass what differs by rank as a split tensor."
    )


def _encoded(planner: Planner, rank: int) -> bytes:
    return encoding.encode(planner(rank))


def in_turn(planner: Planner, ranks: Sequence[int]) -> list[bytes]:
    return [_encoded(planner, rank) for rank in ranks]


def in_threads(planner: Planner, ranks: Sequence[int]) -> list[bytes]:
    def work(rank: int) -> bytes:
        try:
            return _encoded(planner, rank)
        except encoding.Unsendable:
            raise
        except Exception as error:
            raise RuntimeError(
                f"the thread that planned for rank {rank} failed with {type(error).__name__}: {error}; "
                f"set {_SETTING.name}=rank_per_iter to plan without threads"
            ) from error

    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1), "braidflow-planner") as pool:
        return list(pool.map(work, ranks))


def _from_first_rank(name: str, mode: str, planner: Planner) -> bytes:
    ranks, subject = range(world.size()), "sending a plan"
    make = in_threads if mode == "rank_per_thread" else in_turn
    plans, _ = _together(name, lambda: _suggesting(lambda: make(planner, ranks)) if world.rank() == 0 else [])
    if mode == "naive":
        return communicator.announce(subject, ranks, plans)[world.rank()]
    if world.rank():
        return communicator.announce(subject, [0, world.rank()], None)
    for rank in ranks[1:]:
        communicator.announce(subject, [0, rank], plans[rank])
    return plans[0]


def _suggesting(work: Callable[[], T]) -> T:
    try:
        return work()
    except encoding.Unsendable as error:
        raise encoding.Unsendable(
            f"{error}; leave {_SETTING.name} at its default, {_SETTING.default}, which sends no plan"
        ) from None


def compile_on_every_rank(name: str, logical: Computation, planner: Planner) -> GlobalPlan:
    mode = _check_agreement(name, logical)
    if mode == "rank_per_process":
        return _together(name, lambda: GlobalPlan(name, logical, planner(world.rank())))[0]
    received = _from_first_rank(name, mode, planner)
    return _together(name, lambda: GlobalPlan(name, logical, _suggesting(lambda: encoding.decode(received))))[0]
