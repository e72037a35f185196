"""A computation made ready to run: native segments, with the ops that have no kernel between them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from braidflow._native import Kind
from braidflow.backends.cpu.program import native_input
from braidflow.graph.ir import Computation, Value
from braidflow.graph.linking import link
from braidflow.graph.lowering import Task, lower
from braidflow.graph.placement import Buffer, Place
from braidflow.ops.copying import COPY
from braidflow.runtime import debugging
from braidflow.tensor import Tensor
from braidflow.tensor.execution import execute

# From the tensors and numbers so far to those that it adds; or None, if it refuses their layouts.
Stage = Callable[[tuple[Any, ...]], Any]


def _buffers(tasks: Sequence[Task]) -> dict[Buffer, None]:
    return {each.buffer: None for task in tasks for each in task.operands if type(each) is Place}


class Plan:
    """It is re-entrant: each call has its own arena, which the allocator hands on to the next."""

    def __init__(self, name: str, computation: Computation) -> None:
        self.name, self.computation = name, computation
        self._watched, self._watching = set(debugging.watched), {}  # type: ignore[var-annotated]
        tasks, outputs = lower(computation)
        used = [*_buffers(tasks)]
        constants = [each.source for each in used if each.source and each.source.constant is not None]
        self._constants = tuple([each.constant for each in constants])
        positions = {value: slot for slot, value in enumerate([*computation.inputs, *constants])}
        self._slots: dict[Any, int] = {each: positions[each.source] for each in used if each.source}
        self._slots |= {value: slot for value, slot in positions.items() if value.meta.is_number}
        self._inputs = [native_input(None, Kind.ABSENT)] * len(positions)
        for key, slot in self._slots.items():
            writes = isinstance(key, Buffer) and key.source in computation.updates
            self._inputs[slot] = native_input(
                key.layout if isinstance(key, Buffer) else key.meta, Kind.UPDATE if writes else Kind.READ
            )
        # What the plan expects of the inputs that it uses, and which of them it writes.
        self.layouts = {positions[each.source]: each.source.layout for each in used if each.source}
        self.layouts = {slot: layout for slot, layout in self.layouts.items() if slot < len(computation.inputs)}
        self.written = {positions[value] for value in computation.updates}
        self.kernel_count = sum(len(task.program.launches) for task in tasks if task.program)
        self.arena_bytes = 0
        self._stages = self._build_stages(tasks, outputs)
        self._outputs = [self._slots[buffer] for buffer in outputs]

    @property
    def segment_count(self) -> int:
        return len(self._stages)

    def _build_stages(self, tasks: Sequence[Task], outputs: Sequence[Buffer]) -> list[tuple[Stage, int]]:
        # The first is native even if empty, since it checks the inputs before anything runs.
        runs: list[list[Task]] = [[]]
        for task in tasks:
            if task.program is None or (runs[-1] and runs[-1][0].program is None):
                runs.append([])
            runs[-1].append(task)
        last_run = {buffer: index for index, run in enumerate(runs) for buffer in _buffers(run)}
        stages: list[tuple[Stage, int]] = []
        for index, run in enumerate(runs):
            own = _buffers(run)
            if run and run[0].program is None:
                made = [place.buffer for place in run[0].operands[len(run[0].node.inputs) :]]
                stages.append((self._eager_stage(run[0]), len(made)))
            else:
                lasting = dict.fromkeys(itertools.chain(outputs, (each for each in own if last_run[each] > index)))
                made = [each for each in lasting if each in own and each not in self._slots]
                # Any buffer that an earlier stage made may be written in place.
                earlier = [
                    native_input(each.layout if each in own else None, Kind.UPDATE)
                    for each, slot in self._slots.items()
                    if slot >= len(self._inputs)
                ]
                linked = link(self.name, run, [*self._inputs, *earlier], self._slots, made)
                self.arena_bytes = max(self.arena_bytes, linked.arena_bytes)
                stages.append((linked.run, len(made)))
            first = len(self._inputs) + sum(count for _, count in stages[:-1])
            self._slots |= {buffer: slot for slot, buffer in enumerate(made, first)}
        return stages

    def _eager_stage(self, task: Task) -> Stage:
        node, count = task.node, len(task.node.inputs)
        keys = [each.buffer if type(each) is Place else each for each in task.operands[:count]]
        sources = [(self._slots[key], None) if type(key) in (Buffer, Value) else (None, key) for key in keys]
        layouts = [place.layout for place in task.operands[count:]]

        def run(table: tuple[Any, ...]) -> Any:
            inputs = tuple([given if slot is None else table[slot] for slot, given in sources])
            results = execute(node.op, inputs, node.attributes)
            # A decomposition may give any view of its working values.
            results = [
                each if each._layout is layout and not node.op.decomposition else execute(COPY, (each,), (layout,))
                for each, layout in zip(results if type(results) is tuple else [results], layouts)
            ]
            return results[0] if len(results) == 1 else tuple(results)

        return run

    def run(self, inputs: tuple[Any, ...]) -> Sequence[Tensor] | None:
        """None, with nothing queued, if an input has another layout or overlaps one that the plan writes."""
        if debugging.watched != self._watched:
            return self._for_watch().run(inputs)
        table = inputs + self._constants
        for stage, count in self._stages:
            made = stage(table)
            if made is None:
                return None
            table += (made,) if count == 1 else made
        return [table[slot] for slot in self._outputs]

    def _for_watch(self) -> Plan:
        """odb's checks for NaN are kernels of their own."""
        causes = frozenset(debugging.watched)
        if causes not in self._watching:
            self._watching[causes] = Plan(self.name, self.computation)
        return self._watching[causes]
