"""What traced code changed in Python objects. The changes are undone, and then made by each call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from braidflow.graph.python.holders import MISSING, Holder, assign, entries, refill, spelled
from braidflow.graph.python.results import Call, Templates
from braidflow.graph.python.survey import Survey, generator_state
from braidflow.graph.python.usage import CELL, Usage
from braidflow.graph.tracer import Memory, Tracer
from braidflow.tensor import Tensor

Changes = list[tuple[Holder, dict[Any, Any]]]
# It computes the new values, and returns what stores them: one effect must not see another's.
Effect = Callable[[Call], Callable[[], None]]


def _key(holder: Holder, name: Any) -> Hashable:
    return (
        holder.reached_by if holder.scope is None else (holder.scope, holder.path[2] if holder.scope is CELL else name)
    )


def _is_own_change(usage: Usage, holder: Holder, name: Any, value: Any) -> bool:
    """Other threads change variables too. A library may fill one in for the code, as `cached_property` does."""
    if holder.scope is None or usage.is_open(holder.owner) or _key(holder, name) in usage.stored:
        return True
    is_traced = isinstance(value, Tensor) and type(value._storage) is Memory
    return is_traced or (name not in holder.held and _key(holder, name) in usage.read)


def find_changes(survey: Survey) -> Changes:
    found = []
    for holder in survey.holders:
        changes = {
            name: new for name, new in holder.changes().items() if _is_own_change(survey.usage, holder, name, new)
        }
        found += [(holder, changes)] if changes else []
    return found


def _identities(changes: Changes) -> list[dict[Any, int]]:
    return [{name: id(value) for name, value in changed.items()} for _, changed in changes]


def _has_drawn(generator: Any, state: Any) -> bool:
    with np.printoptions(threshold=1 << 20):
        return repr(generator_state(generator)) != repr(state)


def check_repeatable(tracer: Tracer, survey: Survey, done: Effects) -> None:
    """Refuses the changes that later calls could not make."""
    if _identities(find_changes(survey)) != _identities(done.changes):
        tracer.refuse("changes Python objects in its backward pass", "use hooks outside it")
    if any(_has_drawn(*each) for each in survey.generators):
        tracer.refuse("draws from Python's or NumPy's random generator", "use braidflow's random ops")
    for array, contents in survey.arrays:
        if array.tobytes() != contents:
            tracer.refuse(f"changes the NumPy array `{spelled(survey.names[id(array)])}`", "keep it in a tensor")


def undo(survey: Survey) -> None:
    for holder, changed in find_changes(survey):
        holder.restore(changed)
    for generator, state in survey.generators:
        if _has_drawn(generator, state):
            generator_state(generator, state)
    for array, contents in survey.arrays:
        if array.tobytes() != contents and not array.dtype.hasobject:
            array[...] = np.ndarray(array.shape, array.dtype, contents)
    # These may have got traced tensors.
    for function, misses in survey.memos:
        if function.cache_info().misses != misses:
            function.cache_clear()


def _add(target: Any, amounts: dict[Any, Any]) -> None:
    now = target if isinstance(target, dict | list) else entries(target, amounts)
    assign(target, {name: now[name] + amount for name, amount in amounts.items()})


def _extend(target: Any, items: dict[int, Any]) -> None:
    target.extend(items.values())


def _refill(target: Any, items: dict[int, Any]) -> None:
    refill(target, items.values())


class Effects:
    def __init__(self, survey: Survey, templates: Templates) -> None:
        self.changes = find_changes(survey)
        self.replayed: list[Effect] = []
        # Additions of plain values to counters and logs, on which no result depends.
        self.counts: list[Effect] = []
        self.tallies: set[Hashable] = set()
        self._templates = templates
        only_tallied = survey.usage.tallied - survey.usage.read
        for holder, changed in self.changes:
            tallied = {name: value for name, value in changed.items() if _key(holder, name) in only_tallied}
            old = [holder.held.get(name, MISSING) for name in tallied]
            if tallied and all(type(each) in (int, float) for each in [*old, *tallied.values()]):
                amounts = {name: value - holder.held[name] for name, value in tallied.items()}
                self.counts.append(self._effect(_add, holder.target, amounts))
            elif tallied and holder.is_collection and all(each is MISSING for each in old):
                tensors = templates.tensor_count
                effect = self._effect(_extend, holder.target, tallied)
                (self.counts if tensors == templates.tensor_count else self.replayed).append(effect)
            else:
                tallied = {}
            self.tallies.update(_key(holder, name) for name in tallied)
            if rest := {name: value for name, value in changed.items() if name not in tallied}:
                action, values = (_refill, entries(holder.target)) if holder.is_collection else (assign, rest)
                self.replayed.append(self._effect(action, holder.target, values))
        assigned = {_key(holder, name) for holder, changed in self.changes if holder.scope for name in changed}
        # What is assigned and never read may hold anything beforehand.
        self.ignored = assigned - survey.usage.read - survey.usage.tallied

    def keep_flags(self, tracer: Tracer, arguments: Sequence[Tensor]) -> None:
        """Parameters that the code froze or thawed stay so."""
        for real, made, _ in tracer.captured.values():
            if made._requires_grad != real._requires_grad and made.is_leaf and id(real) not in map(id, arguments):
                self.replayed.append(self._effect(assign, real, {"requires_grad": made._requires_grad}))

    def _effect(self, action: Callable[[Any, Any], None], changed: Any, values: dict[Any, Any]) -> Effect:
        target = self._templates.reference(changed)
        parts = {name: self._templates.of(value) for name, value in values.items()}
        return lambda call: functools.partial(action, target(call), {name: part(call) for name, part in parts.items()})
