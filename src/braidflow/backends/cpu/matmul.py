"""Matrix products."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from braidflow.backends.common.elementwise import arranged, copy
from braidflow.backends.common.operand import Operand, coalesce
from braidflow.backends.common.program import Program, Schedule, schedule
from braidflow.backends.cpu.product import Batch, is_shallow, multiply, multiply_transposed, product_type, unpacked_type
from braidflow.backends.cpu.tuning import tunable
from braidflow.backends.cpu.window import Window
from braidflow.core.dtypes import dtype

# `ending(order, takes_epilogue, takes_sums)` is a context that gives a product somewhere to write, dense in that
# order and of the product's type. Whatever must follow the product is launched when the context ends.
Ending = Callable[..., contextlib.AbstractContextManager[Operand]]
# Schedules that take (program, ending, *inputs, *attributes).
PRODUCTS: dict[str, Schedule] = {}


def product_schedule(name: str) -> Callable[[Schedule], Schedule]:
    def register(function: Schedule) -> Schedule:
        PRODUCTS[name] = function
        schedule(name)(tunable(lambda program, *rest: function(program, functools.partial(_plain, program), *rest)))
        return function

    return register


@contextlib.contextmanager
def _plain(
    program: Program, order: Sequence[int], takes_epilogue: bool = True, takes_sums: bool = True
) -> Iterator[Operand]:
    """The output itself, or a stand-in of the product's type that is converted afterwards."""
    output = program.output(0, order)
    element = product_type(output.dtype)
    result = output if element is output.dtype else program.temporary(output.shape, element, order)
    yield result
    if result is not output:
        copy(program, output, result)


def _runs_along(matrix: Operand, dim: int) -> bool:
    return matrix.strides[dim] == 1 or matrix.shape[dim] == 1


def _readable(program: Program, matrix: Operand, element: dtype, dims: Sequence[int]) -> Operand:
    """The matrix in this type, running along one of `dims`."""
    if matrix.dtype is element and any(_runs_along(matrix, dim) for dim in dims):
        return matrix
    return arranged(program, matrix.distinct(2), None, element).expand(matrix.shape)


def matrix_product(program: Program, result: Operand, left: Operand, right: Operand, bias: Operand | None) -> None:
    """All have the same batch dimensions, and the result's rows are contiguous."""
    if result.shape[-1] == 1 and result.strides[-2] == 1 and bias is None:
        # Vectors run along the result's columns, so a single column is computed as a single row.
        result, left, right = result.turned(), right.turned(), left.turned()
    right = _readable(program, right, result.dtype, (-1, -2))
    transposed = left.dtype is result.dtype and _runs_along(left, -2) and not _runs_along(left, -1)
    transposed = transposed and bias is None and _runs_along(right, -1)
    if not transposed:
        left = _readable(program, left, unpacked_type(left.dtype), (-1,))
    dims = coalesce(result.shape, range(result.ndim - 2), [left, right, result])
    batch = [Batch(size, *strides) for size, strides in dims] or [Batch(1)]
    if transposed:
        window = Window((left.shape[-1],), (right.strides[-2],), (left.strides[-1],))
        multiply_transposed(program, result.window(result.shape[-2:], result.strides[-2:]), left, window, right, batch)
    else:
        window = Window((left.shape[-2],), (left.strides[-2],), (result.strides[-2],))
        bias = bias and arranged(program, bias, None, result.dtype)
        multiply(program, result, left, window, right.window(right.shape[-2:], right.strides[-2:]), bias, batch)


@product_schedule("matmul")
def _matmul(program: Program, ending: Ending, left: Operand, right: Operand) -> None:
    rank = max(left.ndim, right.ndim)
    is_plain = _runs_along(left, -1)
    takes_epilogue = right.shape[-1] > 1 and (is_plain or is_shallow(left.shape[-1], left.shape[-2], right.shape[-1]))
    with ending(range(rank), takes_epilogue, rank == 2 and is_plain) as result:
        left, right = (each.expand((*result.shape[:-2], *each.shape[-2:])) for each in (left, right))
        matrix_product(program, result, left, right, None)


@product_schedule("linear")
def _linear(program: Program, ending: Ending, input: Operand, weight: Operand, bias: Operand | None) -> None:
    with ending(range(input.ndim), weight.shape[0] > 1 and _runs_along(input, -1)) as result:
        if result.numel:
            rows = result.numel // result.shape[-1]
            shape = (rows, input.shape[-1])
            matrix = input.view(shape) or arranged(program, input).window(shape, (shape[1], 1))
            flat = result.window((rows, result.shape[-1]), (result.shape[-1], 1))
            matrix_product(program, flat, matrix, weight.turned(), bias)
