"""Matrix products."""

from __future__ import annotations

from braidflow.backends.common.elementwise import arranged
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.drivers import driver_of
from braidflow.backends.gpu.products.contraction import contract
from braidflow.backends.gpu.products.epilogue import Ending, Epilogue, product_schedule
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype


def factor_type(program: Program, element: dtype) -> dtype:
    """A processor would widen a 16-bit float each time that a tile read it, so there it is widened first."""
    return element if driver_of(program.device).is_gpu else dtypes.arithmetic_type(element)


def readable(program: Program, factor: Operand) -> Operand:
    """In the type of `factor_type`."""
    element = factor_type(program, factor.dtype)
    if element is factor.dtype:
        return factor
    return arranged(program, factor.distinct(), factor.order, element).expand(factor.shape)


def _multiply(program: Program, left: Operand, right: Operand, epilogue: Epilogue) -> None:
    """`left` is (..., depth), and `right` broadcasts to (..., column, depth)."""
    shape = (*epilogue.shape, left.shape[-1])
    contract(program, left.inserted(-1).expand(shape), right.expand(shape), epilogue)


@product_schedule("matmul")
def _matmul(program: Program, ending: Ending, left: Operand, right: Operand) -> None:
    with ending(None) as epilogue:
        turned = readable(program, right).turned()
        _multiply(program, readable(program, left), turned.inserted(-2), epilogue)


@product_schedule("linear")
def _linear(program: Program, ending: Ending, input: Operand, weight: Operand, bias: Operand | None) -> None:
    with ending(None) as epilogue:
        _multiply(program, readable(program, input), readable(program, weight), epilogue.biased(bias))
