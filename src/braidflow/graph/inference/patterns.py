"""Finds the layer norms, GELUs and attentions that exporters write as several ops, and puts our records in."""

from __future__ import annotations

import itertools
import math
from typing import Any

from braidflow.core.meta import Layout, number_meta
from braidflow.graph.inference.matching import Matcher
from braidflow.graph.inference.weights import Weights
from braidflow.graph.ir import Computation, Node, Value
from braidflow.ops import namespace
from braidflow.ops.activations import gelu
from braidflow.ops.attention import ATTENTION, scaled_dot_product_attention
from braidflow.ops.layer_norms import layer_norm
from braidflow.tensor import Tensor
from braidflow.tensor.execution import is_scheduled


def _scaled(graph: Matcher, value: Value) -> tuple[Any, float]:
    """What it is a constant multiple of, and the factor."""
    node = graph.producer(value, "true_divide")
    divisor = node and graph.number(node.inputs[1])
    pairs = [(node.inputs[0], 1 / divisor)] if node and divisor else graph.either_way(value, "mul")
    for source, factor in pairs:
        if type(source) is Value and source.meta is value.meta and (number := graph.number(factor)) is not None:
            return source, number
    return value, 1.0


def _is_gate(graph: Matcher, gate: Any, input: Any) -> bool:
    """Whether it is 1 + erf(input / sqrt(2)), as nearly as its type can say."""
    for error, one in graph.either_way(gate, "add"):
        if (node := graph.producer(error, "erf")) and graph.number(one) == 1:
            source, factor = _scaled(graph, node.inputs[0])
            return source is input and math.isclose(factor, 0.5**0.5, rel_tol=namespace.finfo(gate.meta.dtype).eps)
    return False


def _gelu(graph: Matcher, result: Value) -> Tensor | None:
    for inner, third in graph.either_way(result, "mul"):
        node = graph.producer(inner, "mul")
        for input, gate, half in itertools.permutations((*node.inputs, third)) if node else ():
            if _is_gate(graph, gate, input) and graph.number(half) == 0.5 and input.meta is result.meta:
                return gelu(graph.tensor(input))
    return None


def _mean(graph: Matcher, value: Any) -> tuple[Any, int]:
    """What it is the mean of, and over how many last dimensions."""
    if (node := graph.producer(value, "mean")) is None:
        return None, 0
    (input,), (dims, keepdim) = node.inputs, node.attributes
    is_last = keepdim and sorted(dims) == [*range(input.meta.ndim - len(dims), input.meta.ndim)]
    return (input, len(dims)) if is_last else (None, 0)


def _centred(graph: Matcher, value: Any) -> tuple[Any, int]:
    node = graph.producer(value, "sub")
    input, count = _mean(graph, node and node.inputs[1])
    return (input, count) if node and input is node.inputs[0] else (None, 0)


def _normalized(graph: Matcher, value: Any) -> tuple[Value, int, float] | None:
    """The input, the number of dimensions and the epsilon of (x - mean) / sqrt(variance + epsilon)."""
    if (quotient := graph.producer(value, "true_divide")) is None:
        return None
    (input, count), root = _centred(graph, quotient.inputs[0]), graph.producer(quotient.inputs[1], "sqrt")
    for variance, epsilon in graph.either_way(root.inputs[0], "add") if root and count else ():
        squares, summed = _mean(graph, variance)
        if summed != count or (square := graph.producer(squares, "pow", "mul")) is None:
            continue
        base, other = square.inputs
        is_square = graph.number(other) == 2 if square.op.name == "pow" else other is base
        if is_square and _centred(graph, base) == (input, count) and graph.number(epsilon) is not None:
            return (input, count, graph.number(epsilon)) if input.meta is value.meta else None
    return None


