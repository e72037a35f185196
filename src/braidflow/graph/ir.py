"""The graph IR: ops on values that never change. Views and in-place ops appear as `window` and `overwrite`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from braidflow.core.frames import Frame
from braidflow.core.meta import Layout, TensorMeta, number_meta
from braidflow.core.op import Op
from braidflow.runtime import sites
from braidflow.sharding.boxing import Step
from braidflow.tensor import Tensor


class Value:
    """A tensor, or a number that arrives with each call.

    The layout of an input or a constant is that of its memory. For any other value it is a preference.
    """

    __slots__ = ("layout", "meta", "constant", "name")

    def __init__(self, layout: Layout, constant: Tensor | None = None, name: str = "") -> None:
        self.layout, self.meta, self.constant, self.name = layout, layout.meta, constant, name

    def another(self) -> Value:
        return Value(Layout(self.meta, self.layout.strides))


WINDOW = Op("window", ["input"], ["frame"], infer=lambda input, frame: frame.layout.meta)
# The input, with the source broadcast and converted into the frame.
OVERWRITE = Op("overwrite", ["input", "source"], ["frame"], infer=lambda input, source, frame: input)
# Only the fusion pass makes these, and it knows their results.
FUSED = Op("fused", ["*inputs"], ["fusion"], infer=lambda *arguments: None)


class Node(NamedTuple):
    """Inputs are values, constant numbers or None. An op that works in place has the new values as its last outputs."""

    op: Op
    inputs: tuple[Any, ...]
    attributes: tuple[Any, ...]
    outputs: tuple[Value, ...]
    site: tuple[int, int] = (-1, 0)
    backward: bool = False
    # Nodes with the same number, other than zero, are computed again for the backward pass.
    region: int = 0
    # What a fused node was made of.
    label: str = ""
    # The micro-batch that it belongs to.
    part: int = 0

    @property
    def name(self) -> str:
        return self.label or self.op.name

    @property
    def operands(self) -> list[Value]:
        return [each for each in self.inputs if type(each) is Value]

    @property
    def updated(self) -> Sequence[int]:
        """The positions of the inputs that the last outputs are new values of."""
        if self.op is OVERWRITE:
            return (0,)
        return self.op.updates(len(self.inputs), *self.attributes) if self.op.updates else ()

    def reading(self, replacements: Mapping[Value, Value]) -> Node:
        inputs = tuple([replacements.get(each, each) if type(each) is Value else each for each in self.inputs])
        return self._replace(inputs=inputs)


class Computation(NamedTuple):
    """`updates` gives the values that inputs hold afterwards."""

    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]
    updates: Mapping[Value, Value]

    @property
    def results(self) -> list[Value]:
        return [*self.outputs, *self.updates.values()]

    @property
    def placement_types(self) -> set[str]:
        values = (*self.inputs, *self.outputs, *(each for node in self.nodes for each in node.outputs))
        return {each.meta.device.type for each in values if each.meta.device.sbp is not None}

    @property
    def is_global(self) -> bool:
        return bool(self.placement_types)

    def rewritten(self, nodes: Sequence[Node], replacements: Mapping[Value, Value]) -> Computation:
        """With these nodes, and the replacements made among the results."""
        outputs = [replacements.get(each, each) for each in self.outputs]
        updates = {old: replacements.get(new, new) for old, new in self.updates.items()}
        return Computation(self.inputs, nodes, outputs, {old: new for old, new in updates.items() if new is not old})

    def __str__(self) -> str:
        return "\n".join(_lines(self))


def meta_of(input: Any) -> TensorMeta | None:
    return input.meta if type(input) is Value else number_meta(input)


def producers(nodes: Iterable[Node]) -> dict[Value, Node]:
    return {value: node for node in nodes for value in node.outputs}


def _lines(computation: Computation) -> Iterator[str]:
    numbers: dict[Value, int] = {}

    def named(input: Any) -> str:
        if type(input) is not Value:
            return repr(input)
        return f"%{input.name or numbers.setdefault(input, len(numbers))}" if input.constant is None else typed(input)

    def typed(value: Value) -> str:
        kind = value.meta.dtype.name + ("" if value.meta.is_number else str(list(value.meta.shape)))
        kind += "".join(f" {each}" for each in value.meta.device.sbp or ())
        return f"{named(value)}: {kind}" if value.constant is None else f"constant {kind}"

    yield from (f"input {typed(each)}" for each in computation.inputs)
    for node in computation.nodes:
        shown = [] if node.op is FUSED else zip(node.op.attributes, node.attributes)
        arguments = [*map(named, node.inputs), *(_attribute(name, value) for name, value in shown)]
        file, line = sites.resolve(node.site)
        place = f"  # {os.path.basename(file)}:{line}" + ", backward" * node.backward
        yield f"{', '.join(map(typed, node.outputs))} = {node.name}({', '.join(filter(None, arguments))}){place}"
    yield from (f"store {named(old)} = {named(new)}" for old, new in computation.updates.items())
    yield f"return {', '.join(map(named, computation.outputs))}"


def _attribute(name: str, value: Any) -> str:
    if isinstance(value, Layout) or name == "constants":
        return ""
    if isinstance(value, Frame | Step):
        return repr(value)
    if hasattr(value, "_fields"):
        fields = [item for item in value._asdict().items() if value._field_defaults.get(item[0], ...) != item[1]]
        return ", ".join(filter(None, (_attribute(*item) for item in fields)))
    return f"{name}={getattr(value, '__name__', value)}"
