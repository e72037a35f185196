"""What the rest of the package needs to know of odb: whether it watches, and how to say why the VM is held."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from braidflow import _native
from braidflow._native import Gate
from braidflow.runtime import sites

BREAKPOINT, NAN, INFINITY = "breakpoint", "NaN", "infinity"
_SCHEDULER, _WORKER = Gate.SCHEDULER, Gate.WORKER
RESTARTS = {Gate.SCHEDULER: "flow.odb.restart_vm_scheduler()", Gate.WORKER: "flow.odb.restart_vm_worker()"}

# The ops that have a breakpoint, and the values (NAN, INFINITY) for which new plans check their results.
breakpoints: set[str] = set()
watched: set[str] = set()


class Stop(NamedTuple):
    """Why the VM stopped itself. `cause` is "breakpoint", "NaN" or "infinity"."""

    cause: str
    op: str
    file: str
    line: int

    def __str__(self) -> str:
        event = (
            f"at the breakpoint on {self.op}"
            if self.cause == BREAKPOINT
            else f"because {self.op} produced {self.cause}"
        )
        return f"the VM stopped {event} (submitted at {sites.Site(self.file, self.line)})"


def is_paused() -> bool:
    return _native.is_closed(_SCHEDULER) or _native.is_closed(_WORKER)


def is_active() -> bool:
    return bool(breakpoints or watched) or is_paused()


def last_stop() -> Stop | None:
    found = _native.last_stop()
    return None if found is None else Stop(found[0], found[1], *sites.resolve(found[2]))


def raise_paused(purpose: str | None) -> NoReturn:
    restarts = " and ".join(call for gate, call in RESTARTS.items() if _native.is_closed(gate))
    state = last_stop() or "this thread has paused the VM"
    is_fused = isinstance(state, Stop) and state.cause != BREAKPOINT and "+" in state.op
    advice = " To learn which of these fused ops it was, and its line, set BRAIDFLOW_SKIP_PASSES=fusion." * is_fused
    raise RuntimeError(
        f"{state if purpose is None else f'{purpose}, but {state}'}. Call {restarts} to go on, or flow.odb.step() to "
        f"run one instruction; flow.odb.pending() lists them.{advice}"
    )


def check_breakpoint(op: str) -> None:
    """An op that runs on the calling thread, or as other ops, stops the VM ahead of whatever follows."""
    if op in breakpoints:
        _native.stop_here(BREAKPOINT, op)


def check_values(op: str, results: Sequence[np.ndarray]) -> None:
    for cause, test in ((NAN, np.isnan), (INFINITY, np.isinf)):
        if cause in watched and any(test(result).any() for result in results):
            _native.stop_here(cause, op)


def release() -> None:
    """At exit nobody is left to restart the VM, so queued work runs to its end."""
    if not is_active():
        return
    _native.wait_for_rest()
    if _native.has_news():
        print(f"braidflow: {last_stop()}", file=sys.stderr)
    breakpoints.clear()
    watched.clear()
    _native.set_breakpoints(breakpoints)
    _native.set_watching(False)
    for gate in Gate:
        _native.open_gate(gate)
