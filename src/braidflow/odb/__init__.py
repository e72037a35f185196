"""Pause, step and inspect the VM. docs/debugging.md walks through it.

While the VM is paused, ops can still be submitted and nothing runs inline. On the thread that paused it, a read or a
full queue that would wait raises a RuntimeError; other threads wait.
"""

from __future__ import annotations

import difflib
import operator
from typing import NamedTuple

from braidflow import _native
from braidflow._native import Gate
from braidflow.core import op as ops
from braidflow.runtime import debugging, sites, tracebacks
from braidflow.runtime.debugging import Stop

__all__ = [
    "Instruction",
    "Stop",
    "break_on",
    "breakpoints",
    "clear_breakpoints",
    "pending",
    "restart_vm_scheduler",
    "restart_vm_worker",
    "step",
    "stop_on_nan",
    "stop_vm_scheduler",
    "stop_vm_worker",
    "wait",
]

# Functions whose op goes by another name.
_OP_NAMES = {
    **{f"conv{rank}d": "convolution" for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": "transposed_convolution" for rank in (1, 2, 3)},
    **{f"max_pool{rank}d": "max_pool" for rank in (1, 2, 3)},
    **dict.fromkeys(["mm", "bmm"], "matmul"),
    "div": "true_divide",
    "clone": "copy",
}


class Instruction(NamedTuple):
    """An unfinished instruction. Ids rise in program order."""

    id: int
    op: str
    shapes: tuple[tuple[int, ...], ...]
    output_shapes: tuple[tuple[int, ...], ...]
    # The unfinished instructions that write what it uses, or use what it writes.
    waits_for: tuple[int, ...]
    # "running", "queued", "scheduler stopped" or "worker stopped".
    state: str
    file: str
    line: int

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(str(list(shape)) for shape in each) for each in (self.shapes, self.output_shapes))
        after = ", ".join(f"#{number}" for number in self.waits_for)
        call = f"{self.op}({inputs}){outputs and ' -> '}{outputs}"
        return f"#{self.id} {call}: {self.state}{after and ', waits for '}{after} ({sites.Site(self.file, self.line)})"


class _Listing(list[Instruction]):
    def __repr__(self) -> str:
        return "[" + ",\n ".join(map(repr, self)) + "]"


def stop_vm_scheduler() -> None:
    """Holds every op submitted from now on. It returns once the earlier ones have run."""
    _native.close_gate(Gate.SCHEDULER)
    _native.wait_for_rest()


def restart_vm_scheduler() -> None:
    _native.open_gate(Gate.SCHEDULER)


def stop_vm_worker() -> None:
    """Holds every op that has not begun. It returns once the running one has ended."""
    _native.close_gate(Gate.WORKER)
    _native.wait_for_rest()


def restart_vm_worker() -> None:
    """Also goes on after a breakpoint or a NaN."""
    if debugging.watched and not _native.is_watching():
        stop_on_nan(False)
    _native.open_gate(Gate.WORKER)


def pending() -> list[Instruction]:
    """The unfinished instructions, in program order."""
    listing = _Listing()
    writers: dict[int, list[int]] = {}
    readers: dict[int, list[int]] = {}
    for number, op, inputs, outputs, site, running, accesses in _native.unfinished():
        earlier = {each for storage, _ in accesses for each in writers.get(storage, ())}
        earlier |= {each for storage, writes in accesses if writes for each in readers.get(storage, ())}
        for storage, writes in accesses:
            if writes:
                writers[storage], readers[storage] = [number], []
            else:
                readers.setdefault(storage, []).append(number)
        held = [f"{gate.name.lower()} stopped" for gate in Gate if number > _native.gate_limit(gate)]
        state = "running" if running else held[0] if held else "queued"
        shapes = tuple(map(tuple, inputs)), tuple(map(tuple, outputs))
        listing.append(Instruction(number, op, *shapes, tuple(sorted(earlier)), state, *sites.resolve(site)))
    return listing


def step(n: int = 1) -> list[Instruction]:
    """Runs the next `n` instructions of the paused VM, and returns them when they are done.

    There are fewer if the queue is shorter, or if one of them produces a NaN that `stop_on_nan` watches for.
    """
    if operator.index(n) < 0:
        raise ValueError(f"step: n must not be negative, but got {n}")
    _native.wait_for_rest()
    if not any(map(_native.is_closed, Gate)):
        raise RuntimeError("step: the VM is running; call flow.odb.stop_vm_scheduler() or stop_vm_worker() first")
    chosen = pending()[:n]
    _native.admit(len(chosen))
    _native.wait_for_rest()
    left = {fields[0] for fields in _native.unfinished()}
    return _Listing(each._replace(state="done", waits_for=()) for each in chosen if each.id not in left)


def wait() -> Stop | None:
    """Waits until all is done or held, and returns why the VM stopped itself, if it did."""
    _native.wait_for_rest()
    return debugging.last_stop()


def _op_name(name: str) -> str:
    name = _OP_NAMES.get(name, name)
    if name not in ops.REGISTRY:
        near = difflib.get_close_matches(str(name), [*ops.REGISTRY, *_OP_NAMES])
        hint = f"did you mean {' or '.join(map(repr, near))}? " if near else ""
        raise ValueError(f"there is no op named {name!r}; {hint}pending() and the profiler show the names of ops")
    if ops.REGISTRY[name].geometry is not None:
        raise ValueError(f"{name} makes a view, which runs no instruction; break on an op that uses the view")
    return name


def break_on(*names: str) -> None:
    """Stops the worker ahead of each instruction of these ops."""
    debugging.breakpoints.update([_op_name(name) for name in names])
    _native.set_breakpoints(debugging.breakpoints)


def clear_breakpoints(*names: str) -> None:
    """Removes the breakpoints on these ops, or all. A VM that has stopped stays so until it is restarted."""
    debugging.breakpoints.difference_update([_op_name(name) for name in names] or list(debugging.breakpoints))
    _native.set_breakpoints(debugging.breakpoints)


def breakpoints() -> list[str]:
    return sorted(debugging.breakpoints)


def stop_on_nan(enabled: bool = True, *, infinity: bool = True) -> None:
    """Stops the worker after the first op, submitted from now on, whose result holds NaN or infinity.

    The next read or `synchronize` raises a RuntimeError that names its line. The watch ends with that find. Programs
    that use infinities on purpose, as attention masks do, pass `infinity=False`.
    """
    debugging.watched.clear()
    if enabled:
        debugging.watched.update([debugging.NAN, debugging.INFINITY] if infinity else [debugging.NAN])
    # The checks are part of the plans.
    ops.forget_plans()
    _native.set_watching(bool(enabled))


tracebacks.guard(globals())
