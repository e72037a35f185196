"""A computation made ready to run: native segments, with the ops that have no kernel between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from braidflow._native import Kind
from braidflow.backends.common.program import device_of, native_input
from braidflow.core.errors import OutOfMemoryError
from braidflow.graph.ir import WINDOW, Computation, Value
from braidflow.graph.linking import link
from braidflow.graph.lowering import Task, lower
from braidflow.graph.placement import Buffer, Place
from braidflow.ops.copying import COPY
from braidflow.runtime import debugging, faults, host, memory, sites
from braidflow.tensor import Tensor
from braidflow.tensor.execution import execute

# How many collectives a call queues ahead. Their buffers are allocated as they are queued.
_COLLECTIVES_AHEAD = 4


class Stage(NamedTuple):
    """The call's table holds its inputs, its constants, and then what each stage makes."""

    # From the entries that it takes to those that it makes; or None, if it refuses their layouts.
    run: Callable[[tuple[Any, ...]], Any]
    takes: Sequence[int]
    made: int
    communicates: bool
    # The entries that nothing needs afterwards.
    frees: list[int]
    arena_bytes: int = 0


def _buffers(tasks: Sequence[Task]) -> dict[Buffer, None]:
    return {each.buffer: None for task in tasks for each in task.operands if type(each) is Place}


def _largest_values(computation: Computation, count: int = 3) -> str:
    """A call allocates for all its ops at once, so the traceback cannot tell which of them wants the memory."""
    rows = {
        (value.meta.numel * value.meta.dtype.itemsize, value.meta, node.name, node.backward, node.site): None
        for node in computation.nodes
        if node.op is not WINDOW
        for value in node.outputs
    }
    return "".join(
        f"\n{memory.human(size):>12}  {meta}, made by {name}"
        + " in the backward pass" * backward
        + (f" at {sites.resolve(site)}" if site[0] >= 0 else "")
        for size, meta, name, backward, site in sorted(rows, key=lambda row: -row[0])[:count]
    )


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
        # The largest arena, and the most that an arena and the values between the stages take together.
        self.arena_bytes = self.peak_bytes = 0
        self._stages = self._build_stages(tasks, outputs)
        self._outputs = [self._slots[buffer] for buffer in outputs]

    @property
    def segment_count(self) -> int:
        return len(self._stages)

    def _build_stages(self, tasks: Sequence[Task], outputs: Sequence[Buffer]) -> list[Stage]:
        # The first is native even if empty, since it checks the inputs before anything runs.
        runs: list[list[Task]] = [[]]
        # A device's plan can check inputs anywhere, and the CPU's only its own.
        places: list[Any] = [device_of([layout for _, layout, *_ in self._inputs])]
        for task in tasks:
            if task.program is None or task.program.device is not places[-1]:
                runs.append([])
                places.append(task.program and task.program.device)
            runs[-1].append(task)
        last_run = {buffer: index for index, run in enumerate(runs) for buffer in _buffers(run)}
        last_run |= dict.fromkeys(outputs, len(runs))
        stages, size, held = list[Stage](), len(self._inputs), 0
        for index, run in enumerate(runs):
            own = _buffers(run)
            if run and run[0].program is None:
                made = [place.buffer for place in run[0].written]
                stage = self._eager_stage(run[0])
            else:
                made = [each for each in own if last_run[each] > index and each not in self._slots]
                stage = self._native_stage(places[index], run, made, is_first=not index)
            held += sum(each.size for each in made if each not in self._slots)
            self.peak_bytes = max(self.peak_bytes, held + stage.arena_bytes)
            self._slots |= {buffer: slot for slot, buffer in enumerate(made, size)}
            held -= sum(
                each.size for each in own if last_run[each] == index and each in self._slots and not each.source
            )
            size += len(made)
            stage.frees.extend(self._slots[each] for each in own if last_run[each] == index and each in self._slots)
            stages.append(stage)
        return stages

    def _native_stage(self, place: Any, run: Sequence[Task], made: Sequence[Buffer], is_first: bool) -> Stage:
        if is_first:
            inputs, slots, takes = self._inputs, self._slots, range(len(self._inputs))
        else:
            keys = [each.buffer if type(each) is Place else each for task in run for each in task.operands]
            taken: list[Any] = [*{key: None for key in keys if type(key) in (Buffer, Value) and key in self._slots}]
            written = {each.buffer for task in run for each in task.written}
            inputs = [
                native_input(
                    key.layout if type(key) is Buffer else key.meta, Kind.UPDATE if key in written else Kind.READ
                )
                for key in taken
            ]
            slots, takes = {key: slot for slot, key in enumerate(taken)}, [self._slots[key] for key in taken]  # type: ignore[assignment]
        linked = link(place, self.name, run, inputs, slots, made)
        self.arena_bytes = max(self.arena_bytes, linked.arena_bytes)
        return Stage(linked.run, takes, len(made), False, [], linked.arena_bytes)

    def _eager_stage(self, task: Task) -> Stage:
        node = task.node
        keys = [each.buffer if type(each) is Place else each for each in task.operands[: len(node.inputs)]]
        variable = {at: self._slots[key] for at, key in enumerate(keys) if type(key) in (Buffer, Value)}
        layouts = [place.layout for place in task.written]
        # Ranks that disagree are best shown the line of the graph's call.
        call = sites.caller_at((-1, 0) if node.op.communication else node.site)

        def run(taken: tuple[Any, ...]) -> Any:
            given = dict(zip(variable, taken))
            try:
                inputs = tuple([given.get(at, key) for at, key in enumerate(keys)])
                results = call(execute, node.op, inputs, node.attributes)
            except Exception as error:
                faults.located(error, node.site)
                raise
            # A decomposition may give any view of its working values.
            results = [
                each if each._layout is layout and not node.op.decomposition else execute(COPY, (each,), (layout,))
                for each, layout in zip(results if type(results) is tuple else [results], layouts)
            ]
            return results[0] if len(results) == 1 else tuple(results)

        return Stage(run, list(variable.values()), len(layouts), node.op.communication is not None, [])

    def run(self, inputs: tuple[Any, ...]) -> Sequence[Tensor] | None:
        """None, with nothing queued, if an input has another layout or overlaps one that the plan writes."""
        if debugging.watched != self._watched:
            return self._for_watch().run(inputs)
        first, *later = self._stages
        try:
            made = first.run(given := inputs + self._constants)
            if made is None:
                return None
            table: list[Any] = [*given, made] if first.made == 1 else [*given, *made]
            queued = []
            for run, takes, count, communicates, frees, _ in later:
                made = run(tuple([table[slot] for slot in takes]))
                table += (made,) if count == 1 else made
                for slot in frees:
                    table[slot] = None
                if communicates:
                    queued.append(host.mark())
                    if len(queued) > _COLLECTIVES_AHEAD:
                        queued.pop(0).wait(False)
        except OutOfMemoryError as error:
            error.args = (f"{error} The largest values of {self.name} are:{_largest_values(self.computation)}",)
            raise
        return [table[slot] for slot in self._outputs]

    def _for_watch(self) -> Plan:
        """odb's checks for NaN are kernels of their own."""
        causes = frozenset(debugging.watched)
        if causes not in self._watching:
            self._watching[causes] = Plan(self.name, self.computation)
        return self._watching[causes]
