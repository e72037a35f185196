"""Running sums and products. A task walks one piece of a line, starting from the total of the pieces before it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from braidflow.backends.common.elementwise import arranged
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program, gpu_schedule
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.core.shapes import ceil_divide
from braidflow.kernel import Builder, Value, kernel
from braidflow.kernel.math import minimum
from braidflow.kernel.reducer import wide_type

_PIECE = 1024

Combine = Callable[[Value, Value], Value]


@kernel
def _walk(builder: Builder, element: dtype, combine: Combine, totals_only: bool, continues: bool) -> None:
    """Tensors are dense, of shape (outer, length, inner). Totals and carries are (outer, pieces, inner)."""
    wide = wide_type(element)
    source, output = builder.buffer("source", element), builder.buffer("output", wide if totals_only else element)
    length, inner, piece_length, pieces = builder.integers("extents", 4)
    row, column = divmod(builder.task, inner)
    outer, piece = divmod(row, pieces)
    running = builder.variable(builder.constant(0 if combine is operator.add else 1, wide))
    if continues:
        carries = builder.buffer("carries", wide)
        running.value = (carries + (builder.task - inner)).load(1, piece > 0)
    for step in builder.range(piece * piece_length, minimum((piece + 1) * piece_length, length)):
        place = (outer * length + step) * inner + column
        running.value = combine(running.value, source[place].cast(wide))
        if not totals_only:
            output[place] = running.value.cast(dtypes.arithmetic_type(element))
    if totals_only:
        output[builder.task] = running.value


def _scan(program: Program, output: Operand, source: Operand, dim: int, combine: Combine) -> None:
    if not output.numel:
        return
    outer, length, inner = math.prod(source.shape[:dim]), source.shape[dim], math.prod(source.shape[dim + 1 :])
    # One piece's product could overflow where the running product does not, so only sums are cut.
    piece_length = _PIECE if combine is operator.add else length
    pieces = ceil_divide(length, piece_length)
    tasks = outer * pieces * inner
    shared: dict[str, Any] = {"source": source, "extents": (length, inner, piece_length, pieces)}
    if pieces > 1:
        totals, carries = (program.temporary((outer, pieces, inner), wide_type(source.dtype)) for _ in range(2))
        program.launch(_walk(source.dtype, combine, True, False), tasks, output=totals, **shared)
        _scan(program, carries, totals, 1, combine)
        shared["carries"] = carries
    program.launch(_walk(source.dtype, combine, False, pieces > 1), tasks, output=output, **shared)


@gpu_schedule("cumsum")
def _cumsum(program: Program, input: Operand, dim: int) -> None:
    _scan(program, program.output(), arranged(program, input), dim, operator.add)


@gpu_schedule("cumprod")
def _cumprod(program: Program, input: Operand, dim: int) -> None:
    _scan(program, program.output(), arranged(program, input), dim, operator.mul)
