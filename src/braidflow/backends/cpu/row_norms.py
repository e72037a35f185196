"""Layer and RMS normalization of contiguous rows, each of which is read from memory once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from braidflow.backends.common.elementwise import TASK_ELEMENTS, arranged
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.common.reduction import reduce_elements
from braidflow.core.dtypes import arithmetic_type, dtype
from braidflow.core.shapes import ceil_divide
from braidflow.kernel import Builder, Pointer, Value, kernel
from braidflow.kernel.math import fma, maximum, minimum, select, sqrt
from braidflow.kernel.reducer import Reducer, add_states, float_zeros

# Longer rows would leave the cache between passes, and need wider sums.
LONGEST_ROW = 1 << 14
# Rows that share one partial gradient of the parameters: enough to make it cheap, few enough to keep it accurate.
_FEWEST_ROWS, _MOST_ROWS = 32, 256

_SUMS = Reducer(float_zeros(2), add_states)


class _Form(NamedTuple):
    element: dtype
    centred: bool
    weight: dtype | None
    bias: dtype | None = None


class _Place(NamedTuple):
    column: Value
    mask: Value | None
    lanes: int

    def load(self, row: Pointer) -> Value:
        return (row + self.column).load(self.lanes, self.mask)

    def store(self, row: Pointer, value: Value) -> None:
        (row + self.column).store(value, self.mask)


class _Frame:
    """What both kernels share."""

    def __init__(self, builder: Builder, form: _Form) -> None:
        self.builder, self.form, self.element = builder, form, arithmetic_type(form.element)
        self.lanes = builder.target.lanes(self.element)
        self.count, self.length, self.task_rows = builder.integers("extents", 3)
        self.source, self.result = (builder.buffer(name, form.element) for name in ("source", "result"))
        self.weight = builder.buffer("weight", form.weight) if form.weight else None
        self.eps, self.share = builder.real("eps").cast(self.element), 1 / self.length.cast(self.element)

    def starts(self) -> Iterator[Value]:
        first = self.builder.task * self.task_rows
        for row in self.builder.range(first, minimum(first + self.task_rows, self.count)):
            yield row * self.length

    def places(self) -> Iterator[_Place]:
        for column, mask in self.builder.vectors(0, self.length, self.lanes):
            yield _Place(column, mask, self.lanes)

    def weighted(self, place: _Place, value: Value) -> Value:
        return value if self.weight is None else value * place.load(self.weight)

    def means(self, count: int, terms: Callable[[_Place], Sequence[Value]]) -> list[Value]:
        totals = [self.builder.variable(0, self.element, self.lanes) for _ in range(count)]
        for place in self.places():
            for total, term in zip(totals, terms(place), strict=True):
                total.value += term if place.mask is None else select(place.mask, term, 0)
        return [total.value.reduce(Value.__add__) * self.share for total in totals]

    def statistics(self, row: Pointer, grad: Pointer | None = None) -> tuple[Callable[[_Place], Value], list[Value]]:
        """The standardized row; then its scale, and the means of the weighted gradient alone and times that row."""
        centred, zero = self.form.centred, self.builder.constant(0, self.element)
        # The second pass finds what rounding took from this mean, for rows whose spread is small beside it.
        rough = self.means(1, lambda place: [place.load(row)])[0] if centred else zero

        def terms(place: _Place) -> list[Value]:
            deviation = place.load(row) - rough
            inner = [] if grad is None else [self.weighted(place, place.load(grad))]
            return [deviation, deviation * deviation, *inner, *(each * deviation for each in inner)]

        remainder, squares, *others = self.means(2 if grad is None else 4, terms)
        remainder = remainder if centred else zero
        scale = 1 / sqrt(maximum(squares - remainder * remainder, 0) + self.eps)
        if others:
            mean, along = others
            others = [mean, (along - mean * remainder) * scale] if centred else [zero, along * scale]
        return lambda place: (place.load(row) - rough - remainder) * scale, [scale, *others]


@kernel
def _normalize_rows(builder: Builder, form: _Form) -> None:
    frame, bias = _Frame(builder, form), builder.buffer("bias", form.bias) if form.bias else None
    for start in frame.starts():
        standard, _ = frame.statistics(frame.source + start)
        for place in frame.places():
            value = frame.weighted(place, standard(place))
            place.store(frame.result + start, value if bias is None else value + place.load(bias))


@kernel
def _normalize_rows_backward(builder: Builder, form: _Form) -> None:
    frame, incoming = _Frame(builder, form), builder.buffer("incoming", form.element)
    of_weight, of_bias = (
        builder.buffer(name, frame.element) + builder.task * frame.length for name in ("of_weight", "of_bias")
    )
    for place in frame.places():
        for partial in (of_weight, of_bias):
            place.store(partial, builder.constant(0, frame.element, frame.lanes))
    for start in frame.starts():
        standard, (scale, mean, along) = frame.statistics(frame.source + start, incoming + start)
        for place in frame.places():
            grad, value = place.load(incoming + start), standard(place)
            place.store(frame.result + start, fma(value, -along, frame.weighted(place, grad) - mean) * scale)
            place.store(of_weight, fma(grad, value, place.load(of_weight)))
            place.store(of_bias, grad + place.load(of_bias))


def normalize(
    program: Program,
    source: Operand,
    weight: Operand | None,
    bias: Operand | None,
    eps: Operand,
    length: int,
    centred: bool,
) -> None:
    rows, task_rows = source.numel // length, ceil_divide(TASK_ELEMENTS, length)
    weight, bias = (each and arranged(program, each) for each in (weight, bias))
    program.operations += 8 * source.numel
    program.launch(
        _normalize_rows(_Form(source.dtype, centred, weight.dtype if weight else None, bias.dtype if bias else None)),
        ceil_divide(rows, task_rows),
        extents=(rows, length, task_rows),
        source=arranged(program, source),
        result=program.output(0),
        weight=weight,
        bias=bias,
        eps=eps,
    )


def differentiate(
    program: Program,
    incoming: Operand,
    source: Operand,
    weight: Operand | None,
    eps: Operand,
    length: int,
    centred: bool,
) -> None:
    rows, task_rows = source.numel // length, min(max(TASK_ELEMENTS // length, _FEWEST_ROWS), _MOST_ROWS)
    tasks = ceil_divide(rows, task_rows)
    totals = [program.output(index).window((1, length), (length, 1)) for index in (1, 2)]
    partials = totals if tasks == 1 else [program.temporary((tasks, length), each.dtype) for each in totals]
    program.operations += 16 * source.numel
    program.launch(
        _normalize_rows_backward(_Form(source.dtype, centred, weight.dtype if weight else None)),
        tasks,
        extents=(rows, length, task_rows),
        source=arranged(program, source),
        incoming=arranged(program, incoming, element=source.dtype),
        result=program.output(0),
        weight=weight and arranged(program, weight),
        eps=eps,
        of_weight=partials[0],
        of_bias=partials[1],
    )
    if tasks > 1:
        reduce_elements(program, _SUMS, totals, partials, (0,))
