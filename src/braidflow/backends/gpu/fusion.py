"""Runs what a graph has fused, in the epilogue of the product before it unless it has a reduction."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from braidflow.backends.common.elementwise import private_order
from braidflow.backends.common.fusion import compute_fused, fused_outputs
from braidflow.backends.common.program import Program, gpu_schedule
from braidflow.backends.gpu.products.epilogue import PRODUCTS, Epilogue, sum_type
from braidflow.core.dtypes import dtype


@gpu_schedule("fused")
def _fused(program: Program, *arguments: Any) -> None:
    *inputs, fusion = arguments
    if fusion.head is None:
        return compute_fused(program, fusion, inputs, private_order(program, fusion.shape))
    head = fusion.head
    sides = inputs[head.input_count :]

    @contextlib.contextmanager
    def ending(order: Sequence[int] | None, sums: dtype | None = None) -> Iterator[Epilogue]:
        stored, reduced = fused_outputs(program, fusion, order)
        if not reduced:
            yield Epilogue([*(each.expand(fusion.shape) for each in sides), *stored], fusion.formula)
            return
        result = program.temporary(fusion.shape, sums or sum_type(head.dtype), order)
        yield Epilogue([result])
        compute_fused(program, fusion, [result, *sides], order)

    return PRODUCTS[head.name](program, ending, *inputs[: head.input_count], *head.attributes)
