"""The node of a built-in op, which saves only what the op's gradient rules ask for.

A rule's parameters are matched by name:

    grad, grads        the gradient of the first output; of all the outputs (None where nothing arrived)
    filled_grads       as `grads`, with zeros where nothing arrived
    result, results    the first output; all the outputs
    statistics         the outputs after the differentiable ones, such as indices; saves no other output
    <input>            that input; for a starred name, the list of them
    <input>_meta       its TensorMeta, which saves nothing; for a starred name, the list of them
    <attribute>        that attribute
    needs              which inputs want a gradient

The engine sums what a rule returns to the input's shape, and converts it to the input's dtype.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from braidflow._native import Handle
from braidflow.core.meta import Layout, number_meta
from braidflow.core.op import Op, Rule
from braidflow.tensor import memory
from braidflow.tensor.nodes import Edge, Gradients, Node, already_released, changed_in_place
from braidflow.tensor.saved import Packing, Saved
from braidflow.tensor.state import state

Getter = Callable[["OpNode", Gradients, Sequence[bool]], Any]


class Recipe(NamedTuple):
    """How to differentiate an op when certain inputs want gradients."""

    saved_inputs: tuple[int, ...]
    saves_results: bool
    saves_statistics: bool
    # (input position, or None for a rule that gives them all; the rule; how to get each of its arguments)
    rules: tuple[tuple[int | None, Rule, tuple[Getter, ...]], ...]


def _filled(node: OpNode, grads: Gradients, needs: Sequence[bool]) -> Gradients:
    return [
        memory.allocate(Layout(meta), "backward").zero_() if grad is None and meta.dtype.is_differentiable else grad
        for grad, meta in zip(grads, node.metas)
    ]


def _getter(op: Op, name: str, count: int, saved: set[int]) -> Getter:
    fixed: dict[str, Getter] = {
        "grad": lambda node, grads, needs: grads[0],
        "grads": lambda node, grads, needs: grads,
        "filled_grads": _filled,
        "needs": lambda node, grads, needs: needs,
        "statistics": lambda node, grads, needs: node.statistics,
        "result": lambda node, grads, needs: node.result(0),
        "results": lambda node, grads, needs: [node.result(index) for index in range(len(node.results))],
    }
    if name in fixed:
        return fixed[name]
    if name in op.attributes:
        position = list(op.attributes).index(name)
        return lambda node, grads, needs: node.attributes[position]
    stem = name.removesuffix("_meta")
    where: Any
    if f"*{stem}" in op.inputs:
        where = slice(len(op.inputs) - 1, count)
    elif stem in op.inputs:
        where = list(op.inputs).index(stem)
    else:
        raise TypeError(f"a gradient rule of {op.name} asks for {name!r}, which is no input or attribute of it")
    if stem != name:
        return lambda node, grads, needs: node.input_metas[where]
    saved.update(range(count)[where] if isinstance(where, slice) else [where])
    return lambda node, grads, needs: node.inputs[where]


@functools.lru_cache(maxsize=4096)
def recipe(op: Op, needs: tuple[bool, ...]) -> Recipe:
    assert op.gradient is not None
    chosen: list[tuple[int | None, Rule]]
    if callable(op.gradient):
        chosen = [(None, op.gradient)]
    else:
        chosen = [(index, rule) for index, rule in enumerate(op.gradient) if rule is not None and needs[index]]
    saved: set[int] = set()
    names: set[str] = set()
    rules = []
    for index, rule in chosen:
        parameters = getattr(rule, "parameters", None) or rule.__code__.co_varnames[: rule.__code__.co_argcount]
        names.update(parameters)
        rules.append((index, rule, tuple(_getter(op, name, len(needs), saved) for name in parameters)))
    return Recipe(tuple(saved), bool(names & {"result", "results"}), "statistics" in names, tuple(rules))


class OpNode(Node):
    __slots__ = ("op", "recipe", "attributes", "input_metas", "inputs", "results", "statistics", "versions", "packed")

    def __init__(self, op: Op, edges: Sequence[Edge | None], inputs: Sequence[Any], attributes: Sequence[Any]) -> None:
        """Call it before the op runs in place, and `attach` after."""
        super().__init__(edges, ())
        self.op, self.attributes = op, attributes
        self.recipe = recipe(op, tuple([edge is not None for edge in edges]))
        self.input_metas = [each._layout.meta if isinstance(each, Handle) else number_meta(each) for each in inputs]
        self.inputs: list[Any] = [None] * len(inputs)
        self.results: Sequence[Any] = ()
        self.packed = False
        self.versions: list[tuple[Any, int]] | None = []
        for index in self.recipe.saved_inputs:
            self.inputs[index] = value = inputs[index]
            if isinstance(value, Handle):
                self.versions.append((value, memory.version_counter(value)[0]))  # type: ignore[arg-type]

    def attach(self, results: Sequence[Any]) -> None:
        """Becomes the results' history."""
        self.metas = [result._layout.meta for result in results]
        for index, result in enumerate(results[: self.op.differentiable_outputs]):
            if result._layout.meta.dtype.is_differentiable:
                result._node, result._output_index, result._requires_grad = self, index, True
        self.statistics = results[self.op.differentiable_outputs :] if self.recipe.saves_statistics else ()
        if self.recipe.saves_results and self.versions is not None:
            # Aliases without history: the results themselves would form a cycle with this node.
            self.results = [memory.alias(result) for result in results]
            self.versions += [(result, result._counter[0]) for result in self.results]
        if self.versions and state.packing is not None:
            self._pack(state.packing)
        if self.statistics and self.versions is not None:
            self.versions += [(each, memory.version_counter(each)[0]) for each in self.statistics]

    def _pack(self, packing: Packing) -> None:
        self.inputs = [Saved(each, packing) if isinstance(each, Handle) else each for each in self.inputs]  # type: ignore[arg-type]
        self.results = [Saved(each, packing) for each in self.results]
        self.versions, self.packed = [], True

    def _unpacked(self) -> Any:
        """Stands in for this node while its rules run, so that the unpacked tensors last no longer."""
        name = self.name()
        inputs = [each.load(name, edge) if type(each) is Saved else each for each, edge in zip(self.inputs, self.edges)]
        results = [
            each.load(name, (self, index) if self._differentiates(index) else None)
            for index, each in enumerate(self.results)
        ]
        return SimpleNamespace(
            attributes=self.attributes,
            metas=self.metas,
            input_metas=self.input_metas,
            inputs=inputs,
            results=results,
            statistics=self.statistics,
            result=results.__getitem__,
        )

    def _differentiates(self, index: int) -> bool:
        limit = self.op.differentiable_outputs
        return self.metas[index].dtype.is_differentiable and (limit is None or index < limit)

    def result(self, index: int) -> Any:
        saved = self.results[index]
        if state.grad_enabled and self._differentiates(index):
            saved = memory.alias(saved)
            saved._node, saved._output_index, saved._requires_grad = self, index, True
        return saved

    def backward(self, grads: Gradients, needs: Sequence[bool]) -> Sequence[Any]:
        if self.versions is None:
            raise already_released(self.name())
        for tensor, version in self.versions:
            if tensor._counter[0] != version:
                raise changed_in_place(self.name(), tensor, version)
        source = self._unpacked() if self.packed else self
        outputs = [None] * len(needs)
        for index, rule, getters in self.recipe.rules:
            if index is None:
                return rule(*[getter(source, grads, needs) for getter in getters])
            if needs[index]:
                outputs[index] = rule(*[getter(source, grads, needs) for getter in getters])
        return outputs

    def release(self) -> None:
        if self.versions or self.packed or self.recipe.saves_statistics:
            self.inputs, self.results, self.statistics, self.versions = [], (), (), None

    def name(self) -> str:
        return self.op.name.title().replace("_", "") + "Backward0"
