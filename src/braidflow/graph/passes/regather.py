"""Gathers a split input again for each micro-batch and direction, just before its use, so that it is soon freed."""

from __future__ import annotations

import collections

from braidflow.core.sbp import broadcast
from braidflow.graph.ir import WINDOW, Computation, Node, Value
from braidflow.graph.passes.dead_code import remove_dead_code
from braidflow.graph.passes.schedule import is_conversion
from braidflow.ops.copying import COPY


def _gathers(node: Node) -> bool:
    if not is_conversion(node):
        return False
    pairs = zip(node.operands[0].meta.device.sbp or (), node.outputs[0].meta.device.sbp or ())
    return any(old.dim is not None and new is broadcast for old, new in pairs)


def gather_at_use(computation: Computation) -> Computation:
    """Views and conversions of the gathered value are repeated with it."""
    inputs, source = set(computation.inputs), dict[Value, Node]()
    repeated: dict[tuple[int, bool], dict[Value, Value]] = collections.defaultdict(dict)
    nodes: list[Node] = []

    def again(value: Value, reader: Node) -> Value:
        made = repeated[reader.part, reader.backward]
        if value in source and value not in made:
            node = source[value]
            operand, made[value] = again(node.inputs[0], reader), Value(value.layout)
            nodes.append(
                node._replace(inputs=(operand,), outputs=(made[value],), backward=reader.backward, part=reader.part)
            )
        return made.get(value, value)

    for node in computation.nodes:
        first = node.operands[0] if node.operands else None
        if (first in inputs and _gathers(node)) or (first in source and node.op in (WINDOW, COPY)):
            source[node.outputs[0]] = node
        else:
            node = node.reading({each: again(each, node) for each in node.operands})
        nodes.append(node)
    return remove_dead_code(computation._replace(nodes=nodes))
