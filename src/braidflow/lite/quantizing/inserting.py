"""Puts QuantizeLinear and DequantizeLinear nodes into a float model."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import helper

from braidflow.lite.optimizing.editing import Editor, attribute, kind, optional
from braidflow.lite.quantizing.calibration import STEPS
from braidflow.lite.quantizing.selecting import Selection

# The product of two scales must be a normal float32.
_SMALLEST_SCALE = 1e-18
# A runtime may add the bias to its int32 sums.
_LARGEST_BIAS = 2**28


def _node(editor: Editor, op: str, inputs: list[str], stem: str, **attributes: Any) -> Any:
    output = editor.fresh_name(stem)
    return helper.make_node(op, inputs, [output], f"{output}_{op}", **attributes)


def _parameters(editor: Editor, stem: str, scale: Any, zero_point: np.ndarray) -> list[str]:
    named = {"scale": np.asarray(scale, np.float32), "zero_point": zero_point}
    return [editor.new_constant(f"{stem}_{name}", array) for name, array in named.items()]


def _as_integers(editor: Editor, node: Any, position: int, scales: np.ndarray, axis: int, element: type) -> Any:
    """The node that now makes this input."""
    name = node.input[position]
    values = editor.array(name)
    steps = scales.astype(np.float64).reshape(-1, *[1] * (values.ndim - 1 - axis))
    integers = editor.new_constant(f"{name}_quantized", np.rint(values / steps).astype(element))
    inputs = [integers, *_parameters(editor, name, scales, np.zeros(len(scales), element))]
    made = _node(editor, "DequantizeLinear", inputs, f"{name}_dequantized", axis=axis)
    node.input[position] = made.output[0]
    return made


def _weights(editor: Editor, node: Any, input_scale: np.float32) -> list[Any]:
    weight, bias = editor.array(node.input[1]), optional(node.input, 2)
    axis = 0 if kind(node) == "Conv" or attribute(node, "transB", 0) else 1
    scales = np.abs(np.moveaxis(weight, axis, 0)).reshape(weight.shape[axis], -1).max(1).astype(np.float64) / 127
    has_bias = bias in editor.constants and tuple(editor.constants[bias].dims) == scales.shape
    has_bias = has_bias and attribute(node, "alpha", 1.0) == attribute(node, "beta", 1.0) == 1
    if has_bias:
        scales = np.maximum(scales, np.abs(editor.array(bias)).astype(np.float64) / input_scale / _LARGEST_BIAS)
    scales = np.maximum(scales, _SMALLEST_SCALE).astype(np.float32)
    made = [_as_integers(editor, node, 1, scales, axis, np.int8)]
    return [*made, _as_integers(editor, node, 2, scales * input_scale, 0, np.int32)] if has_bias else made


def insert_conversions(editor: Editor, selection: Selection, ranges: Mapping[str, tuple[float, float]]) -> None:
    # A tensor that was always zero gets the range from 0 to 1.
    scales = {
        name: np.float32(max(((high - low) or 1) / STEPS, _SMALLEST_SCALE)) for name, (low, high) in ranges.items()
    }
    # By the identity of the node that they go before.
    before: dict[int, list[Any]] = collections.defaultdict(list)
    for node in selection.products:
        before[id(node)] += _weights(editor, node, scales[node.input[0]])
    positions = {id(node): position for position, node in enumerate(editor.nodes)}
    for name, readers in selection.readers.items():
        zero_point = np.array(min(round(-ranges[name][0] / float(scales[name])), STEPS), np.uint8)
        parameters = _parameters(editor, name, scales[name], zero_point)
        down = _node(editor, "QuantizeLinear", [name, *parameters], f"{name}_quantized")
        up = _node(editor, "DequantizeLinear", [down.output[0], *parameters], f"{name}_dequantized")
        before[min(map(id, readers), key=positions.__getitem__)] += [down, up]
        for node in readers:
            node.input[:] = [up.output[0] if each == name else each for each in node.input]
    editor.nodes = [each for node in editor.nodes for each in (*before[id(node)], node)]
