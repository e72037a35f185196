"""A graph compiled for one kind of call."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from braidflow.graph.cache import compiling
from braidflow.graph.ir import Value
from braidflow.graph.launching import launch
from braidflow.graph.pipeline import FINAL, JOINT, run_passes
from braidflow.graph.plan import Plan
from braidflow.graph.python.arguments import Request
from braidflow.graph.python.guard import Binding
from braidflow.graph.trace import Trace
from braidflow.graph.tracer import Tracer
from braidflow.nn.graph import accumulation, training
from braidflow.nn.graph.report import Report
from braidflow.nn.graph.setup import Setup
from braidflow.optim.fused import Update
from braidflow.tensor import Tensor, engine
from braidflow.tensor.grad_mode import set_grad_enabled
from braidflow.tensor.state import state

_MOST_PLANS = 8


class Step:
    """The optimizers' part is added to the trace for each structure that they report, so their changes need none."""

    def __init__(self, setup: Setup, build: Callable[..., Any], request: Request, parameters: Sequence[str]) -> None:
        self._setup, report = setup, Report(setup.name, setup.debug_level)
        self.plan: Plan | None = None
        self._plans: dict[training.Tail | None, Plan] = {}
        # The input that holds each tensor that has a gradient.
        self._trained: dict[int, Value] = {}
        calls: list[None] = []

        def differentiation(root: engine.Root) -> contextlib.AbstractContextManager[None]:
            calls.append(None)
            return training.scaled(root, setup.scaler, setup.config.accumulation_steps)

        def conclude(outputs: Sequence[Tensor]) -> list[Value]:
            if setup.optimizers and not calls:
                raise RuntimeError(f"{setup.name} has an optimizer, so its build() must call loss.backward()")
            firsts: dict[int, Value] = {}
            gradients = []
            for key, (_, made, value) in list(tracer.captured.items()):
                value = firsts.setdefault(id(made._storage), value)
                if made._grad is not None:
                    self._trained[key] = value
                    gradients.append(tracer.value(made._grad))
            return gradients

        tracer = Tracer(f"{setup.name}.build", differentiation if setup.optimizers else None, report.module)
        self.trace = Trace(tracer, request, parameters, lambda: self._build(build, request), conclude, is_graph=True)
        if self.trace.failure is None:
            report.stage("trace", self.trace.computation)

    def _build(self, build: Callable[..., Any], request: Request) -> Any:
        config = self._setup.config
        count = config.accumulation_steps if self._setup.optimizers else 1
        outer, state.autocast = state.autocast, config.amp_dtype or state.autocast
        try:
            with set_grad_enabled(bool(self._setup.optimizers)):
                if count == 1:
                    return build(*request.arguments, **request.keywords)
                parts = (accumulation.part((request.arguments, request.keywords), at, count) for at in range(count))
                return accumulation.joined([build(*arguments, **keywords) for arguments, keywords in parts])
        finally:
            state.autocast = outer

    def _plan(self, tail: training.Tail | None, updates: Sequence[Update]) -> Plan:
        with compiling():
            report, computation = Report(self._setup.name, self._setup.debug_level), self.trace.computation
            if tail is not None:
                computation = training.append_tail(computation, self.trace.output_count, self._trained, tail, updates)
            plan = Plan(self._setup.name, run_passes(run_passes(computation, JOINT, report.stage), FINAL, report.stage))
            report.plan(plan)
            if len(self._plans) >= _MOST_PLANS:
                self._plans = {}
            self._plans[tail] = plan
            return plan

    def run(self, request: Request, binding: Binding) -> Any:
        setup, trace, trained = self._setup, self.trace, self._trained
        setup.wait_for_room()
        inputs: list[Any] = [*request.tensors, *binding.state, *trace.draw()]
        tail, updates, marks, later = None, list[Update](), [], []
        try:
            if setup.optimizers:
                checks = setup.scaler is not None and setup.scaler.is_dynamic
                clips = []
                for optimizer in setup.optimizers:
                    groups = [
                        [each for each in group["params"] if id(each) in trained] for group in optimizer.param_groups
                    ]
                    for group, members in zip(optimizer.param_groups, groups):
                        if group.get("clip_grad_max_norm") is not None:
                            limit = float(group["clip_grad_max_norm"]), float(group.get("clip_grad_norm_type", 2.0))
                            clips.append((tuple(map(id, members)), *limit))
                    if checks or not setup.config.fuses_updates or not training.joins_plan(optimizer):
                        later.append((optimizer, [*itertools.chain(*groups)]))
                    else:
                        marks.append((optimizer, optimizer._mark()))
                        updates += optimizer._updates(groups)
                shapes = []
                for rows, numbers, constants in updates:
                    shapes.append((tuple([id(row[0]) for row in rows]), constants))
                    for row in rows:
                        inputs += row[1:]
                    inputs += numbers
                handed_out = tuple([tuple(map(id, members)) for _, members in later])
                tail = training.Tail(tuple(clips), tuple(shapes), handed_out, checks)
            plan = self.plan = self._plans.get(tail) or self._plan(tail, updates)
            outputs = launch(plan, tuple(inputs), len(request.tensors))
        except BaseException:
            trace.undo_draw()
            for optimizer, mark in marks:
                optimizer._return_to(mark)
            raise
        result = trace.finish(request, binding, outputs)
        if later:
            self._step_later(later, outputs[trace.output_count :])
        setup.end_call()
        return result

    def _step_later(self, later: Sequence[tuple[Any, list[Tensor]]], outputs: Sequence[Tensor]) -> None:
        scaler, remaining = self._setup.scaler, iter(outputs)
        gradients = [[*itertools.islice(remaining, len(members))] for _, members in later]
        flags = [bool(each) for each in remaining] or [False] * len(later)
        for (optimizer, members), own, overflowed in zip(later, gradients, flags):
            if not overflowed:
                training.step_with(optimizer, members, own)
        if scaler is not None and scaler.is_dynamic:
            scaler.adjust(any(flags))
