"""Evenly spaced values."""

from __future__ import annotations

from braidflow.backends.cpu.access import positions
from braidflow.backends.cpu.elementwise import map_elements
from braidflow.backends.cpu.operand import Operand
from braidflow.backends.cpu.program import Program, schedule
from braidflow.core.meta import TensorMeta
from braidflow.kernel import Value
from braidflow.kernel.math import select


def _count_up(position: Value, start: Value, step: Value) -> Value:
    return start + position.cast(step.dtype) * step


@schedule("arange")
def _arange(program: Program, start: Operand, step: Operand, meta: TensorMeta) -> None:
    map_elements(program, _count_up, [program.output()], [positions(meta.shape, (1,)), start, step])


def _from_nearer_end(position: Value, last: Value, start: Value, end: Value, step: Value) -> Value:
    """Both ends come out exact."""
    return select(position * 2 < last, _count_up(position, start, step), _count_up(position - last, end, step))


@schedule("linspace")
def _linspace(program: Program, start: Operand, end: Operand, step: Operand, meta: TensorMeta) -> None:
    inputs: list[Operand | float] = [positions(meta.shape, (1,)), meta.numel - 1, start, end, step]
    map_elements(program, _from_nearer_end, [program.output()], inputs)
