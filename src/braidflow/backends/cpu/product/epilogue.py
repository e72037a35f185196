"""Elementwise ops and column sums applied to each tile of a product while it is still in the first cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from braidflow.backends.common.operand import POSITION, Operand
from braidflow.backends.common.program import Program
from braidflow.backends.common.reduction import merge_states
from braidflow.backends.cpu.product.tile import Tile
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.kernel import Builder, Pointer, Value
from braidflow.kernel.formula import STORE, Formula, joint_reducer
from braidflow.kernel.reducer import add_states

# Laid out like the result; one value for each column; one value in memory; a Python number.
Reach = Literal["whole", "column", "single", "number"]


class Form(NamedTuple):
    """What a kernel is specialised on. The formula's first input is the product itself."""

    formula: Formula
    inputs: tuple[tuple[Reach, dtype], ...]
    stored: tuple[dtype, ...]
    streams: bool = False

    @property
    def terms(self) -> int:
        return len(joint_reducer(self.formula).identity(dtypes.float32))


def _reach(operand: Operand, result: Operand, column_dim: int) -> Reach | None:
    if operand.is_number:
        return "number"
    steps = {dim: stride for dim, stride in enumerate(operand.expand(result.shape).strides) if result.shape[dim] > 1}
    if all(stride == result.strides[dim] for dim, stride in steps.items()):
        return "whole"
    moving = {dim: stride for dim, stride in steps.items() if stride}
    return "single" if not moving else "column" if moving == {column_dim: 1} else None


class Epilogue:
    """One op's epilogue, which may serve several launches."""

    def __init__(
        self, program: Program, form: Form, inputs: Sequence[Operand], stored: Sequence[Operand], columns: int
    ) -> None:
        self.program, self.columns = program, columns
        self.form = form._replace(streams=any(map(program.streams, stored)))
        self.operands = {f"side{index}": operand for index, operand in enumerate([*inputs, *stored])}
        # Each block of rows has its own sums, so that no two tasks add to the same place.
        self.sums, self.blocks = program.temporary((0,), dtypes.float64), 0

    @staticmethod
    def describe(
        formula: Formula, result: Operand, column_dim: int, inputs: Sequence[Operand], stored: Sequence[Operand]
    ) -> Form | None:
        """None if the tiles cannot reach every operand, or a fold is not a sum."""
        reaches: list[Any] = [_reach(each, result, column_dim) for each in inputs]
        if None in reaches or any(_reach(each, result, column_dim) != "whole" for each in stored):
            return None
        for reducer, _, element in formula.folds:
            if reducer.combine is not add_states or set(reducer.identity(element)) != {(dtypes.float64, 0)}:
                return None
        return Form(formula, tuple(zip(reaches, (each.dtype for each in inputs))), tuple(each.dtype for each in stored))

    def arguments(self, row_blocks: int) -> dict[str, Any]:
        """For one launch."""
        size = self.form.terms * self.columns
        own = self.sums.window((), (), self.blocks * size)
        self.blocks += row_blocks
        self.program.enlarge(self.sums, self.blocks * size)
        return {**self.operands, "sums": own, "all_columns": self.columns}

    def merge(self, outputs: Sequence[Operand], count: int) -> None:
        """Adds up the blocks' sums, and finishes the folds."""
        shape, terms = (self.blocks, self.columns), self.form.terms
        states = [self.sums.window(shape, (terms * self.columns, 1), term * self.columns) for term in range(terms)]
        finals = [output.window(shape, (0, 1)) for output in outputs]
        merge_states(self.program, joint_reducer(self.form.formula), dtypes.float32, finals, states, count)


@dataclass(frozen=True)
class Unwritten(Operand):
    """A product's result that has no memory: it only gives the place of each element, and the epilogue takes it."""

    epilogue: Epilogue = field(kw_only=True)

    @staticmethod
    def like(result: Operand, epilogue: Epilogue) -> Unwritten:
        return Unwritten(POSITION, result.dtype, result.shape, result.strides, epilogue=epilogue)


def rounding(program: Program, result: Operand, columns: int) -> Unwritten:
    """The result with an epilogue: its own, or else one that only rounds and stores it."""
    if isinstance(result, Unwritten):
        return result
    form = Form(STORE, (), (result.dtype,))
    return Unwritten.like(result, Epilogue(program, form, [], [result], columns))


