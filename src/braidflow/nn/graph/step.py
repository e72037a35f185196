"""A graph compiled for one kind of call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from braidflow.graph.cache import compiling
from braidflow.graph.global_plan import GlobalPlan
from braidflow.graph.ir import Value
from braidflow.graph.launching import launch
from braidflow.graph.pipeline import make_plan, optimize
from braidflow.graph.plan import Plan
from braidflow.graph.python.arguments import Request
from braidflow.graph.python.guard import Binding
from braidflow.graph.trace import Trace
from braidflow.graph.tracer import Tracer
from braidflow.nn.graph import accumulation, training, zero
from braidflow.nn.graph.report import Report
from braidflow.nn.graph.setup import Setup
from braidflow.optim.fused import Update
from braidflow.tensor import Tensor, engine, sparse
from braidflow.tensor.autocast import casting_to, everywhere
from braidflow.tensor.grad_mode import set_grad_enabled
from braidflow.tensor.state import state

_MOST_PLANS = 8


class Step:
    """The optimizers' part is added to the trace for each structure that they report, so their changes need none."""

    def __init__(
        self,
        setup: Setup,
        build: Callable[..., Any],
        request: Request,
        parameters: Sequence[str],
        modules: Sequence[Any],
    ) -> None:
        self._setup, report = setup, Report(setup.name, setup.debug_level)
        self.plan: Plan | GlobalPlan | None = None
        self._plans: dict[training.Tail | None, Plan | GlobalPlan] = {}
        # By position, each input that has a gradient, and the input that holds its memory.
        self._trained: dict[int, Value] = {}
        # Those of them whose gradient is sparse.
        self._sparse: frozenset[int] = frozenset()
        holders: dict[Value, Value] = {}
        sparse_values: set[Value] = set()
        calls: list[None] = []
        self._axis = zero.prepare(setup, request.tensors, modules)
        self._loss_scale = None if setup.scaler is None else training.LossScale(setup.scaler)

        def differentiation(root: engine.Root) -> contextlib.AbstractContextManager[None]:
            calls.append(None)
            axis = self._axis if setup.config.zero_stage > 1 else None
            return training.differentiation(root, self._loss_scale, setup.config.accumulation_steps, axis)

        def conclude(outputs: Sequence[Tensor]) -> list[Value]:
            if setup.optimizers and not calls:
                raise RuntimeError(f"{setup.name} has an optimizer, so its build() must call loss.backward()")
            firsts: dict[int, Value] = {}
            gradients: list[Value] = []
            for _, made, value in list(tracer.captured.values()):
                first = firsts.setdefault(id(made._storage), value)
                if made._grad is not None:
                    holders[value] = first
                    gradients += map(tracer.value, sparse.parts(made._grad))
                    sparse_values.update([value] * made._grad.is_sparse)
            return gradients

        tracer = Tracer(f"{setup.name}.build", differentiation if setup.optimizers else None, report.module)
        tracer.gathers = True
        lazy = [group for each in setup.optimizers if each._is_lazy for group in each.param_groups]
        tracer.sparse_parameters = [parameter for group in lazy for parameter in group["params"]]
        self.trace = Trace(
            tracer, request, parameters, lambda: self._build(tracer, build, request), conclude, is_graph=True
        )
        if self.trace.failure is None:
            if self._loss_scale is not None:
                inputs = [*self.trace.computation.inputs, *self._loss_scale.inputs]
                self.trace.computation = self.trace.computation._replace(inputs=inputs)
            positions = {value: position for position, value in enumerate(self.trace.computation.inputs)}
            self._trained = {positions[value]: holder for value, holder in holders.items()}
            self._sparse = frozenset(map(positions.__getitem__, sparse_values))
            report.stage("trace", self.trace.computation)

    def _build(self, tracer: Tracer, build: Callable[..., Any], request: Request) -> Any:
        config = self._setup.config
        count = config.accumulation_steps if self._setup.optimizers else 1
        narrow = everywhere(config.amp_dtype) if config.amp_dtype else state.autocast
        with casting_to(narrow), set_grad_enabled(bool(self._setup.optimizers)):
            if count == 1:
                return build(*request.arguments, **request.keywords)
            cut, results = accumulation.Cut(request.tensors, count), []
            for index in range(count):
                tracer.part = index
                arguments, keywords = cut.part((request.arguments, request.keywords), index)
                results.append(build(*arguments, **keywords))
            return cut.joined(results)

    def _plan(self, tail: training.Tail | None, updates: Sequence[Update]) -> Plan | GlobalPlan:
        with compiling():
            # Another thread may have made it meanwhile.
            if tail in self._plans:
                return self._plans[tail]
            report, computation = Report(self._setup.name, self._setup.debug_level), self.trace.computation
            if tail is not None:
                computation = training.append_tail(computation, self.trace.output_count, self._trained, tail, updates)
            plan = make_plan(self._setup.name, optimize(computation, report.stage), report.stage)
            report.plan(plan)
            if len(self._plans) >= _MOST_PLANS:
                self._plans = {}
            self._plans[tail] = plan
            return plan

    def run(self, request: Request, binding: Binding) -> Any:
        setup = self._setup
        setup.wait_for_room()
        if not setup.optimizers:
            return self._run(request, binding, None)
        with setup.stepping:
            return self._run(request, binding, training.Stepping(setup))

    def _run(self, request: Request, binding: Binding, stepping: training.Stepping | None) -> Any:
        trace = self.trace
        inputs: list[Any] = [*request.tensors, *binding.state, *trace.draw()]
        try:
            inputs += self._loss_scale.numbers() if self._loss_scale else ()
            tail = stepping.begin(inputs, self._trained, self._sparse, self._axis) if stepping else None
            plan = self.plan = self._plans.get(tail) or self._plan(tail, stepping.updates if stepping else ())
            outputs = launch(plan, tuple(inputs), len(request.tensors))
        except BaseException:
            trace.undo_draw()
            if stepping:
                stepping.cancel()
            raise
        result = trace.finish(request, binding, outputs)
        if stepping:
            stepping.end(outputs[trace.output_count :])
        self._setup.end_call()
        return result
