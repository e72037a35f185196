"""Depthwise convolutions that a graph has joined with their neighbours: see graph/passes/depthwise.py."""

from __future__ import annotations

from typing import Any

from braidflow.backends.common.elementwise import arranged
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.cpu import depthwise
from braidflow.backends.cpu.convolution import depthwise_filters, depthwise_phases, forward_window
from braidflow.backends.cpu.matmul import PRODUCTS, Ending
from braidflow.backends.cpu.product.epilogue import rounding
from braidflow.core.strides import channels_last_order


def _forward(program: Program, ending: Ending, image: Operand, weight: Operand, bias: Any, *rest: Any) -> None:
    *sides, form, formula = rest
    order = channels_last_order(image.ndim)
    with ending(order) as result:
        image, prologue = depthwise.Prologue.of(program, formula, arranged(program, image, order), sides)
        weight, bias = (
            depthwise_filters(program, weight, result.dtype),
            bias and arranged(program, bias, None, result.dtype),
        )
        source, window, _ = forward_window(program, image, result, weight, form, result.dtype)
        depthwise.convolve(program, result, source, window, weight, bias, prologue=prologue)


def _gradients(program: Program, ending: Ending, image: Operand, grad: Operand, weight: Operand, *rest: Any) -> None:
    """The program's last output is the weight's gradient."""
    *sides, form, formula = rest
    order = channels_last_order(image.ndim)
    with ending(order) as result:
        image, prologue = depthwise.Prologue.of(program, formula, arranged(program, image, order), sides)
        grad, weight = arranged(program, grad, order), depthwise_filters(program, weight, result.dtype)
        # The image's pixels are found by their places in the whole result.
        sums, result = depthwise.FilterSums(program, image, weight), rounding(program, result, result.shape[1])
        for part, window, spread in depthwise_phases(result, grad, weight, form):
            depthwise.convolve(program, part, grad, window, weight, None, spread, prologue, sums)
        sums.merge(program.output(len(program.metas) - 1, order))


PRODUCTS.update(depthwise_with_prologue=_forward, depthwise_gradients=_gradients)
