"""Batch normalisation in training, and its gradients, by cuDNN. Graphs split both into stages and fuse those."""

from __future__ import annotations

import math
from typing import Any

from braidflow.backends.common.elementwise import arranged, copy, followed_order, map_elements
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import GPU_SCHEDULES, Program
from braidflow.backends.cuda.libraries import SCHEDULES
from braidflow.backends.cuda.libraries.cudnn_graphs import NUMBER, Operation, Port, plan
from braidflow.core import dtypes
from braidflow.core.shapes import Shape
from braidflow.core.strides import channels_last_order
from braidflow.kernel import Value
from braidflow.kernel.math import maximum


def _add_forward(graph: Any, **tensors: Any) -> list[Any]:
    return graph.batchnorm(**tensors, in_running_mean=None, in_running_var=None, momentum=None)[:3]


FORWARD = Operation("batchnorm", _add_forward)
BACKWARD = Operation("batchnorm_backward", lambda graph, **tensors: graph.batchnorm_backward(**tensors))


def _layout(result: Operand) -> tuple[Shape | None, Port, Port]:
    """The order of a result that is channels-last or row-major, and the ports of an image and of a vector."""
    (images, channels, *size), is_last = result.shape, result.is_dense(channels_last_order(result.ndim))
    shape = (images, channels, math.prod(size[:-1]), math.prod(size[-1:]))
    ports = (
        Port.dense(element, sizes, channels_last_order(4) if is_last else None)
        for element, sizes in ((result.dtype, shape), (dtypes.float32, (1, channels, 1, 1)))
    )
    return channels_last_order(result.ndim) if is_last else None, next(ports), next(ports)


def _vector(program: Program, given: Operand | None, channels: int, default: float) -> Operand:
    if given is not None:
        return arranged(program, given, None, dtypes.float32)
    copy(program, filled := program.temporary((channels,), dtypes.float32), default)
    return filled


def _unbiased_variance(inverse_deviation: Value, eps: Value, correction: Value) -> Value:
    return maximum(1 / (inverse_deviation * inverse_deviation) - eps, 0) * correction


def _forward(program: Program, input: Operand, weight: Operand | None, bias: Operand | None, eps: Operand) -> Any:
    result, channels = program.output(0, followed_order(program)), input.shape[1]
    order, image, vector = _layout(result)
    inputs = {"input": image, "scale": vector, "bias": vector, "epsilon": NUMBER}
    outputs = {"result": image, "mean": vector, "inverse_deviation": vector}
    call = plan(program, FORWARD, inputs, outputs) if result.is_dense(order) and input.numel > channels else None
    if call is None:
        return GPU_SCHEDULES["batch_norm"](program, input, weight, bias, eps)
    mean, inverse_deviation, variance = map(program.output, (1, 2, 3))
    call.launch(
        program,
        input=arranged(program, input, order),
        scale=_vector(program, weight, channels, 1.0),
        bias=_vector(program, bias, channels, 0.0),
        epsilon=eps,
        result=result,
        mean=mean,
        inverse_deviation=inverse_deviation,
    )
    count = input.numel // channels
    sources: list[Operand | float] = [inverse_deviation, eps, count / (count - 1)]
    return map_elements(program, _unbiased_variance, [variance], sources, read_as=[dtypes.float64] * 3)


def _backward(
    program: Program, grad: Operand, input: Operand, weight: Operand | None, mean: Operand, inverse_deviation: Operand
) -> Any:
    result = program.output(0, followed_order(program))
    order, image, vector = _layout(result)
    inputs = {"grad": image, "input": image, "scale": vector, "mean": vector, "inv_variance": vector}
    outputs = {"of_input": image, "of_scale": vector, "of_bias": vector}
    call = plan(program, BACKWARD, inputs, outputs) if result.is_dense(order) and mean.dtype is vector.dtype else None
    if call is None:
        return GPU_SCHEDULES["batch_norm_backward"](program, grad, input, weight, mean, inverse_deviation)
    return call.launch(
        program,
        grad=arranged(program, grad, order, input.dtype),
        input=arranged(program, input, order),
        scale=_vector(program, weight, input.shape[1], 1.0),
        mean=arranged(program, mean),
        inv_variance=arranged(program, inverse_deviation),
        of_input=result,
        of_scale=program.output(1),
        of_bias=program.output(2),
    )


SCHEDULES.update(batch_norm=_forward, batch_norm_backward=_backward)
