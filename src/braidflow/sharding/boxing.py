"""Boxing: the steps that take a tensor from one distribution to another, and the messages of each."""

from __future__ import annotations

import enum
import functools
import math
from typing import Any, NamedTuple

from braidflow.core.meta import TensorMeta
from braidflow.core.placement import Distribution
from braidflow.core.sbp import broadcast, partial_sum
from braidflow.sharding.bounds import Box, box, overlap, sizes


class Kind(enum.Enum):
    # Each rank cuts its own piece, pads it with zeros, or copies it between the CPU and an accelerator.
    LOCAL = "local"
    ALL_REDUCE = "all_reduce"
    # Pieces go from rank to rank: all-gather, all-to-all, reduce-scatter, and moves between placements.
    EXCHANGE = "exchange"


class Step(NamedTuple):
    kind: Kind
    source: TensorMeta
    target: TensorMeta

    def __repr__(self) -> str:
        old, new = _sides(self)
        ends = [f"({', '.join(map(str, each.sbp))})" for each in (old, new)]
        return f"{ends[0]} to {ends[1]}" + ("" if old.placement is new.placement else f" on {new.placement}")


class Route(NamedTuple):
    """One rank's part in a step. What it receives is added up in this order."""

    group: tuple[int, ...]
    sends: list[tuple[int, Box]]
    receives: list[tuple[int, Box]]


def _sides(step: Step) -> tuple[Any, Any]:
    return step.source.device, step.target.device


def _is_local(old: Distribution, new: Distribution, ndim: int) -> bool:
    for before, after, count in zip(old.sbp, new.sbp, old.placement.shape):
        if count > 1 and before is not after and before is not broadcast and after is not partial_sum:
            return False
    # Nested cuts line up only as far as their first axes agree.
    return all(
        one == other for dim in range(ndim) for one, other in zip(old.axes_splitting(dim), new.axes_splitting(dim))
    )


@functools.lru_cache(maxsize=4096)
def steps(source: TensorMeta, new: Distribution) -> tuple[Step, ...]:
    old: Any = source.device
    target = source.on(new)
    if old is new:
        return ()
    if old.type != new.type and "meta" not in (old.type, new.type):
        # Messages pass through the CPU anyway, so pieces leave an accelerator first and reach one last.
        if old.type != "cpu":
            staged = source.on(old.of_type("cpu"))
            return Step(Kind.LOCAL, source, staged), *steps(staged, new)
        if (host := new.of_type("cpu")).placement is old.placement:
            return *steps(source, host), Step(Kind.LOCAL, source.on(host), target)
    if old.placement is not new.placement:
        return (Step(Kind.EXCHANGE, source, target),)
    if _is_local(old, new, source.ndim):
        return (Step(Kind.LOCAL, source, target),)
    summed = old.having([broadcast if pair == (partial_sum, broadcast) else pair[0] for pair in zip(old.sbp, new.sbp)])
    if summed is old:
        return (Step(Kind.EXCHANGE, source, target),)
    kind = Kind.LOCAL if _is_local(old, summed, source.ndim) else Kind.ALL_REDUCE
    return Step(kind, source, source.on(summed)), *steps(source.on(summed), new)


def _touched(old: Distribution, new: Distribution) -> list[int]:
    """The axes along which data moves, for two meshes of one shape."""

    def cuts(where: Distribution, axis: int) -> Any:
        dim = where.sbp[axis].dim
        return where.sbp[axis], dim is None or [each for each in where.axes_splitting(dim) if each <= axis]

    return [axis for axis in range(len(old.sbp)) if cuts(old, axis) != cuts(new, axis)]


@functools.lru_cache(maxsize=256)
def _correspond(old: Any, new: Any) -> bool:
    """Whether each rank of one placement has one counterpart in the other."""
    return old is new or (old.shape == new.shape and set(old.flat).isdisjoint(new.flat))


def is_aligned(step: Step) -> bool:
    """Whether ranks with the same coordinates stand for each other on the step's two sides."""
    return _correspond(*(each.placement for each in _sides(step)))


def group(step: Step, rank: int) -> tuple[int, ...]:
    """The ranks that take this step together."""
    old, new = _sides(step)
    if not _correspond(old.placement, new.placement):
        return tuple(sorted({*old.placement.flat, *new.placement.flat}))
    own, axes = old.placement.coordinates(rank) or new.placement.coordinates(rank), _touched(old, new)
    return tuple(sorted({*old.placement.line(own, axes), *new.placement.line(own, axes)}))


def _serves(old: Distribution, new: Distribution, sender: int, receiver: int) -> bool:
    """Of equal copies one is sent, the nearest. Of a partial sum's ranks, one gets each piece."""
    source, target = old.placement, new.placement
    here, there = source.coordinates(sender), target.coordinates(receiver)
    if here is None or there is None:
        return False
    aligned = _correspond(source, target)
    nearest: Any = there if aligned else source.coordinates(receiver)
    nearest = nearest or source.coordinates(source.flat[receiver % len(source.flat)])
    if any(each is broadcast and at != near for each, at, near in zip(old.sbp, here, nearest)):
        return False
    return all(
        at == (here[axis] if aligned and old.sbp[axis] is not broadcast else 0)
        for axis, at in enumerate(there)
        if new.sbp[axis] is partial_sum
    )


@functools.lru_cache(maxsize=1024)
def route(step: Step, rank: int) -> Route:
    ranks, (old, new) = group(step, rank), _sides(step)
    if step.kind is not Kind.EXCHANGE:
        return Route(ranks, [], [])

    def piece(sender: int, receiver: int) -> Box | None:
        if not _serves(old, new, sender, receiver):
            return None
        return overlap(box(step.source, sender), box(step.target, receiver))  # type: ignore[arg-type]

    return Route(
        ranks,
        [(other, sent) for other in ranks if (sent := piece(rank, other)) is not None],
        [(other, sent) for other in ranks if (sent := piece(other, rank)) is not None],
    )


def bytes_sent(step: Step, rank: int) -> int:
    """An all-reduce counts as a ring."""
    itemsize, own = step.source.dtype.itemsize, route(step, rank)
    if step.kind is Kind.ALL_REDUCE:
        size = math.prod(sizes(box(step.source, rank))) * itemsize  # type: ignore[arg-type]
        return 2 * size * (len(own.group) - 1) // len(own.group)
    return sum(math.prod(sizes(sent)) * itemsize for other, sent in own.sends if other != rank)
