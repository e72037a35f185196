"""Computes forward values again in the backward pass, so that they need not be kept until then.

That applies to the regions that the user marked, and to cheap functions of a value that is kept in any case.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from braidflow.graph.ir import Computation, Node, Value, producers
from braidflow.graph.passes.fusion import is_pointwise
from braidflow.ops.convolution import WEIGHT_GRAD

_CHEAP = {"batch_norm_apply", "relu", "hardtanh", "leaky_relu", "leaky_relu_from_result", "add", "mul"}
_LONGEST_CHAIN = 3
# Smaller values cost little to keep.
_FEWEST_ELEMENTS = 1 << 15
# Computing an element again takes as long as about 20 multiply-adds.
_LEAST_PRODUCTS = 128


def _copies(
    value: Value, source: dict[Value, Node], repeats: Callable[[Value], bool], made: dict[Value, Value]
) -> list[Node]:
    """New nodes that compute `value`, going back as far as `repeats` says. Their results are noted in `made`."""
    nodes, stack = [], [value]
    while stack:
        node = source[stack[-1]]
        missing = [each for each in node.operands if each not in made and repeats(each)]
        if missing:
            stack += missing
        elif stack.pop() not in made:
            outputs = tuple([Value(each.layout) for each in node.outputs])
            nodes.append(node.reading(made)._replace(outputs=outputs, backward=True, region=0))
            made.update(zip(node.outputs, outputs))
    return nodes


def recompute_regions(computation: Computation) -> Computation:
    """The ops are repeated, and not the Python code: random numbers are the same, and state changes once."""
    source = producers(node for node in computation.nodes if node.region and not node.backward)
    if not source:
        return computation
    # What the rest of the forward pass reads is where another region starts from.
    for node in computation.nodes:
        for value in () if node.backward else node.operands:
            if value in source and source[value].region != node.region and node.region:
                del source[value]
    nodes, made = [], dict[Value, Value]()
    for node in computation.nodes:
        if node.backward:
            for value in node.operands:
                if value in source and value not in made:
                    nodes += _copies(value, source, source.__contains__, made)
            node = node.reading({value: made[value] for value in node.operands if value in source})
        nodes.append(node)
    return computation._replace(nodes=nodes)


def _is_light(node: Node) -> bool:
    """Whether it is a weight gradient that a pass over its image would slow by much."""
    if node.op is not WEIGHT_GRAD:
        return False
    grad, image = (each.meta.numel for each in node.inputs)
    return grad * math.prod(node.outputs[0].meta.shape[1:]) < _LEAST_PRODUCTS * image


def recompute_cheap_values(computation: Computation) -> Computation:
    kept = {value for node in computation.nodes if node.backward for value in node.operands}
    source = producers(node for node in computation.nodes if not node.backward)
    outputs = set(computation.results)
    # How many steps a value is from the one that stays.
    distance: dict[Value, int] = {}
    for value, node in source.items():
        if node.op.name not in _CHEAP or value.meta.numel < _FEWEST_ELEMENTS or value in outputs:
            continue
        large = [each for each in node.operands if each.meta.numel * 16 > value.meta.numel]
        if len(large) == 1 and large[0].meta is value.meta:
            steps = distance.get(large[0], 0 if large[0] in kept else _LONGEST_CHAIN) + 1
            if steps <= _LONGEST_CHAIN:
                distance[value] = steps
    nodes, shared = [], dict[Value, Value]()
    for node in computation.nodes:
        if node.backward and not _is_light(node):
            # An elementwise reader gets its own, which is then fused with it and never stored.
            made = {} if is_pointwise(node) else shared
            for value in node.operands:
                if value in distance and value not in made:
                    nodes += _copies(value, source, distance.__contains__, made)
            node = node.reading(made)
        nodes.append(node)
    return computation._replace(nodes=nodes)
