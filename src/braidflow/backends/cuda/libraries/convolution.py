"""Convolution and its two gradients by cuDNN, with images and filters channels-last."""

from __future__ import annotations

from typing import Any

from braidflow.backends.common.elementwise import arranged
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.cuda.libraries import PRODUCTS
from braidflow.backends.cuda.libraries.cudnn_graphs import Operation, Port, plan
from braidflow.backends.gpu.products.epilogue import Ending, library_result
from braidflow.core.convolution import Convolution
from braidflow.core.dtypes import dtype
from braidflow.core.shapes import Shape
from braidflow.core.strides import channels_last_order


def _operation(method: str) -> Operation:
    """cuDNN finds the number of groups from the channels of the image and of the filters."""

    def add(graph: Any, form: Convolution, **tensors: Any) -> list[Any]:
        return [getattr(graph, method)(**tensors, padding=form.padding, stride=form.stride, dilation=form.dilation)]

    return Operation(method, add)


FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = map(_operation, ("conv_fprop", "conv_dgrad", "conv_wgrad"))


def _port(element: dtype, shape: Shape) -> Port:
    """A line becomes an image of one row."""
    shape = (*shape[:2], 1, shape[2]) if len(shape) == 3 else shape
    return Port.dense(element, shape, channels_last_order(len(shape)))


def _convolve(
    program: Program,
    ending: Ending,
    operation: Operation,
    form: Convolution,
    shape: Shape,
    bias: Operand | None,
    **factors: Operand,
) -> Any:
    if len(shape) > 5:
        return NotImplemented
    if len(shape) == 3:
        form = Convolution((1, *form.stride), (0, *form.padding), (1, *form.dilation), form.groups)
    element, order = next(iter(factors.values())).dtype, channels_last_order(len(shape))
    ports = {name: _port(element, each.shape) for name, each in factors.items()}
    if (call := plan(program, operation, ports, {"result": _port(element, shape)}, form)) is None:
        return NotImplemented
    with library_result(program, ending, order, element, bias and bias.along(1, len(shape))) as result:
        dense = {name: arranged(program, each, order, element) for name, each in factors.items()}
        call.launch(program, **dense, result=result)
    return None


def _forward(
    program: Program, ending: Ending, input: Operand, weight: Operand, bias: Operand | None, form: Convolution
) -> Any:
    shape = (input.shape[0], weight.shape[0], *form.output_size(input.shape[2:], weight.shape[2:]))
    return _convolve(program, ending, FORWARD, form, shape, bias, image=input, weight=weight)


def _input_gradient(
    program: Program,
    ending: Ending,
    grad: Operand,
    weight: Operand,
    bias: Operand | None,
    form: Convolution,
    size: Shape,
) -> Any:
    # With an output padding as large as the stride, it is the gradient of no convolution.
    if form.output_size(size, weight.shape[2:]) != grad.shape[2:]:
        return NotImplemented
    shape = (grad.shape[0], weight.shape[1] * form.groups, *size)
    return _convolve(program, ending, INPUT_GRADIENT, form, shape, bias, loss=grad, filter=weight)


def _weight_gradient(
    program: Program, ending: Ending, grad: Operand, input: Operand, form: Convolution, size: Shape
) -> Any:
    if form.output_size(input.shape[2:], size) != grad.shape[2:]:
        return NotImplemented
    shape = (grad.shape[1], input.shape[1] // form.groups, *size)
    return _convolve(program, ending, WEIGHT_GRADIENT, form, shape, None, image=input, loss=grad)


PRODUCTS.update(convolution=_forward, transposed_convolution=_input_gradient, convolution_weight_grad=_weight_gradient)
