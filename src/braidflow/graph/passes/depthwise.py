"""Joins the CPU's depthwise convolutions with their neighbours. They wait for memory, so each image not read is a gain.

The two gradients become one kernel, since both slide over the result's gradient. An image that is a cheap function of
another, as after a batch norm and a ReLU, is never stored: its readers compute it as they go.
"""

from __future__ import annotations

import collections
from typing import Any

from braidflow.graph.ir import FUSED, Computation, Node, Value
from braidflow.kernel.formula import STORE, Fusion, Head
from braidflow.ops.convolution import CONVOLUTION, TRANSPOSED, WEIGHT_GRAD

_GRADIENTS = "depthwise_gradients"
_CHEAP = {"batch_norm_apply", "relu", "hardtanh", "leaky_relu", "add", "mul"}
# The pixels are computed again for the backward pass.
_MOST_STEPS = 3


def _as_fused(node: Node) -> Node:
    if node.op is FUSED:
        return node
    result = node.outputs[0].meta
    head = Head(node.op.name, len(node.inputs), node.attributes, result.dtype)
    return node._replace(op=FUSED, attributes=(Fusion(STORE, result.shape, (), head),), label=node.name)


def _depthwise_form(node: Node, name: str) -> Any:
    """The form of the depthwise convolution of this name that the node starts with, if it does."""
    head = node.attributes[0].head if node.op is FUSED else None
    if (head or node.op).name != name:
        return None
    form, (image, weight) = (head or node).attributes[0], (each.meta for each in node.inputs[:2])
    is_usable = image.dtype.is_floating_point and image.numel and not image.device.is_accelerator
    return form if is_usable and form.groups > 1 and weight.shape[:2] == (form.groups, 1) else None


def _with_head(node: Node, inputs: tuple[Any, ...], **changes: Any) -> Node:
    """`inputs` replace those of the head."""
    (fusion,) = node.attributes
    head = fusion.head._replace(input_count=len(inputs), **changes)
    return node._replace(
        inputs=(*inputs, *node.inputs[fusion.head.input_count :]), attributes=(fusion._replace(head=head),)
    )


def _both_gradients(of_input: Node, of_weight: Node) -> Node | None:
    of_input, (grad, image), (result,) = _as_fused(of_input), of_weight.inputs, of_weight.outputs
    _, weight, bias = of_input.inputs[:3]
    if bias is not None or weight.meta is not result.meta or of_input.attributes[0].shape != image.meta.shape:
        return None
    attributes = of_weight.attributes[0], STORE
    node = _with_head(of_input, (image, grad, weight), name=_GRADIENTS, attributes=attributes, own_outputs=1)
    return node._replace(outputs=(*node.outputs, result), label=f"{node.label}+{of_weight.name}")


def _pair_gradients(nodes: list[Node]) -> list[Node]:
    """A pair takes the place of its later node, so the earlier one must not have been read by then."""
    result: dict[int, Node] = {}
    waiting: dict[tuple[Any, ...], int] = {}
    read: set[Value] = set()
    for position, node in enumerate(nodes):
        read.update(node.operands)
        result[position] = node
        is_of_weight = node.op is WEIGHT_GRAD
        if form := node.attributes[0] if is_of_weight else _depthwise_form(node, TRANSPOSED.name):
            key = node.inputs[0], form, node.backward, node.part
            earlier = waiting.pop((not is_of_weight, *key), None)
            if earlier is None:
                waiting[(is_of_weight, *key)] = position
            elif read.isdisjoint(nodes[earlier].outputs):
                if both := _both_gradients(*[nodes[earlier], node][:: 1 if is_of_weight else -1]):
                    result[position] = both
                    del result[earlier]
    return list(result.values())


def _is_prologue(node: Node) -> bool:
    if node.op is not FUSED or node.attributes[0].head or node.attributes[0].formula.folds or len(node.outputs) != 1:
        return False
    image, *sides = node.inputs
    result = node.outputs[0].meta
    if type(image) is not Value or image.meta is not result or result.ndim < 3:
        return False
    by_channel = (result.shape[1], *[1] * (result.ndim - 2))
    shapes = [each.meta.shape for each in sides if type(each) is Value and each.meta.numel > 1]
    is_cheap = len(node.attributes[0].formula.steps) <= _MOST_STEPS and _CHEAP.issuperset(node.label.split("+"))
    return is_cheap and all(shape in (by_channel, (1, *by_channel)) for shape in shapes)


def _takes_prologue(node: Node, image: Value) -> bool:
    if node.inputs[0] is not image or node.operands.count(image) > 1:
        return False
    if _depthwise_form(node, CONVOLUTION.name):
        return True
    return node.op is FUSED and getattr(node.attributes[0].head, "name", None) == _GRADIENTS


def _after(prologue: Node, node: Node) -> Node:
    node, (image, *sides) = _as_fused(node), prologue.inputs
    head = node.attributes[0].head
    name = _GRADIENTS if head.name == _GRADIENTS else "depthwise_with_prologue"
    attributes = head.attributes[0], prologue.attributes[0].formula
    node = _with_head(node, (image, *node.inputs[1:3], *sides), name=name, attributes=attributes)
    return node._replace(label="+".join(dict.fromkeys(f"{prologue.label}+{node.label}".split("+"))))


def join_depthwise(computation: Computation) -> Computation:
    """For a fused computation."""
    nodes, results = _pair_gradients(list(computation.nodes)), set(computation.results)
    readers = collections.defaultdict(list)
    for node in nodes:
        for value in node.operands:
            readers[value].append(node)
    prologues = {
        image: node
        for node in nodes
        for image in node.outputs[:1]
        if _is_prologue(node) and image not in results and all(_takes_prologue(each, image) for each in readers[image])
    }
    kept = [node for node in nodes if prologues.keys().isdisjoint(node.outputs)]
    return computation._replace(
        nodes=[_after(prologues[node.inputs[0]], node) if prologues.keys() & node.operands else node for node in kept]
    )
