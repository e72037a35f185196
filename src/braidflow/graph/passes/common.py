"""Removes repeated work: nodes that an earlier one equals, and copies that change nothing."""

from __future__ import annotations

from typing import Any

from braidflow.core import strides
from braidflow.graph.ir import Computation, Node, Value
from braidflow.ops.copying import COPY


def _is_plain_copy(node: Node) -> bool:
    if node.op is not COPY or type(node.inputs[0]) is not Value:
        return False
    source, result = node.inputs[0].layout, node.outputs[0].layout
    return source.meta is result.meta and strides.equivalent(source.meta.shape, source.strides, result.strides)


def share_common_work(computation: Computation, keeps_recomputation: bool = False) -> Computation:
    """With `keeps_recomputation`, the backward pass shares nothing with the forward one."""
    nodes, replacements = [], dict[Value, Value]()
    seen: dict[tuple[Any, ...], Node] = {}
    for node in computation.nodes:
        node = node.reading(replacements)
        # By their text, since 1, 1.0 and True are equal, and so are 0.0 and -0.0.
        inputs = [each if type(each) is Value else repr(each) for each in node.inputs]
        numbers = [repr(each) for each in node.attributes if isinstance(each, int | float)]
        # A fill is quicker to repeat than to keep, and then to copy for each write into it.
        key = node.op, *inputs, node.attributes, *numbers, keeps_recomputation and node.backward
        earlier = seen.setdefault(key, node) if node.operands and not node.op.communication else node
        if _is_plain_copy(node):
            replacements[node.outputs[0]] = node.inputs[0]
        elif earlier is not node:
            replacements.update(zip(node.outputs, earlier.outputs))
        else:
            nodes.append(node)
    return computation.rewritten(nodes, replacements)
