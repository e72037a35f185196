"""Ops that only move elements."""

from __future__ import annotations

from braidflow.backends.cpu.elementwise import copy
from braidflow.backends.cpu.operand import Operand
from braidflow.backends.cpu.program import Program, schedule
from braidflow.core.meta import Layout


@schedule("copy")
def _copy(program: Program, source: Operand, layout: Layout) -> None:
    program.output_layouts[:] = [layout for _ in program.output_layouts]
    copy(program, program.output(), source)
