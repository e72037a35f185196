"""An accelerator's counterpart of the native plan. The device's queue is asynchronous, so the caller enqueues.

Only while odb is in use does a call go through the VM: see `ordering`.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from braidflow import _native
from braidflow._native import Handle, Kind, new_tensor
from braidflow.backends.gpu import ordering
from braidflow.backends.gpu.replay import Extent, Replay
from braidflow.backends.gpu.steps import Operands, make_step
from braidflow.backends.gpu.timing import Part, timeline_of
from braidflow.runtime import debugging, faults

if TYPE_CHECKING:
    from braidflow.backends.gpu.driver import Driver

_TENSORS = (Kind.READ, Kind.UPDATE, Kind.OVERWRITE)
_NUMBERS = {Kind.INTEGER: int, Kind.BOOL: int, Kind.FLOAT: float}


class DevicePlan:
    """Operands are numbered inputs first, then outputs, then temporaries."""

    def __init__(
        self, driver: Driver, name: str, inputs: Any, outputs: Any, temporaries: Any, launches: Any, summary: Any
    ) -> None:
        self._driver, self._name = driver, name
        self._inputs, self._outputs, self._temporaries = inputs, outputs, temporaries
        self._steps = [make_step(driver, *launch) for launch in launches]
        self._parts, self._is_graph = [Part(name, None, range(len(self._steps)), summary)], False
        self._replay: Replay | None = None

    def divide(self, parts: Sequence[tuple[Any, ...]]) -> None:
        self._parts, self._is_graph, first = [], True, 0
        for name, site, count, *summary in parts:
            self._parts.append(Part(name, site, range(first, first := first + count), summary))

    def run(self, arguments: tuple[Any, ...]) -> Any:
        """None, with nothing queued, if an input has another layout, or a graph's inputs overlap."""
        driver, storages, addends = self._driver, list[Any](), list[Any]()
        # A tuner's trial has no tensors, and must run at once.
        is_ordered = ordering.is_needed() and bool(self._inputs or self._outputs) and bool(self._parts)
        if is_ordered:
            # So the VM's queue keeps no memory from being reused, unless it is paused.
            ordering.rest()
        for (kind, layout, itemsize, span), argument in zip(self._inputs, arguments, strict=True):
            if kind not in _TENSORS:
                storages.append(None)
                addends.append(_NUMBERS[kind](argument) if kind in _NUMBERS else 0)
                continue
            if not isinstance(argument, Handle) or argument._layout is not layout:
                return None
            storages.append(storage := argument._storage)
            addends.append(start := argument._offset * itemsize)
            if layout.meta.device is driver.device:
                if getattr(storage, "driver", None) is not driver:
                    storage.wait(False)
                if storage.token is not None and not is_ordered:
                    storage.settle(kind is not Kind.READ)
            if span and not 0 <= start <= storage.nbytes - span:
                raise RuntimeError(f"{self._name}: a tensor reaches outside its storage")
        if self._is_graph and self._writes_overlap(storages, addends):
            return None
        made = [driver.allocate(size, self._name, layout) for layout, size in self._outputs]
        buffers = [getattr(each, "buffer", None) for each in (*storages, *made)]
        operands = Operands(buffers, addends + [0] * len(made))
        if is_ordered:
            self._submit(operands, storages, made)
        else:
            self._run_directly(operands)
            if debugging.breakpoints and not ordering.bypasses_vm():
                debugging.check_breakpoint(self._name)
        results = [new_tensor(storage, layout) for storage, (layout, _) in zip(made, self._outputs)]
        return results[0] if len(results) == 1 else tuple(results)

    def _allocate(self, size: int) -> Any:
        return self._driver.allocate(size, self._name, None).buffer

    def _add_temporaries(self, operands: Operands) -> None:
        operands.buffers.extend(map(self._allocate, self._temporaries))
        operands.addends.extend([0] * len(self._temporaries))

    def _submit(self, operands: Operands, storages: Sequence[Any], made: Sequence[Any]) -> None:
        def launch(index: int) -> ordering.Report:
            report = self._launch(operands, index)
            return ordering.PASSED if report is None else self._read_report(report)

        self._add_temporaries(operands)
        used = [
            (storage, Kind.UPDATE if kind is Kind.OVERWRITE and span != storage.nbytes else kind)
            for (kind, layout, _, span), storage in zip(self._inputs, storages)
            if kind in _TENSORS and layout.meta.device is self._driver.device
        ]
        ordering.submit(self._name, ordering.Call(self._driver, self._parts, self._steps, launch), used, made)

    def _run_directly(self, operands: Operands) -> None:
        if (timeline := timeline_of(self._driver)) is not None:
            self._add_temporaries(operands)
            site = _native.call_site()
            for part in self._parts:
                with timeline.queueing(part, site):
                    self._enqueue(operands, part.steps)
            return
        # For gdb to stop at.
        _native.range_push(self._name)
        try:
            if self._replay is None or not self._replay.run(operands, self._check):
                self._add_temporaries(operands)
                self._enqueue(operands, range(len(self._steps)))
        finally:
            _native.range_pop()
        # Not before one plain run, in which the libraries set themselves up.
        if self._replay is None and self._is_graph and self._driver.records:
            self._replay = self._new_replay()

    def _enqueue(self, operands: Operands, steps: range) -> None:
        for index in steps:
            if (report := self._launch(operands, index)) is not None:
                self._check(index, report)

    def _launch(self, operands: Operands, index: int) -> Any:
        """Gives the buffer in which the step reports a failed check, if it has checks."""
        step = self._steps[index]
        report = self._driver.constant_buffer(np.zeros(3, np.int64)) if step.failures else None
        step.enqueue(operands, self._allocate, report)
        return report

    def _new_replay(self) -> Replay | None:
        """None if a kernel copies its arguments from the host, which a recording would not do again."""
        if any(getattr(step.kernel, "spills", False) for step in self._steps):
            return None
        extents = [
            Extent(slot, span, True, kind is not Kind.READ)
            for slot, (kind, layout, _, span) in enumerate(self._inputs)
            if span and layout.meta.device is self._driver.device
        ]
        extents += [
            Extent(slot, size, False, True) for slot, (_, size) in enumerate(self._outputs, len(self._inputs)) if size
        ]
        return Replay(self._driver, self._name, self._steps, extents, self._temporaries)

    def _read_report(self, report: Any) -> ordering.Report:
        """A kernel that checks its data is waited for, so that nothing runs on what it has refused."""
        self._driver.read(report, found := np.empty(3, np.int64), 0)
        return found.tolist()

    def _check(self, index: int, report: Any) -> None:
        number, value, bound = self._read_report(report)
        if number:
            self._driver.write(report, np.zeros(3, np.int64))
            op, site, *_ = next(part for part in self._parts if index in part.steps)
            kind, message = self._steps[index].failures[number - 1]
            if kind == FloatingPointError.__name__:
                return None if ordering.bypasses_vm() else _native.stop_here(message, op)
            faults.raise_fault(op, kind, message, value, bound, site or _native.call_site())

    def _writes_overlap(self, storages: Sequence[Any], starts: Sequence[Any]) -> bool:
        extents: dict[int, list[tuple[int, int, bool]]] = {}
        for (kind, _, _, span), storage, start in zip(self._inputs, storages, starts):
            if span:
                extents.setdefault(id(storage), []).append((start, start + span, kind is not Kind.READ))
        pairs = (pair for shared in extents.values() for pair in itertools.combinations(shared, 2))
        return any((one[2] or other[2]) and max(one[0], other[0]) < min(one[1], other[1]) for one, other in pairs)
