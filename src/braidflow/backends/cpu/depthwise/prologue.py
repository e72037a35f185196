"""An image that is never stored: kernels compute it from another image, as they read that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from braidflow.backends.common.elementwise import map_elements
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.cpu.depthwise.strips import BLOCK, Walk
from braidflow.backends.cpu.product.epilogue import Epilogue, Form, Sides
from braidflow.kernel import Builder, Pointer, Value
from braidflow.kernel.formula import STORE, Formula
from braidflow.kernel.math import maximum

# How far the prefetches run ahead, in bytes.
_AHEAD = 8192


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


class Staging:
    """Makes a walk read a copy in scratch memory, so that a pixel is computed once for all the taps that meet it."""

    def __init__(self, walk: Walk, form: Form, space: Pointer) -> None:
        """`space` lies after the walk's zeros, and holds the source from the task's first element."""
        builder = walk.builder
        self.walk, self.source, self.change_at = walk, walk.source, declare(builder, form, 2 * walk.lanes)
        self.done = builder.variable(builder.table("first_elements")[builder.task])
        walk.source = space.as_type(walk.element) + -self.done.value

    def reach(self, entry: Pointer) -> None:
        """Up to the last pixel that this strip reads."""
        walk, builder, lanes = self.walk, self.walk.builder, 2 * self.walk.lanes
        last, places = builder.variable(0), len(walk.strip.reads)
        for line in builder.range(walk.lines):
            for place in range(places):
                last.value = maximum(last.value, entry[(line * places + place + 1) * BLOCK])
        end = ((last.value - walk.source.address()) >> (walk.element.itemsize.bit_length() - 1)) + 1
        for pixel in builder.range(self.done.value, end, walk.channels):
            for channel, mask in builder.vectors(0, walk.channels, lanes):
                original = self.source + (pixel + channel)
                for offset in range(0, lanes, 64 // walk.element.itemsize):
                    (original + (offset + _AHEAD // walk.element.itemsize)).prefetch(level=2)
                (walk.source + (pixel + channel)).store(self.change_at(channel, mask)(original.load(lanes, mask)), mask)
            self.done.value = pixel + walk.channels
