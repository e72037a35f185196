"""One run of the user's code under the tracer, with all that later calls need to check it and to stand in for it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from braidflow.core import world
from braidflow.core.frames import overlaps_itself
from braidflow.core.meta import TensorMeta
from braidflow.graph.ir import Computation, Value
from braidflow.graph.python import effects
from braidflow.graph.python.arguments import OBJECT, Request, by_path
from braidflow.graph.python.guard import Binding, Guard, add_arguments, add_root
from braidflow.graph.python.holders import spelled
from braidflow.graph.python.results import Call, Templates
from braidflow.graph.python.survey import Survey
from braidflow.graph.python.usage import Usage
from braidflow.graph.tracer import Tracer
from braidflow.ops.generator import advance, as_int64
from braidflow.runtime import communicator
from braidflow.tensor import Tensor
from braidflow.tensor.state import Scope, traced_by

# It gets the traced tensors that the call hands back, may trace more, and returns further values to compute.
Conclusion = Callable[[Sequence[Tensor]], Sequence[Value]]
_STRIDE_READERS = ("as_strided", "as_strided_", "stride", "is_contiguous")


def place_count(tensors: Iterable[Tensor]) -> int:
    """How many are left once those that show the very same memory are merged."""
    return len({(id(each._storage), each._offset, each._layout) for each in tensors})


def _run_watched(tracer: Tracer, survey: Survey, run: Callable[[], Any]) -> Any:
    def notice(keys: Iterable[Hashable] = ()) -> None:
        survey.notice(keys)
        # What it yields could not be put back, so the trace ends before the code gets to it.
        if survey.iterator is not None:
            tracer.refuse(f"uses the iterator `{spelled(survey.iterator)}`", "pass a list, or its next item")

    notice()
    with survey.usage.watching(notice):
        return run()


class Trace:
    """The computation's inputs are the call's tensors, then the binding's state, then the keys of random ops.

    If the code cannot be compiled, `failure` says why, and the guard tells for which calls that holds.
    """

    computation: Computation
    # How many of the computation's outputs the call hands back or stores.
    output_count: int

    def __init__(
        self,
        tracer: Tracer,
        request: Request,
        parameters: Sequence[str],
        run: Callable[[], Any],
        conclude: Conclusion,
        is_graph: bool,
    ) -> None:
        """A graph hands back copies of outside tensors, and its counters count compilations and not calls."""
        self.failure: str | None = None
        self._strides: list[tuple[int, tuple[int, ...]]] = []
        usage = Usage()
        survey = Survey(usage)
        add_arguments(survey, request, parameters)
        containers = {id(each) for each in survey.objects if not isinstance(each, Tensor)}
        has_objects = OBJECT in request.signature or any(map(vars, request.tensors))
        add_root(survey, request)
        try:
            given = self._capture(tracer, request, parameters)
            # Hooks for saved tensors that are set up outside must not get traced ones.
            with Scope("packing", None), traced_by(tracer):
                result = _run_watched(tracer, survey, run)
                templates = Templates(tracer, survey)
                self._result, done = templates.of(result, is_graph), effects.Effects(survey, templates)
                done.keep_flags(tracer, request.tensors)
                outputs = [tracer.value(each) for each in templates.outputs]
                further = _run_watched(tracer, survey, lambda: conclude(templates.outputs))
                effects.check_repeatable(tracer, survey, done)
            if tracer.failure is not None:
                raise tracer.failure
        except Exception:
            if tracer.failure is None:
                raise
            self.failure, self.error = str(tracer.failure), tracer.failure
        finally:
            effects.undo(survey)
            # The error's frames refer to the tracer.
            tracer.failure = None
        self.is_reusable = usage.is_complete
        if self.failure is not None:
            self.guard = Guard(functools.partial(Survey, usage), request, parameters, has_objects)
            return
        arguments = set(map(id, request.tensors))
        outside = [entry for key, entry in tracer.captured.items() if key not in arguments]
        for real, _, value in outside:
            value.name = spelled(survey.names.get(id(real))).removeprefix("self.")
        self.computation = tracer.computation([*given, *(value for *_, value in outside)], [*outputs, *further])
        self.output_count, self._is_global = len(outputs), self.computation.is_global
        self.place_count = place_count([*request.tensors, *(real for real, *_ in outside)])
        self._draws = [(generator, len(keys) - 1) for generator, keys in tracer.draws.items()]
        self._effects, self._once = (done.replayed, done.counts) if is_graph else (done.replayed + done.counts, [])
        firsts: dict[int, Tensor] = {}
        merged = [(firsts.setdefault(id(made._storage), real), real) for real, made, _ in tracer.captured.values()]
        self.guard = Guard(
            functools.partial(Survey, usage, done.ignored, done.tallies),
            request,
            parameters,
            has_objects or any(id(each) in containers for each in templates.references),
            [real for real, *_ in outside],
            templates.references,
            [(first, second) for first, second in merged if first is not second],
        )
        exact = tracer.writes_inputs(given) or templates.takes_views or any(map(usage.has_called, _STRIDE_READERS))
        self._strides = [
            (position, value.layout.strides)
            for position, value in enumerate(given)
            if exact or overlaps_itself(value.layout)
        ]

    @staticmethod
    def _capture(tracer: Tracer, request: Request, parameters: Sequence[str]) -> list[Value]:
        names = [
            name for name, entry in by_path(request.signature, parameters).items() if isinstance(entry, TensorMeta)
        ]
        names += [""] * len(request.tensors)
        return [
            Value(tensor._layout)
            if id(tensor) in tracer.captured or tensor._storage is None
            else tracer.capture(tensor, tensor._layout, name)[2]
            for tensor, name in zip(request.tensors, names)
        ]

    def bind(self, request: Request, thorough: bool) -> Binding | None:
        # Whether `contiguous()` or `reshape()` copies depends on strides, and shows once the result is written to.
        for position, strides in self._strides:
            if request.tensors[position]._layout.strides != strides:
                return None
        return self.guard.bind(request, thorough)

    def draw(self) -> list[int]:
        """Takes the keys of this call's random ops."""
        keys: list[int] = []
        for generator, count in self._draws:
            seed, first = advance(generator, count)
            keys += map(as_int64, (seed, *range(first, first + count)))
        if keys and self._is_global:
            # Ranks may be seeded apart, but a global tensor has one value.
            return communicator.announce("a graph's random ops", range(world.size()), keys)
        return keys

    def undo_draw(self) -> None:
        for generator, count in self._draws:
            advance(generator, -count)

    def finish(self, request: Request, binding: Binding, outputs: Sequence[Tensor]) -> Any:
        """Changes the Python objects as the code did, and returns its result."""
        call = Call(outputs, self.guard.references(request, binding))
        result = self._result(call)
        if self._effects or self._once:
            once, self._once = self._once, []
            for store in [effect(call) for effect in (*self._effects, *once)]:
                store()
        return result
