"""Runs what a graph has fused, in the epilogue of the product before it if there is one."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from braidflow.backends.common.elementwise import private_order
from braidflow.backends.common.fusion import compute_fused, fused_outputs
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program, schedule
from braidflow.backends.cpu.matmul import PRODUCTS
from braidflow.backends.cpu.product import product_type
from braidflow.backends.cpu.product.epilogue import Epilogue, Unwritten
from braidflow.backends.cpu.tuning import tunable
from braidflow.core import strides


@schedule("fused")
def _fused(program: Program, *arguments: Any) -> None:
    *inputs, fusion = arguments
    if fusion.head is None:
        return compute_fused(program, fusion, inputs, private_order(program, fusion.shape))
    return _after_product(program, fusion, inputs)


@tunable
def _after_product(program: Program, fusion: Any, inputs: Sequence[Operand]) -> None:
    head = fusion.head
    sides = inputs[head.input_count :]

    @contextlib.contextmanager
    def ending(order: Sequence[int], takes_epilogue: bool = True, takes_sums: bool = True) -> Iterator[Operand]:
        stored, reduced = fused_outputs(program, fusion, order)
        result = Operand(0, product_type(head.dtype), fusion.shape, strides.dense(fusion.shape, order))
        form = Epilogue.describe(fusion.formula, result, order[-1], sides, stored)
        by_column = takes_sums and {*fusion.dims} == {*order[:-1]}
        if form is None or not takes_epilogue or (reduced and not by_column):
            result = program.temporary(fusion.shape, result.dtype, order)
            yield result
            return compute_fused(program, fusion, [result, *sides], order)
        epilogue = Epilogue(program, form, sides, stored, fusion.shape[order[-1]])
        yield Unwritten.like(result, epilogue)
        if reduced:
            epilogue.merge(reduced, math.prod(fusion.shape[dim] for dim in fusion.dims))

    return PRODUCTS[head.name](program, ending, *inputs[: head.input_count], *head.attributes)
