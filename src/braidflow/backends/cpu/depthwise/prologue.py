"""An image that is never stored: kernels compute each vector of it from another image, as they read that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from braidflow.backends.common.elementwise import map_elements
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.cpu.product.epilogue import Epilogue, Form, Sides
from braidflow.kernel import Builder, Value
from braidflow.kernel.formula import STORE, Formula


class Prologue(NamedTuple):
    """The formula's first input is the image, and each of the `sides` has one value for a channel, or one for all."""

    form: Form
    sides: Sequence[Operand]

    @staticmethod
    def of(program: Program, formula: Formula, image: Operand, sides: Sequence[Operand]) -> tuple[Operand, Prologue]:
        """The dense image to read, and how. If a kernel cannot reach the sides, the formula is applied first."""
        form = Epilogue.describe(formula, image, 1, sides, [])
        if form is None or any(reach == "whole" for reach, _ in form.inputs):
            source, image = image, program.temporary(image.shape, image.dtype, image.order)
            map_elements(program, formula, [image], [source, *sides])  # type: ignore[arg-type]
            return image, Prologue(Form(STORE, (), ()), [])
        return image, Prologue(form, sides)

    def arguments(self) -> dict[str, Operand]:
        return {f"before{index}": side for index, side in enumerate(self.sides)}


def declare(builder: Builder, form: Form, lanes: int) -> Callable[[Value, Value | None], Callable[[Value], Value]]:
    """Inside a kernel: from a channel and its mask to the function that a vector of those channels goes through."""
    sides = Sides(builder, form, "before", lanes, 0)

    def at(channel: Value, mask: Value | None) -> Callable[[Value], Value]:
        values = sides.at(channel, mask)
        return lambda value: form.formula(value, *values)[0]

    return at
