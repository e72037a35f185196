"""Cuts a joint computation in two, so that the backward pass can run later, when autograd asks for it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from braidflow.core.meta import Layout
from braidflow.graph.ir import WINDOW, Computation, Node, Value, producers
from braidflow.graph.passes.dead_code import remove_dead_code
from braidflow.ops.copying import COPY


class Halves(NamedTuple):
    """The forward half's further outputs are `saved`. The backward nodes read those, `kept` inputs, and the seeds."""

    forward: Computation
    saved: list[Value]
    kept: list[Value]
    backward: list[Node]
    gradients: Sequence[Value]


def dependents(nodes: Sequence[Node], sources: Collection[Value]) -> set[Value]:
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.update(node.outputs)
    return found


def split(joint: Computation, output_count: int) -> Halves:
    """The outputs after the first `output_count` are the gradients. The seeds are not among the inputs."""
    joint = remove_dead_code(joint)
    outputs, gradients = joint.outputs[:output_count], joint.outputs[output_count:]
    needed = set(map(id, remove_dead_code(joint._replace(outputs=outputs)).nodes))
    early = [node for node in joint.nodes if id(node) in needed or not node.backward]
    late = [node for node in joint.nodes if id(node) not in needed and node.backward]
    source, inputs = producers(early), set(joint.inputs)
    wanted = [*(value for node in late for value in node.operands), *gradients]
    saved, kept, repeated = dict[Value, None](), dict[Value, None](), set[int]()
    while wanted:
        value = wanted.pop()
        node = source.get(value)
        # A window is free to take again, and saving it would copy it.
        if node is not None and (node.op is WINDOW or not node.operands):
            wanted += [] if id(node) in repeated else node.operands
            repeated.add(id(node))
        elif node is not None or value in joint.updates:
            saved[value] = None
        elif value in inputs:
            kept[value] = None
    forward = joint._replace(nodes=early, outputs=[*outputs, *saved])
    return Halves(forward, [*saved], [*kept], [node for node in early if id(node) in repeated] + late, gradients)


def backward_half(
    halves: Halves, layouts: Mapping[Value, Layout], absent: Collection[Value], present: Collection[Value]
) -> tuple[Computation, list[bool]]:
    """The inputs are the keys of `layouts`. Also returns which gradients exist, and so are among the outputs.

    The pass is linear in its seeds. So what follows from absent seeds alone is not computed: it is None or zero.
    """
    dead = dependents(halves.backward, absent) - dependents(halves.backward, present)
    replacements = {value: Value(layout) for value, layout in layouts.items()}
    inputs = list(replacements.values())
    nodes = []
    for node in halves.backward:
        if not dead.isdisjoint(node.outputs):
            continue
        for value in dead.intersection(node.operands).difference(replacements):
            layout = Layout(value.meta)
            replacements[value] = Value(layout)
            nodes.append(Node(COPY, (0,), (layout,), (replacements[value],), node.site, True))
        nodes.append(node.reading(replacements))
    outputs = [replacements.get(value, value) for value in halves.gradients if value not in dead]
    return Computation(inputs, nodes, outputs, {}), [value not in dead for value in halves.gradients]
