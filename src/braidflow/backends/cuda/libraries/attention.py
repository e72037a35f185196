"""Attention on 16-bit floats, and its gradients, by cuDNN.

Dropout is declined, since cuDNN draws other numbers than the CPU. So is a mask, which can hide every key from a query:
that must give zeros, and one log-sum-exp cannot stand for such a row.
"""

from __future__ import annotations

import math
from typing import Any

from braidflow.backends import cudnn as switches
from braidflow.backends.common.elementwise import copy, map_elements
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.cuda.libraries import SCHEDULES
from braidflow.backends.cuda.libraries.cudnn_graphs import NUMBER, Call, Operation, Port, plan
from braidflow.backends.gpu.steps import LIBRARY_ALIGNMENT
from braidflow.core import dtypes
from braidflow.kernel import Value
from braidflow.kernel.transcendental import log

# Rows are read in vectors of this many elements.
_STEP = LIBRARY_ALIGNMENT // 2
_WIDEST_HEAD = 256


def _add_forward(graph: Any, causal: bool, **tensors: Any) -> list[Any]:
    return graph.sdpa(**tensors, use_causal_mask=causal, generate_stats=True)


def _add_backward(graph: Any, causal: bool, deterministic: bool, **tensors: Any) -> list[Any]:
    return graph.sdpa_backward(**tensors, use_causal_mask=causal, use_deterministic_algorithm=deterministic)


FORWARD = Operation("sdpa", _add_forward, validation_needs_gpu=True)
BACKWARD = Operation("sdpa_backward", _add_backward, validation_needs_gpu=True)


def _is_supported(query: Operand, value: Operand, mask: Operand | None, seed: Operand | None) -> bool:
    widths = all(width % _STEP == 0 and width <= _WIDEST_HEAD for width in (query.shape[-1], value.shape[-1]))
    return mask is None and seed is None and query.dtype.itemsize == 2 and widths and value.shape[-2] > 1


def _as_it_lies(operand: Operand) -> Port | None:
    """As (batch, head, row, column), if cuDNN can use this memory."""
    dense = _dense(operand)
    if (view := operand.view(dense.shape) if operand.numel else None) is None:
        return None
    steps = [own if size > 1 else usual for size, own, usual in zip(dense.shape, view.strides, dense.strides)]
    fits = steps[-1] == 1 and all(step > 0 and step % _STEP == 0 for step in steps[:-1])
    return dense._replace(strides=tuple(steps)) if fits else None


def _dense(operand: Operand) -> Port:
    *batch, heads, rows, columns = (1, *operand.shape)
    return Port.dense(operand.dtype, (math.prod(batch), heads, rows, columns))


def _ports(operands: dict[str, Operand]) -> dict[str, Port]:
    return {name: _as_it_lies(each) or _dense(each) for name, each in operands.items()}


def _statistics(query: Operand) -> Port:
    return Port.dense(dtypes.float32, (*_dense(query).shape[:3], 1))


def _launch(
    program: Program, call: Call, inputs: dict[str, Operand], outputs: dict[str, Operand], **others: Operand
) -> None:
    """What cuDNN cannot use where it lies goes through a dense temporary."""
    moved = {
        name: program.temporary(each.shape, each.dtype)
        for name, each in (inputs | outputs).items()
        if _as_it_lies(each) is None
    }
    for name in filter(moved.__contains__, inputs):
        copy(program, moved[name], inputs[name])
    call.launch(program, **inputs | outputs | moved, **others)
    for name in filter(moved.__contains__, outputs):
        copy(program, outputs[name], moved[name])


def _forward(program: Program, query: Operand, key: Operand, value: Operand, mask: Operand | None, *rest: Any) -> Any:
    scale, seed, *_, causal, _ = rest
    if not _is_supported(query, value, mask, seed):
        return NotImplemented
    inputs, outputs = {"q": query, "k": key, "v": value}, {"o": program.output(0)}
    ports = _ports(inputs) | {"attn_scale": NUMBER}, _ports(outputs) | {"stats": _statistics(query)}
    if (call := plan(program, FORWARD, *ports, causal)) is None:
        return NotImplemented
    # A weight is exp(score - peak) * reciprocal. With the log-sum-exp for a peak, the exponentials sum to 1.
    _launch(program, call, inputs, outputs, attn_scale=scale, stats=program.output(1))
    return copy(program, program.output(2), 1.0)


def _log_sum_exp(peak: Value, reciprocal: Value) -> Value:
    return peak - log(reciprocal)


def _backward(program: Program, incoming: Operand, query: Operand, key: Operand, value: Operand, *rest: Any) -> Any:
    mask, attended, peak, reciprocal, scale, seed, *_, causal, order, _ = rest
    if not _is_supported(query, value, mask, seed) or incoming.dtype is not query.dtype:
        return NotImplemented
    back = sorted(range(len(order)), key=order.__getitem__)
    inputs = {"q": query, "k": key, "v": value, "o": attended, "dO": incoming}
    outputs = {name: program.output(index).permute(back) for index, name in enumerate(("dQ", "dK", "dV"))}
    ports = _ports(inputs) | {"stats": _statistics(query), "attn_scale": NUMBER}
    deterministic = bool(switches.deterministic or switches.all_deterministic)
    if (call := plan(program, BACKWARD, ports, _ports(outputs), causal, deterministic)) is None:
        return NotImplemented
    map_elements(program, _log_sum_exp, [stats := program.temporary(peak.shape, dtypes.float32)], [peak, reciprocal])
    return _launch(program, call, inputs, outputs, stats=stats, attn_scale=scale)


SCHEDULES.update(scaled_dot_product_attention=_forward, scaled_dot_product_attention_backward=_backward)
