"""A plan for global tensors: it runs this rank's plan on their pieces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from braidflow._native import Handle
from braidflow.core import world
from braidflow.core.devices import META
from braidflow.core.meta import preserved_layout
from braidflow.graph import stopwatch
from braidflow.graph.ir import Computation
from braidflow.graph.launching import launch
from braidflow.graph.plan import Plan
from braidflow.sharding import views
from braidflow.sharding.bounds import box
from braidflow.tensor import Tensor, memory, shards

# From a rank to its plan.
Planner = Callable[[int], Computation]


class GlobalPlan:
    def __init__(self, name: str, logical: Computation, own: Computation) -> None:
        self.logical, self.computation, self._plan = logical, own, Plan(name, own)
        self.kernel_count, self.segment_count = self._plan.kernel_count, self._plan.segment_count
        self.arena_bytes = self._plan.arena_bytes
        self._global = [at for at, value in enumerate(logical.inputs) if value.meta.device.sbp is not None]
        self.written = {at for at, value in enumerate(logical.inputs) if value in logical.updates}
        self._outputs = [
            (None, True)
            if value.meta.device.sbp is None
            else (preserved_layout(value.layout), box(value.meta, world.rank()) is not None)
            for value in logical.outputs
        ]

    def launch(self, inputs: tuple[Any, ...], argument_count: int) -> Sequence[Tensor]:
        own = list(inputs)
        for at in self._global:
            own[at] = shards.piece_of(inputs[at]) if isinstance(inputs[at], Handle) else None
        made = iter(launch(self._plan, tuple(own), argument_count))
        for at in self.written.intersection(self._global):
            tensor = inputs[at]
            if tensor._storage.whole is not tensor._layout and not views.is_direct(shards.frame_of(tensor)):
                shards.write(tensor, shards.wrap(own[at], preserved_layout(tensor._layout)))
        return [
            next(made) if layout is None else shards.wrap(next(made) if is_held else None, layout)
            for layout, is_held in self._outputs
        ]


class MetaPlan(GlobalPlan):
    """For placements of type meta. It is made without the other ranks, and its results have no values."""

    # Each is told of every call, and how many of the inputs are its arguments.
    listeners: list[Callable[[MetaPlan, int], None]] = []

    def __init__(self, name: str, logical: Computation, planner: Planner) -> None:
        self.name, self.planner, self.tracing_seconds = name, planner, stopwatch.take()
        super().__init__(name, logical, planner(world.rank()))
        stopwatch.take()

    def launch(self, inputs: tuple[Any, ...], argument_count: int) -> Sequence[Tensor]:
        for listener in self.listeners:
            listener(self, argument_count)
        return [
            memory.allocate(preserved_layout(value.layout, None, META if value.meta.device.sbp is None else None))
            for value in self.logical.outputs
        ]


def is_on_meta(name: str, logical: Computation) -> bool:
    kinds = logical.placement_types
    if len(kinds) > 1 and "meta" in kinds:
        raise RuntimeError(
            f"{name}: a graph cannot mix placements of type {min(kinds - {'meta'})!r} and 'meta'; give the meta "
            "tensors memory with to_empty(), or make them all meta"
        )
    return kinds == {"meta"}
