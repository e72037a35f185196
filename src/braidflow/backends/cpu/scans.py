"""Running sums and products, in 64 bits. A task walks whole lines, or a vector of neighbouring ones."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from braidflow.backends.common.elementwise import arranged
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program, schedule
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.core.shapes import ceil_divide
from braidflow.kernel import Builder, Value, kernel
from braidflow.kernel.math import minimum
from braidflow.kernel.reducer import wide_type
from braidflow.kernel.targets.processor import current_target

Combine = Callable[[Value, Value], Value]


@kernel
def _walk(builder: Builder, element: dtype, combine: Combine, lanes: int) -> None:
    """Tensors are dense, of shape (outer, length, inner). A strip is `lanes` of the inner positions."""
    source, output = builder.buffer("source", element), builder.buffer("output", element)
    length, inner, strips, per_task = builder.integers("extents", 4)
    wide = wide_type(element)
    for strip in builder.range(builder.task * per_task, minimum((builder.task + 1) * per_task, strips)):
        outer, column = divmod(strip, (inner + (lanes - 1)) // lanes)
        mask = builder.first_lanes(minimum(inner - column * lanes, lanes), lanes) if lanes > 1 else None
        running = builder.variable(builder.constant(0 if combine is operator.add else 1, wide, lanes))
        for step in builder.range(length):
            place = (outer * length + step) * inner + column * lanes
            running.value = combine(running.value, (source + place).load(lanes, mask).cast(wide))
            (output + place).store(running.value.cast(dtypes.arithmetic_type(element)), mask)


def _scan(combine: Combine, program: Program, input: Operand, dim: int) -> None:
    output, target = program.output(), current_target()
    if not output.numel:
        return
    length, inner = input.shape[dim], math.prod(input.shape[dim + 1 :])
    lanes = target.lanes(dtypes.float32) if inner > 1 else 1
    strips = math.prod(input.shape[:dim]) * ceil_divide(inner, lanes)
    per_task = ceil_divide(target.task_elements, length * lanes)
    source, extents = arranged(program, input), (length, inner, strips, per_task)
    program.launch(
        _walk(input.dtype, combine, lanes), ceil_divide(strips, per_task), source=source, output=output, extents=extents
    )


schedule("cumsum")(functools.partial(_scan, operator.add))
schedule("cumprod")(functools.partial(_scan, operator.mul))
