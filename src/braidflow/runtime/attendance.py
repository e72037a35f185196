"""Waiting for other ranks, and ending the job with the right names when they will not come."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

from braidflow.core import settings, world
from braidflow.runtime import job, mailbox, mpi, sites

_ROLL_CALL_SECONDS = 2


class Call(NamedTuple):
    """One rank's call of an operation that involves others."""

    name: str
    ranks: Sequence[int]
    signature: str
    site: sites.Site
    timeout: float | None = None

    @property
    def identity(self) -> tuple[str, str, int, int]:
        """What all of its ranks must agree on."""
        return self.name, self.signature, len(self.ranks), hash(tuple(sorted(self.ranks)))

    def __str__(self) -> str:
        among = "" if len(self.ranks) == world.size() else f" among {job.listed(self.ranks)}"
        return f"{self.name}({self.signature}){among} at {self.site}"


# What each thread of this rank is waiting in.
_waits: dict[int, Call] = {}
_departed: set[int] = set()
_answers: dict[int, list[Call]] = {}


def _answer_if_left(rank: int, _: None) -> None:
    if job.has_left():
        mailbox.send([rank], "I have left", None)


mailbox.handlers.update(
    {
        "have you left?": _answer_if_left,
        "I have left": lambda rank, _: _departed.add(rank),
        "where are you?": lambda rank, _: mailbox.send([rank], "I wait in", list(_waits.copy().values())),
        "I wait in": _answers.__setitem__,
    }
)


def _give_up(call: Call, timeout: float) -> NoReturn:
    others = [rank for rank in call.ranks if rank != world.rank()]
    mailbox.send(others, "where are you?", None)
    deadline = time.monotonic() + _ROLL_CALL_SECONDS
    mpi.poll(lambda: (mailbox.collect(), time.monotonic() > deadline or all(map(_answers.__contains__, others)))[1])
    absent = [rank for rank in others if all(each.identity != call.identity for each in _answers.get(rank, ()))]
    states: dict[str, list[int]] = {f"waits in {call}": [world.rank()]}
    for rank in others:
        waits = " and ".join(f"waits in {each}" for each in _answers.get(rank, ())) or "is in no collective"
        states.setdefault(waits if rank in _answers else "does not answer", []).append(rank)
    job.end(
        f"{call.name} timed out after {timeout:g} s"
        + (f": {job.listed(absent)} did not come." if absent else ".")
        + "".join(f"\n  {job.listed(ranks)}: {state}" for state, ranks in states.items())
        + f"\nIf a rank is only slow, raise {settings.COLLECTIVE_TIMEOUT.name} or init_process_group's timeout."
    )


def wait(call: Call, is_done: Callable[[], object], check: Callable[[], None]) -> None:
    """`check` runs once a second, and may end the job before the deadline does."""

    def every_second(waited: float) -> None:
        check()
        if waited > (timeout := call.timeout or job.default_timeout()):
            _give_up(call, timeout)

    _waits[threading.get_ident()] = call
    try:
        mpi.poll(is_done, every_second)
    finally:
        del _waits[threading.get_ident()]


def receive_any(
    call: Call, senders: Sequence[int], subject: Hashable, check: Callable[[], None] = lambda: None
) -> tuple[int, Any]:
    """The next message from one of these ranks, and which it was."""

    def ready() -> list[int]:
        return [rank for rank in senders if mailbox.waiting(rank, subject)]

    def has_come() -> bool:
        mailbox.collect()
        # A rank's farewell arrives after all that it sent before, so it is looked at first.
        all_left = _departed.issuperset(senders)
        if not (found := ready()) and all_left:
            job.end(f"{job.listed(senders)} exited while rank {world.rank()} waits in {call}.")
        return bool(found)

    def inquire() -> None:
        check()
        mailbox.send(senders, "have you left?", None)

    if not ready():
        wait(call, has_come, inquire)
    sender = ready()[0]
    return sender, mailbox.take(sender, subject)


def receive(call: Call, sender: int, subject: Hashable, check: Callable[[], None] = lambda: None) -> Any:
    return receive_any(call, [sender], subject, check)[1]
