"""Decides whether a trace holds for a call, and finds the call's own tensors and objects for it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from braidflow._native import unchanged
from braidflow.core.meta import TensorMeta
from braidflow.graph.python.arguments import Request
from braidflow.graph.python.survey import Survey
from braidflow.tensor import Tensor


class Binding(NamedTuple):
    """The Python state of the moment. `state` has the tensors that follow the arguments among a plan's inputs."""

    guards: list[tuple[Any, ...]]
    arrays: list[Any]
    objects: list[Any]
    state: tuple[Tensor, ...]


def add_arguments(survey: Survey, request: Request, parameters: Sequence[str]) -> None:
    for index, value in enumerate(request.arguments):
        survey.add(value, parameters[index] if index < len(parameters) else f"args[{index}]")
    for name, value in request.keywords.items():
        survey.add(value, name)


def add_root(survey: Survey, request: Request) -> None:
    for each in request.root if type(request.root) is tuple else [request.root]:
        survey.add(each, "self")


def _same_place(first: Tensor, second: Tensor) -> bool:
    return first._storage is second._storage and first._offset == second._offset and first._layout is second._layout


def shown(fact: Any) -> str:
    if fact is None:
        return "nothing"
    first = fact[0] if type(fact) is tuple else fact
    if isinstance(first, TensorMeta):
        return f"a tensor with {first}" + (f", requires_grad={fact[1]}" if fact is not first else "")
    if first in (int, bool, str, float, type(None)):
        return fact[1] if first is float else repr(fact[1])[:80]
    return f"an object of type {first.__name__}" if isinstance(first, type) else "another object"


class Guard:
    """A position counts through the call's tensors, then the survey's objects; -1 is the root."""

    def __init__(
        self,
        new_survey: Callable[[], Survey],
        request: Request,
        parameters: Sequence[str],
        walks_arguments: bool,
        state: Sequence[Tensor] = (),
        references: Sequence[Any] = (),
        merged: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> None:
        """`merged` pairs the tensors that the trace took to be the same memory."""
        self._new_survey, self._parameters, self._walks_arguments = new_survey, parameters, walks_arguments
        self._extra: list[Any] = []
        count = len(request.tensors)
        given = {id(tensor): index for index, tensor in reversed(list(enumerate(request.tensors)))}
        survey = self._walk(request)
        for each in (*state, *references):
            if id(each) not in survey.positions and id(each) not in given and each is not request.root:
                self._extra.append(each)
                survey.add(each, "a captured value")

        def position(value: Any) -> int:
            if value is request.root:
                return -1
            return given[id(value)] if id(value) in given else count + survey.positions[id(value)]

        self._state = [survey.positions[id(each)] for each in state]
        self._references = [position(each) for each in references]
        self._links: list[tuple[Any, int, int]] = [
            (_same_place, position(first), position(second)) for first, second in merged
        ]
        self._links += [
            (operator.is_, index, count + survey.positions[key])
            for key, index in given.items()
            if key in survey.positions
        ]
        self._facts, self._paths, self._pinned = survey.facts, survey.paths, survey.pinned
        self._binding: Binding | None = None
        # For the call that was traced, which takes it away.
        self.first = self._adopt(survey, request)

    def _walk(self, request: Request) -> Survey:
        survey = self._new_survey()
        if self._walks_arguments:
            add_arguments(survey, request, self._parameters)
        add_root(survey, request)
        survey.notice()
        for each in self._extra:
            survey.add(each, "a captured value")
        return survey

    def _adopt(self, survey: Survey, request: Request) -> Binding:
        survey.seal()
        # The root owns this guard, so holding it would make a cycle.
        objects = [None if each is request.root else each for each in survey.objects]
        binding = Binding(survey.guards, survey.arrays, objects, tuple([survey.objects[at] for at in self._state]))
        if not self._walks_arguments:
            self._binding = binding
        return binding

    def bind(self, request: Request, thorough: bool) -> Binding | None:
        """Without `thorough`, it only finds that nothing has changed since the last call."""
        binding = self._binding
        if binding is None or not unchanged(binding.guards) or (binding.arrays and self._arrays_changed(binding)):
            if not thorough or (survey := self._walk(request)).facts != self._facts:
                return None
            binding = self._adopt(survey, request)
        if self._links:
            table = [*request.tensors, *binding.objects]
            if not all(holds(table[first], table[second]) for holds, first, second in self._links):
                return None
        return binding

    @staticmethod
    def _arrays_changed(binding: Binding) -> bool:
        return any(array.tobytes() != known for array, known in binding.arrays)

    def references(self, request: Request, binding: Binding) -> Sequence[Any]:
        if not self._references:
            return ()
        table = [*request.tensors, *binding.objects, request.root]
        return [table[position] for position in self._references]

    def difference(self, request: Request) -> tuple[str, Any, Any] | None:
        """The first thing that has changed: its name, and the old and the new fact."""
        now = self._walk(request)
        old, new = Survey.by_name(self._paths, self._facts), Survey.by_name(now.paths, now.facts)
        return next(
            ((name, old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)), None
        )