class Sides:
    """A formula's further inputs, inside a kernel. Columns count from the first."""

    def __init__(self, builder: Builder, form: Form, name: str, lanes: int, first_column: Value | int) -> None:
        self.lanes, self.items = lanes, list[tuple[Reach, Any]]()
        read_as = form.formula.read_as(1 + len(form.inputs))[1:]
        for index, (reach, element) in enumerate(form.inputs):
            side: Any
            if reach == "number":
                number = (builder.real if element.is_floating_point else builder.integer)(f"{name}{index}")
                side = number.cast(element).cast(read_as[index] or element).splat(lanes)
            else:
                side = builder.buffer(f"{name}{index}", element)
                side = side[0].splat(lanes) if reach == "single" else side + first_column if reach == "column" else side
            self.items.append((reach, side))

    def at(self, column: Value, mask: Value | None) -> list[Any]:
        """Their vectors at a column. Those that differ from row to row stay pointers."""
        return [(side + column).load(self.lanes, mask) if reach == "column" else side for reach, side in self.items]


class Finisher:
    """An epilogue inside a kernel. A `place` gives a row's element offset; columns count from the task's first."""

    def __init__(
        self, builder: Builder, form: Form, tile: Tile, first_column: Value, columns: Value, row_block: Value
    ) -> None:
        self.builder, self.form, self.tile = builder, form, tile
        # Two vectors at once give the processor a second chain of work.
        self.lanes = tile.lanes * (1 if tile.vectors % 2 else 2)
        self.sides = Sides(builder, form, "side", self.lanes, first_column)
        self.stored = [builder.buffer(f"side{index}", kind) for index, kind in enumerate(form.stored, len(form.inputs))]
        self.read = [side for reach, side in self.sides.items if reach == "whole"]
        # Streaming pays for whole lines, which are not in the caches as an input already.
        streams = form.streams and all(self.lanes * kind.itemsize >= 64 for kind in form.stored)
        self.streams = [pointer.is_apart_from(self.read) for pointer in self.stored] if streams else None
        sums, all_columns = builder.buffer("sums", dtypes.float64), builder.integer("all_columns")
        self.sums = [
            sums + ((row_block * form.terms + term) * all_columns + first_column) for term in range(form.terms)
        ]
        for column, mask in builder.vectors(0, columns, tile.lanes) if self.sums else ():
            for line in self.sums:
                (line + column).store(builder.constant(0, dtypes.float64, tile.lanes), mask)

    def prefetch(self, place: Callable[[Value], Value], rows: Value, column: Value) -> None:
        """The tile's lines arrive while it is computed. Writes ask first, so that no line is asked for twice."""
        for row in self.builder.range(rows):
            start = place(row) + column
            for pointers, write in ((() if self.streams else self.stored, True), (self.read, False)):
                for pointer in pointers:
                    for offset in range(0, self.tile.columns, 64 // pointer.dtype.itemsize):
                        (pointer + start + offset).prefetch(write, level=2)

    def finish(
        self,
        values: Pointer,
        bias: Pointer | None,
        place: Callable[[Value], Value],
        rows: Value,
        bounds: Sequence[Value],
        pitch: Value | None = None,
    ) -> None:
        """`values` holds the columns within `bounds`. Its rows are a tile wide, unless a `pitch` is given."""
        builder, lanes = self.builder, self.lanes
        for column, mask in builder.vectors(bounds[0], bounds[1], lanes):
            shared = self.sides.at(column, mask)
            addend = None if bias is None else (bias + column).load(lanes, mask)
            # A tile's few rows are summed in the terms' own precision, and the rest in float64.
            totals = [builder.variable(0, kind, lanes) for kind in self._term_types(shared)]
            for row in builder.range(rows):
                offset = place(row) + column
                product = (
                    values + (row * (self.tile.columns if pitch is None else pitch) + (column - bounds[0]))
                ).load(lanes)
                sides = [
                    (side + offset).load(lanes, mask) if isinstance(side, Pointer) else side.splat(lanes)
                    for side in shared
                ]
                results = self.form.formula(product if addend is None else product + addend, *sides)
                for index, pointer in enumerate(self.stored):
                    if self.streams:
                        (pointer + offset).stream(results[index], mask, self.streams[index])
                    else:
                        (pointer + offset).store(results[index], mask)
                for total, term in zip(totals, results[len(self.stored) :]):
                    total.value += term.cast(total.dtype)
            for line, total in zip(self.sums, totals):
                (line + column).store((line + column).load(lanes, mask) + total.value.cast(dtypes.float64), mask)

    def _term_types(self, sides: Sequence[Any]) -> list[dtype]:
        trial = Builder("trial", self.builder.target)
        values = [trial.constant(0, kind, self.lanes) for kind in (self.tile.dtype, *(s.dtype for s in sides))]
        terms = self.form.formula(*values)[len(self.stored) :] if self.sums else []
        return [term.dtype if term.dtype.is_floating_point else dtypes.float64 for term in terms]
