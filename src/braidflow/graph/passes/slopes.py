"""Computes a costly activation's slope beside the activation, which shares most of its work, and keeps that.

The slope takes the memory of the activation's input, so the pass applies only where nothing else keeps the input.
"""

from __future__ import annotations

from braidflow.core.dtypes import float32
from braidflow.core.op import REGISTRY
from braidflow.graph.ir import Computation, Node, Value, producers

# The gradient of each is the incoming one times a function of the input, so the results keep their bits.
_COSTLY = ("gelu", "gelu_tanh", "silu", "mish")
_DERIVATIVES = {f"{name}_backward" for name in _COSTLY}


def _is_derivative(node: Node, value: Value) -> bool:
    is_plain = all(each.meta is value.meta for each in node.operands)
    return node.op.name in _DERIVATIVES and node.operands[1:] == [value] and node.inputs[0] is not value and is_plain


def keep_slopes(computation: Computation) -> Computation:
    derivatives: dict[Value, Node] = {}
    kept = set(computation.results)
    for node in computation.nodes:
        for value in node.operands if node.backward else ():
            # A 16-bit slope would be rounded once more.
            if value.meta.dtype is float32 and value not in derivatives and _is_derivative(node, value):
                derivatives[value] = node
            else:
                kept.add(value)
    made = producers(node for node in computation.nodes if not node.backward)
    nodes, slopes = [], dict[Value, Value]()
    for node in computation.nodes:
        input = node.inputs[-1] if node.inputs else None
        if node.backward and input in slopes:
            node = node._replace(op=REGISTRY["mul"], inputs=(node.inputs[0], slopes[input]))
        elif node.op.name in _COSTLY and input in derivatives and input in made and input not in kept:
            slopes[input] = input.another()
            nodes.append(node._replace(op=derivatives.pop(input).op, inputs=(1.0, input), outputs=(slopes[input],)))
        nodes.append(node)
    return computation._replace(nodes=nodes)
