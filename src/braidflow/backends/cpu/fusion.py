"""What a graph has fused: elementwise ops, with or without a product before them and reductions after them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from braidflow.backends.cpu.access import positions
from braidflow.backends.cpu.elementwise import map_elements, private_order
from braidflow.backends.cpu.matmul import PRODUCTS
from braidflow.backends.cpu.operand import Operand
from braidflow.backends.cpu.product import product_type
from braidflow.backends.cpu.product.epilogue import Epilogue, Unwritten
from braidflow.backends.cpu.program import Program, schedule
from braidflow.backends.cpu.reduction import reduce_elements
from braidflow.core import strides
from braidflow.kernel.formula import Fusion, joint_reducer


def _outputs(program: Program, fusion: Fusion, order: Sequence[int] | None) -> tuple[list[Operand], list[Operand]]:
    """Those stored at every element, and those of the reductions."""
    count = len(fusion.formula.stored)
    stored = [program.output(index, order) for index in range(count)]
    return stored, [program.output(index) for index in range(count, len(program.metas))]


def _compute(program: Program, fusion: Fusion, inputs: Sequence[Operand], order: Sequence[int] | None) -> None:
    stored, reduced = _outputs(program, fusion, order)
    if not reduced:
        return map_elements(program, fusion.formula, stored, inputs)  # type: ignore[arg-type]
    whole = [each for each in (*stored, *inputs) if each.shape == fusion.shape and 0 not in each.strides]
    guide = positions(fusion.shape, whole[0].strides if whole else strides.dense(fusion.shape))
    return reduce_elements(program, joint_reducer(fusion.formula), reduced, [guide, *inputs], fusion.dims, stored)


@schedule("fused")
def _fused(program: Program, *arguments: Any) -> None:
    *inputs, fusion = arguments
    if fusion.head is None:
        return _compute(program, fusion, inputs, private_order(program, fusion.shape))
    head = fusion.head
    sides = inputs[head.input_count :]

    @contextlib.contextmanager
    def ending(order: Sequence[int], takes_epilogue: bool = True, takes_sums: bool = True) -> Iterator[Operand]:
        stored, reduced = _outputs(program, fusion, order)
        result = Operand(0, product_type(head.dtype), fusion.shape, strides.dense(fusion.shape, order))
        form = Epilogue.describe(fusion.formula, result, order[-1], sides, stored)
        by_column = takes_sums and {*fusion.dims} == {*order[:-1]}
        if form is None or not takes_epilogue or (reduced and not by_column):
            result = program.temporary(fusion.shape, result.dtype, order)
            yield result
            return _compute(program, fusion, [result, *sides], order)
        epilogue = Epilogue(program, form, sides, stored, fusion.shape[order[-1]])
        yield Unwritten.like(result, epilogue)
        if reduced:
            epilogue.merge(reduced, math.prod(fusion.shape[dim] for dim in fusion.dims))

    return PRODUCTS[head.name](program, ending, *inputs[: head.input_count], *head.attributes)
