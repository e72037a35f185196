"""Packs constant weights once, in the order in which the CPU's microkernel reads them."""

from __future__ import annotations

from typing import Any

from braidflow.backends.cpu import winograd
from braidflow.backends.cpu.convolution import uses_winograd
from braidflow.backends.cpu.packed import panels_for
from braidflow.backends.cpu.product.prepacked import Panels
from braidflow.core import dtypes
from braidflow.core.convolution import Convolution
from braidflow.core.devices import CPU
from braidflow.core.meta import TensorMeta
from braidflow.core.op import Op
from braidflow.graph.inference.weights import Constants, Weights
from braidflow.graph.ir import Computation, Node, Value
from braidflow.ops.convolution import CONVOLUTION
from braidflow.ops.matmul import LINEAR
from braidflow.ops.padding import pad
from braidflow.tensor import Tensor

# Only passes make these, and they know their results. Bytes give int32 sums, and an image is padded with `padding`.
_INPUTS = ["input", "packed", "bias"]
PACKED_CONVOLUTION = Op("packed_convolution", _INPUTS, ["panels", "padding", "shape", "form"], infer=lambda *_: None)
PACKED_LINEAR = Op("packed_linear", _INPUTS, ["panels"], infer=lambda *_: None)


def packed(weight: Tensor, panels: Panels) -> Tensor:
    groups, count, chunks, taps, steps, width, step = panels.shape
    matrix = weight.movedim(1, -1).reshape(groups, panels.columns, taps, panels.run)
    margins = 0, chunks * panels.depth - panels.run, 0, 0, 0, count * width - panels.columns
    cut = (pad(matrix, margins) if any(margins) else matrix).view(groups, count, width, taps, chunks, steps, step)
    return cut.permute(0, 1, 4, 3, 5, 2, 6).contiguous()


def form_of(node: Node) -> Convolution | None:
    return node.attributes[0] if node.op is CONVOLUTION else None


def is_packable(node: Node) -> bool:
    """A depthwise convolution has a kernel of its own, which reads few weights."""
    if node.op not in (CONVOLUTION, LINEAR):
        return False
    weight: TensorMeta = node.inputs[1].meta
    form = form_of(node)
    is_depthwise = form is not None and form.groups > 1 and weight.shape[:2] == (form.groups, 1)
    is_empty = not weight.numel or not node.outputs[0].meta.numel
    return weight.device is CPU and weight.dtype is dtypes.float32 and not is_depthwise and not is_empty


def packed_node(
    node: Node, input: Value, weight: Tensor, panels: Panels, bias: Any, result: Value, padding: int = 0
) -> Node:
    """In place of a convolution or a linear layer."""
    form, shape = form_of(node), tuple(node.inputs[1].meta.shape)
    op, attributes = (
        (PACKED_LINEAR, (panels,)) if form is None else (PACKED_CONVOLUTION, (panels, padding, shape, form))
    )
    return node._replace(
        op=op, inputs=(input, Value(weight._layout, weight), bias), attributes=attributes, outputs=(result,)
    )


def pack_weights(computation: Computation, weights: Weights) -> Computation:
    known = Constants(computation.nodes, weights)

    def rewritten(node: Node) -> Node:
        if not is_packable(node) or node.inputs[1] not in known or node.inputs[0] in known:
            return node
        input, weight, bias = node.inputs
        shape, form = tuple(weight.meta.shape), form_of(node)
        is_winograd = form is not None and uses_winograd(node.outputs[0].meta, weight.meta, form)
        panels = winograd.panels_of(*shape[:2]) if is_winograd else panels_for(dtypes.float32, shape, form)
        made = known.derived(weight, panels, lambda tensor: packed(tensor, panels))
        return packed_node(node, input, made, panels, bias, node.outputs[0])

    return computation._replace(nodes=[*map(rewritten, computation.nodes)])