def _layer_norm(graph: Matcher, result: Value) -> Tensor | None:
    """It matches after the division, the weight and the bias in turn; the earlier matches then have no reader."""

    def parts(value: Any, name: str) -> list[tuple[Any, Any]]:
        pairs = graph.either_way(value, name)
        return [(value, None), *(pair for pair in pairs if type(pair[0]) is Value and graph.only_reader(pair[0]))]

    for scaled, bias in parts(result, "add"):
        for plain, weight in parts(scaled, "mul"):
            if (found := _normalized(graph, plain)) is None:
                continue
            input, count, epsilon = found
            shape = tuple(input.meta.shape[-count:])
            given = [each for each in (weight, bias) if each is not None]
            if all(type(each) is Value and each.meta is input.meta.like(shape) for each in given):
                return layer_norm(graph.tensor(input), shape, graph.tensor(weight), graph.tensor(bias), epsilon)
    return None


def _same_rows(graph: Matcher, value: Value) -> Value:
    """What it is a reshape of, if that keeps the rows. Before opset 13, a softmax lies between two such."""
    while (node := graph.producer(value, "window")) and graph.only_reader(value):
        whole, layout, offset = node.attributes[0]
        is_all = whole.contiguous and layout.contiguous and not offset and whole.meta.numel == layout.meta.numel
        if not is_all or whole.meta.shape[-1:] != layout.meta.shape[-1:] or whole.meta.dtype is not layout.meta.dtype:
            break
        value = node.inputs[0]
    return value


def _has_attention(result: Value, depth: int, keys: int, is_masked: bool) -> bool:
    *batch, queries, width = result.meta.shape
    sizes = (queries, depth), (keys, depth), (keys, width), (queries, keys)
    *factors, mask = (Layout(result.meta.like((*batch, *size))) for size in sizes)
    inputs = [*factors, mask if is_masked else None, number_meta(1.0), None, None, None, None]
    return is_scheduled(ATTENTION, inputs, (False, None))


def _attention(graph: Matcher, result: Value) -> Tensor | None:
    if (second := graph.producer(result, "matmul")) is None:
        return None
    weights, value = second.inputs
    softmax = graph.producer(_same_rows(graph, weights), "softmax")
    if softmax is None or softmax.attributes[0] != softmax.inputs[0].meta.ndim - 1 or not weights.meta.numel:
        return None
    masked = _same_rows(graph, softmax.inputs[0])
    for scores, mask in [(masked, None), *graph.either_way(masked, "add")]:
        if type(scores) is not Value or (mask is not None and type(mask) is not Value):
            continue
        product, scale = _scaled(graph, scores)
        first = graph.producer(product, "matmul")
        # Scores that something else needs would be computed twice.
        is_private = all(graph.only_reader(each) for each in (product, scores, masked, softmax.outputs[0], weights))
        if first is None or not is_private or not product.meta is masked.meta is weights.meta:
            continue
        (query, of_query), (key, of_key) = (_scaled(graph, each) for each in first.inputs)
        if not 0 < abs(scale := scale * of_query * of_key) < math.inf:
            continue
        # Without a kernel of its own, it would only become the same ops again.
        if not _has_attention(result, query.meta.shape[-1], weights.meta.shape[-1], mask is not None):
            return None
        if mask is not None:
            # ONNX gives NaN for a row that is all minus infinity, where our attention would give zeros.
            mask = graph.tensor(mask).to(weights.meta.dtype)
            peak = mask.amax(-1, True).expand(mask.shape)
            mask = mask + (peak - peak)
        turned = graph.tensor(key).transpose(-1, -2)
        return scaled_dot_product_attention(graph.tensor(query), turned, graph.tensor(value), mask, scale=scale)
    return None


def replace_patterns(computation: Computation, weights: Weights) -> Computation:
    if not any(node.op.name in ("erf", "sqrt", "softmax") for node in computation.nodes):
        return computation
    graph = Matcher(computation, weights)

    def replacement(node: Node) -> Tensor | None:
        result = node.outputs[0]
        if not result.meta.dtype.is_floating_point or not result.meta.numel or result in graph.known:
            return None
        found = (rule(graph, result) for rule in (_gelu, _layer_norm, _attention))
        return next((each for each in found if each is not None), None)

    return graph.rewritten(replacement)
