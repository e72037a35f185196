"""The one gateway to other ranks. Nothing moves before they have agreed on what they are doing.

There are two lanes, each in program order: the host thread's for tensors, and the calling thread's for small values.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from braidflow._native import Storage
from braidflow.core import world
from braidflow.runtime import attendance, host, job, mailbox, sites
from braidflow.runtime.attendance import Call
from braidflow.runtime.channel import Channel

# Handshakes go up and down a tree of the ranks. With few ranks it is a star.
_FAN_OUT = 32

Storages = Sequence[Storage]

_numbers = itertools.count(1)


def _call(name: str, ranks: Sequence[int], signature: str = "", timeout: float | None = None) -> Call:
    if len(ranks) > 1:
        job.require(name)
    return Call(name, ranks, signature, sites.call_site(), timeout)


def _relatives(order: Sequence[int]) -> tuple[int | None, Sequence[int]]:
    """This rank's parent and children in the tree."""
    position = order.index(world.rank())
    first = position * _FAN_OUT + 1
    return order[(position - 1) // _FAN_OUT] if position else None, order[first : first + _FAN_OUT]


def _disagreement(calls: dict[int, str]) -> RuntimeError:
    callers: dict[str, list[int]] = {}
    for rank, call in sorted(calls.items()):
        callers.setdefault(call, []).append(rank)
    lines = "".join(f"\n  {job.listed(ranks)}: {call}" for call, ranks in callers.items())
    return RuntimeError(f"{job.DISAGREEMENT}:{lines}\nAll ranks must make the same calls in the same order.")


def _descend(call: Call, lane: str, order: Sequence[int], message: Callable[[], Any]) -> Any:
    parent, children = _relatives(order)
    found = message() if parent is None else attendance.receive(call, parent, (lane, "down"))
    if children:
        mailbox.send(children, (lane, "down"), found)
    return found


def _agree(call: Call, lane: str, value: Any, conclude: Callable[[dict[int, Any]], Any]) -> Any:
    """The handshake. The lowest rank concludes from every rank's value, and all get its conclusion."""
    order, identity, own = sorted(call.ranks), call.identity, str(call)
    parent, children = _relatives(order)
    reports = {world.rank(): (identity, own, value)}
    for child in children:
        reports |= attendance.receive(call, child, (lane, "up"))
    if parent is not None:
        mailbox.send([parent], (lane, "up"), reports)

    def verdict() -> tuple[Any, ...]:
        if any(report[0] != identity for report in reports.values()):
            return None, None, _disagreement({rank: report[1] for rank, report in reports.items()})
        return identity, own, conclude({rank: report[2] for rank, report in reports.items()})

    return _accepted(call, identity, order[0], *_descend(call, lane, order, verdict))


def _accepted(call: Call, identity: Any, root: int, root_identity: Any, root_call: str, value: Any) -> Any:
    if root_identity != identity:
        raise value if root_identity is None else _disagreement({root: root_call, world.rank(): str(call)})
    return value


def _spoiled(ranks: Sequence[int]) -> RuntimeError:
    return RuntimeError(f"the input of {job.listed(ranks)} carries the error of an earlier op, which is raised there")


def _handshake(call: Call, is_good: bool) -> Channel:
    if len(call.ranks) == 1:
        return Channel(call)
    number, bad = _agree(
        call, "host", is_good, lambda goods: (next(_numbers), [rank for rank, good in goods.items() if not good])
    )
    # A rank with a bad input keeps the error that says what went wrong.
    if bad and is_good:
        raise _spoiled(bad)
    return Channel(call, number)


def _queue(
    name: str, work: Callable[[bool], object], read: Storages, updated: Storages, created: Storages
) -> Callable[[], bool]:
    """Runs `work` also after an earlier error, and tells it whether its inputs are good."""
    done = threading.Event()

    def run(is_good: bool) -> None:
        try:
            work(is_good)
        finally:
            done.set()

    host.submit(name, lambda: run(True), read, updated, created, instead=lambda: run(False))
    return done.is_set


def submit(
    name: str,
    ranks: Sequence[int],
    signature: str,
    work: Callable[[Channel], None],
    read: Storages = (),
    updated: Storages = (),
    created: Storages = (),
    timeout: float | None = None,
) -> Callable[[], bool]:
    """Queues a collective of `ranks`, which must all give the same name and signature.

    The result tells whether it is over.
    """
    call = _call(name, ranks, signature, timeout)

    def run(is_good: bool) -> None:
        channel = _handshake(call, is_good)
        try:
            if is_good:
                work(channel)
        except BaseException as error:
            channel.report(error)
            raise

    return _queue(name, run, read, updated, created)


def share(name: str, ranks: Sequence[int], value: Any) -> list[Any]:
    """Each rank's small Python value. It runs on the calling thread, and does not wait for queued collectives."""
    if len(ranks) == 1 or world.is_imagined:
        return [value] * len(ranks)
    values = _agree(_call(name, ranks, "shared"), "caller", value, dict)
    return [values[rank] for rank in ranks]


def announce(name: str, ranks: Sequence[int], value: Any) -> Any:
    """The first rank's small Python value, as `share` would give it. That rank does not wait."""
    if len(ranks) == 1 or world.is_imagined:
        return value
    call = _call(name, ranks, "announced")
    identity = call.identity
    return _accepted(call, identity, ranks[0], *_descend(call, "caller", ranks, lambda: (identity, str(call), value)))


def submit_send(
    name: str, receiver: int, subject: Hashable, value: Callable[[], Any], read: Storages, token: Storage
) -> Callable[[], bool]:
    """Queues a message to another rank. It is buffered, so it holds up nothing until that rank asks for it."""
    site = _call(name, [world.rank(), receiver]).site

    def run(is_good: bool) -> None:
        mailbox.send([receiver], ("message", subject), (site, is_good, value() if is_good else None))

    return _queue(name, run, read, (), [token])


def has_messages(senders: Sequence[int], subject: Hashable, count: int) -> bool:
    return sum(mailbox.waiting(rank, ("message", subject)) for rank in senders) >= count


def submit_receive(
    call: Call,
    subject: Hashable,
    accept: Callable[[int, sites.Site, Any], None],
    updated: Storages,
    token: Storage,
) -> Callable[[], bool]:
    """Queues the wait for a message from any other of the call's ranks. `accept` gets its sender, line and value."""
    job.require(call.name)
    senders = [rank for rank in call.ranks if rank != world.rank()]

    def run(is_good: bool) -> None:
        sender, (site, was_good, value) = attendance.receive_any(call, senders, ("message", subject))
        if not was_good:
            raise _spoiled([sender])
        if is_good:
            accept(sender, site, value)

    return _queue(call.name, run, (), updated, [token])
