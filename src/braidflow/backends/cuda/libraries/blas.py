"""Matrix products as calls of cuBLAS. Planning one needs no GPU."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from braidflow.backends.common.elementwise import arranged
from braidflow.backends.common.operand import POSITION, Operand, coalesce
from braidflow.backends.common.program import Program
from braidflow.backends.cuda import cublas
from braidflow.backends.cuda.cublas import Gemm, Matrix
from braidflow.backends.cuda.libraries import PRODUCTS
from braidflow.backends.cuda.switches import matmul
from braidflow.backends.drivers import driver_of
from braidflow.backends.gpu.driver import Place
from braidflow.backends.gpu.products.epilogue import Ending, library_result, sum_type
from braidflow.backends.gpu.steps import call_library
from braidflow.core import dtypes, shapes, strides

_LARGEST_INTEGER = 2**31 - 1


def _matrix(factor: Operand, batch_stride: int) -> Matrix | None:
    """The transpose of the factor's last two dimensions. The stride of a dimension of one element means nothing."""
    for is_transposed, along, across in ((False, -1, -2), (True, -2, -1)):
        leading = factor.strides[across] if factor.shape[across] > 1 else factor.shape[along]
        if (factor.strides[along] == 1 or factor.shape[along] == 1) and leading >= factor.shape[along]:
            return Matrix(is_transposed, leading, batch_stride) if leading <= _LARGEST_INTEGER else None
    return None


def gemm_for(left: Operand, right: Operand) -> Gemm | None:
    """The call that writes `left @ right` densely by rows, if there is one. Both have the same batch dimensions.

    cuBLAS counts by columns, so it is asked for the transpose: its first factor is `right`.
    """
    if not left.numel or not right.numel or min(*left.strides, *right.strides) < 0:
        return None
    batches = coalesce(left.shape, range(left.ndim - 2), [left, right])
    # A batch that shares its right factor is one tall matrix.
    if not any(right_stride for _, (_, right_stride) in batches):
        tall = left.view((math.prod(left.shape[:-1]), left.shape[-1]))
        if tall is not None and _matrix(tall, 0) is not None:
            left, batches = tall, []
    if len(batches) > 1:
        return None
    count, (left_stride, right_stride) = batches[0] if batches else (1, (0, 0))
    first, second = _matrix(right, right_stride), _matrix(left, left_stride)
    sizes = right.shape[-1], left.shape[-2], left.shape[-1], count
    return Gemm(*sizes, first, second) if first and second and max(sizes) <= _LARGEST_INTEGER else None


def _forms(factor: Operand) -> list[tuple[int, Operand | None]]:
    """With their costs: no copy, a copy of the distinct matrices, and a copy of every matrix in the batch."""
    return [(0, None), *((each.numel, each) for each in (factor.distinct(2), factor))]


def arrangement(left: Operand, right: Operand) -> tuple[Gemm, Sequence[Operand | None]] | None:
    """The call that needs the least copying, and for each factor the part, if any, to make dense first."""

    def after(factor: Operand, part: Operand | None) -> Operand:
        if part is None:
            return factor
        return Operand(POSITION, part.dtype, part.shape, strides.dense(part.shape)).expand(factor.shape)

    choices = sorted(itertools.product(_forms(left), _forms(right)), key=lambda pair: pair[0][0] + pair[1][0])
    for (_, left_part), (_, right_part) in choices:
        if gemm := gemm_for(after(left, left_part), after(right, right_part)):
            return gemm, (left_part, right_part)
    return None


def _multiply(program: Program, ending: Ending, left: Operand, right: Operand, bias: Operand | None = None) -> Any:
    element, place = left.dtype, program.device
    batch = shapes.broadcast("matmul", left.shape[:-2], right.shape[:-2])
    factors = [each.expand((*batch, *each.shape[-2:])) for each in (left, right)]
    if element not in cublas.TYPES or (chosen := arrangement(*factors)) is None:
        return NotImplemented
    gemm, parts = chosen
    left, right = (factor if part is None else arranged(program, part) for factor, part in zip(factors, parts))
    # A 16-bit product is rounded once, after its bias.
    sums = element if bias is None else sum_type(element)
    types = cublas.Types(element, sums, element is dtypes.float32 and bool(matmul.allow_tf32))

    def run(first: Place, second: Place, result: Place) -> None:
        cublas.handle_of(driver_of(place)).multiply(gemm, types, first, second, result)

    program.operations += 2 * gemm.batch * gemm.rows * gemm.columns * gemm.depth
    with library_result(program, ending, None, sums, bias) as result:
        call_library(program, "cublas_gemm", run, ["result"], first=right, second=left, result=result)
    return None


def _linear(program: Program, ending: Ending, input: Operand, weight: Operand, bias: Operand | None) -> Any:
    rows = input if input.ndim > 1 else input.expand((1, *input.shape))
    return _multiply(program, ending, rows, weight.turned(), bias)


PRODUCTS.update(matmul=_multiply, linear=_linear)
