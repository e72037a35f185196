"""What a graph has fused: elementwise ops, with or without reductions after them."""

from __future__ import annotations

from collections.abc import Sequence

from braidflow.backends.common.access import positions
from braidflow.backends.common.elementwise import map_elements
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.common.reduction import reduce_elements
from braidflow.core import strides
from braidflow.kernel.formula import Fusion, joint_reducer


def fused_outputs(program: Program, fusion: Fusion, order: Sequence[int] | None) -> tuple[list[Operand], list[Operand]]:
    """Those stored at every element, and those of the reductions."""
    count, end = len(fusion.formula.stored), len(program.metas) - (fusion.head.own_outputs if fusion.head else 0)
    stored = [program.output(index, order) for index in range(count)]
    return stored, [program.output(index) for index in range(count, end)]


def compute_fused(program: Program, fusion: Fusion, inputs: Sequence[Operand], order: Sequence[int] | None) -> None:
    stored, reduced = fused_outputs(program, fusion, order)
    if not reduced:
        return map_elements(program, fusion.formula, stored, inputs, (), fusion.formula.read_as(len(inputs)))  # type: ignore[arg-type]
    whole = [each for each in (*stored, *inputs) if each.shape == fusion.shape and 0 not in each.strides]
    guide = positions(fusion.shape, whole[0].strides if whole else strides.dense(fusion.shape))
    return reduce_elements(program, joint_reducer(fusion.formula), reduced, [guide, *inputs], fusion.dims, stored)
