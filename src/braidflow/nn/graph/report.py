"""What `Graph.debug` prints while a graph compiles."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from braidflow.graph.global_plan import GlobalPlan
from braidflow.graph.ir import Computation
from braidflow.graph.plan import Plan
from braidflow.runtime.memory import human
from braidflow.tensor import Tensor

STAGES, MODULES, OPS, DETAIL = range(4)


def summary(plan: Plan | GlobalPlan) -> str:
    return (
        f"{len(plan.computation.nodes)} ops as {plan.kernel_count} kernels in {plan.segment_count} "
        f"segment{'s' * (plan.segment_count != 1)}, with an arena of {human(plan.arena_bytes)}"
    )


class Report:
    def __init__(self, name: str, level: int) -> None:
        self._name, self._level, self._since = name, level, time.perf_counter()

    def _line(self, stage: str, text: str) -> None:
        now = time.perf_counter()
        if self._level >= STAGES:
            print(f"{self._name}: {stage}: {text} ({now - self._since:.3f} s)")
        self._since = now

    def module(self, module: Any, depth: int, arguments: Sequence[Any]) -> None:
        if self._level >= MODULES:
            shown = [f"{each.dtype.name}{list(each.shape)}" for each in arguments if isinstance(each, Tensor)]
            print(f"{self._name}: {'  ' * depth}{type(module).__name__}({', '.join(shown)})")

    def stage(self, name: str, computation: Computation) -> None:
        self._line(name, f"{len(computation.nodes)} ops")
        if self._level >= DETAIL or (self._level == OPS and name == "trace"):
            print(computation)

    def plan(self, plan: Plan | GlobalPlan) -> None:
        self._line("plan", summary(plan))
        if self._level == OPS:
            print(plan.computation)
