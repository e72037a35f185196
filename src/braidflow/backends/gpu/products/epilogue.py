"""What becomes of a product's sums: the bias is added, a formula applied, and its results stored."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from braidflow.backends.common.access import Access, Cursor, describe, sources_by_name
from braidflow.backends.common.elementwise import map_elements
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program, Schedule, gpu_schedule
from braidflow.backends.drivers import driver_of
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.kernel import Builder, Value
from braidflow.kernel.formula import STORE, Formula


def sum_type(element: dtype) -> dtype:
    """Integers wrap the same way whatever their width."""
    return dtypes.arithmetic_type(element) if element.is_floating_point else dtypes.int64


class Form(NamedTuple):
    """The part of an epilogue that a kernel is specialised on."""

    formula: Formula
    has_bias: bool
    accesses: tuple[Access, ...]


class Epilogue(NamedTuple):
    """The operands have the product's shape: the bias if there is one, the formula's other inputs, and its results."""

    operands: Sequence[Operand]
    formula: Formula = STORE
    has_bias: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.operands[-1].shape

    def biased(self, bias: Operand | None) -> Epilogue:
        return self if bias is None else Epilogue([bias.expand(self.shape), *self.operands], self.formula, True)

    def viewed(self, view: Callable[[Operand], Operand]) -> Epilogue:
        return self._replace(operands=[*map(view, self.operands)])

    def form(self) -> Form:
        """Columns are the last dimension."""
        accesses = tuple(describe(each, each.strides[-1] if each.shape[-1] > 1 else 1) for each in self.operands)
        return Form(self.formula, self.has_bias, accesses)

    def arguments(self) -> dict[str, Any]:
        return {"column_strides": [each.strides[-1] for each in self.operands], **sources_by_name(self.operands)}


class Finisher:
    """An epilogue inside a kernel."""

    def __init__(self, builder: Builder, form: Form) -> None:
        self.form, self.count = form, len(form.accesses)
        strides = builder.integers("column_strides", self.count)
        self.cursors = [Cursor(builder, index, *pair) for index, pair in enumerate(zip(form.accesses, strides))]

    def finish(self, total: Value, starts: Sequence[Value], column: Value) -> None:
        """`starts` holds the row's offset in each operand."""
        places, read = [*zip(self.cursors, starts)], self.count - len(self.form.formula.stored)
        sides = [cursor.load(start, column, None) for cursor, start in places[:read]]
        if self.form.has_bias:
            total += sides.pop(0).cast(total.dtype)
        for (cursor, start), result in zip(places[read:], self.form.formula(total, *sides)):
            cursor.store(start, column, result, None)


# `ending(order)` is a context that gives a product its epilogue, whose results are dense in that order of dimensions.
# Whatever must follow the product is launched when the context ends. A second argument is the type of the sums.
Ending = Callable[..., contextlib.AbstractContextManager[Epilogue]]
# Schedules that take (program, ending, *inputs, *attributes).
PRODUCTS: dict[str, Schedule] = {}


@contextlib.contextmanager
def _plain(program: Program, order: Sequence[int] | None, sums: dtype | None = None) -> Iterator[Epilogue]:
    yield Epilogue([program.output(0, order)])


def product_schedule(name: str) -> Callable[[Schedule], Schedule]:
    """The driver's library comes first, and may decline before it has touched the program."""

    def register(function: Schedule) -> Schedule:
        def choose(program: Program, *arguments: Any) -> None:
            library = driver_of(program.device).products.get(name)
            if library is None or library(program, *arguments) is NotImplemented:
                function(program, *arguments)

        PRODUCTS[name] = choose
        gpu_schedule(name)(lambda program, *inputs: choose(program, functools.partial(_plain, program), *inputs))
        return function

    return register


def _finished(product: Value, *arguments: Any) -> list[Value]:
    *sides, formula, has_bias = arguments
    return formula(product + sides.pop(0).cast(product.dtype) if has_bias else product, *sides)


@contextlib.contextmanager
def library_result(
    program: Program, ending: Ending, order: Sequence[int] | None, element: dtype, bias: Operand | None = None
) -> Iterator[Operand]:
    """Where a library writes a product, dense in that order. The bias and the epilogue follow in one kernel."""
    with ending(order, element) as epilogue:
        operands, formula, has_bias = epilogue.biased(bias)
        if formula == STORE and len(operands) == 1 and operands[0].dtype is element and operands[0].is_dense(order):
            yield operands[0]
            return
        yield (result := program.temporary(epilogue.shape, element, order))
        read = len(operands) - len(formula.stored)
        map_elements(program, _finished, operands[read:], [result, *operands[:read]], (formula, has_bias))
