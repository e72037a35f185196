"""Convolutions and linear layers whose weights were packed beforehand."""

from __future__ import annotations

import math

from braidflow.backends.common.elementwise import arranged, copy
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.cpu import winograd
from braidflow.backends.cpu.convolution import forward_window, reads_whole_rows, simplified
from braidflow.backends.cpu.matmul import Ending, product_schedule
from braidflow.backends.cpu.product.prepacked import Panels, multiply_prepacked
from braidflow.backends.cpu.window import Window
from braidflow.core.convolution import Convolution
from braidflow.core.dtypes import dtype
from braidflow.core.shapes import Shape
from braidflow.core.strides import channels_last_order, dense


def panels_for(element: dtype, shape: Shape, form: Convolution | None) -> Panels:
    """For a convolution's weight, or without a `form` for a linear layer's."""
    groups, taps, run = 1 if form is None else form.groups, math.prod(shape[2:]), shape[1]
    if form is not None and reads_whole_rows(shape, form):
        taps, run = taps // shape[-1], run * shape[-1]
    return Panels.of(element, groups, shape[0] // groups, taps, run)


def _with_slack(program: Program, source: Operand, panels: Panels) -> Operand:
    """A run's last word may reach past the dense `source`. Its weights there are zero, so any bytes will do."""
    if not panels.run % panels.tile.step:
        return source
    if source.slot >= len(program.input_layouts):
        program.enlarge(source, source.numel + panels.tile.step)
        return source
    roomy = program.temporary((source.numel + panels.tile.step,), source.dtype).window(source.shape, source.strides)
    copy(program, roomy, source)
    return roomy


@product_schedule("packed_convolution")
def _convolution(
    program: Program,
    ending: Ending,
    input: Operand,
    weight: Operand,
    bias: Operand | None,
    panels: Panels,
    padding: int,
    shape: Shape,
    form: Convolution,
) -> None:
    order = channels_last_order(input.ndim)
    with ending(order) as result:
        filters = weight.window(shape, dense(shape, order))
        source, window, _ = forward_window(program, input, result, filters, form, input.dtype, padding)
        source, bias = _with_slack(program, source, panels), bias and arranged(program, bias)
        if panels == winograd.panels_of(*shape[:2]) and winograd.is_faster(window, input.dtype, *shape[1::-1]):
            matrix = weight.window(shape[1::-1], (0, 0))
            return winograd.convolve(program, result, source, window, matrix, bias, is_packed=True)
        multiply_prepacked(program, result, source, simplified(window), weight, panels, bias, padding, shape[1])


@product_schedule("packed_linear")
def _linear(
    program: Program, ending: Ending, input: Operand, weight: Operand, bias: Operand | None, panels: Panels
) -> None:
    with ending(range(input.ndim), panels.columns > 1) as result:
        source, bias = _with_slack(program, arranged(program, input), panels), bias and arranged(program, bias)
        window = Window((input.numel // panels.run,), (panels.run,), (panels.columns,))
        multiply_prepacked(program, result, source, window, weight, panels, bias, 0, 0)
