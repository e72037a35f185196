"""One generator for every reduction. How the work is cut depends on shapes alone, so results never vary by thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from braidflow.backends.common.access import Access, Cursor, as_operand, describe, positions, sources_by_name
from braidflow.backends.common.elementwise import task_elements
from braidflow.backends.common.operand import Operand, coalesce
from braidflow.backends.common.program import Program
from braidflow.core import dtypes
from braidflow.core import strides as stride_rules
from braidflow.core.dtypes import dtype
from braidflow.core.shapes import ceil_divide, round_up
from braidflow.kernel import Builder, Value, kernel
from braidflow.kernel.math import dot, minimum, select, unravel
from braidflow.kernel.reducer import Reducer, State
from braidflow.kernel.targets.processor import current_target

_COLUMN_BLOCK = 1024
# Rows folded in registers between two visits to the running state.
_ROW_GROUP = 4


class _Form(NamedTuple):
    """What a reduction kernel is specialised on."""

    reducer: Reducer
    element_type: dtype
    accesses: tuple[Access, ...]
    # The last `stored_count` of these are written, at every element.
    input_count: int
    stored_count: int
    kept_rank: int
    reduced_rank: int
    reads_states: bool
    writes_states: bool


class _Frame:
    """What both kernels share. Dimensions are listed kept, then reduced, each outermost first."""

    def __init__(self, builder: Builder, form: _Form, vector_dimension: int) -> None:
        self.builder, self.form = builder, form
        count, rank = len(form.accesses), form.kept_rank + form.reduced_rank
        self.sizes, self.blocks, self.grid = (builder.integers(name, rank) for name in ("sizes", "blocks", "grid"))
        flat = builder.integers("strides", count * rank)
        self.strides = [flat[index::count] for index in range(count)]
        self.cursors = [
            Cursor(builder, index, access, self.strides[index][vector_dimension])
            for index, access in enumerate(form.accesses)
        ]
        self.count = builder.real("count")
        self.piece_stride = builder.integer("piece_stride")
        self.identity = [builder.constant(value, kind) for kind, value in form.reducer.identity(form.element_type)]

    def units(self) -> Iterator[tuple[list[Value], list[Value], Value]]:
        """Each unit's first and last coordinates, and where its piece of the output starts."""
        units, task_units = self.builder.integers("units", 2)
        first = self.builder.task * task_units
        for unit in self.builder.range(first, minimum(first + task_units, units)):
            starts = [index * block for index, block in zip(unravel(unit, self.grid), self.blocks)]
            stops = [minimum(start + block, size) for start, block, size in zip(starts, self.blocks, self.sizes)]
            pieces: Any = math.prod(self.grid[self.form.kept_rank :])
            yield starts, stops, unit % pieces * self.piece_stride

    def nest(self, starts: Sequence[Value], stops: Sequence[Value]) -> Iterator[list[Value]]:
        if not starts:
            yield []
            return
        for index in self.builder.range(starts[0], stops[0]):
            for rest in self.nest(starts[1:], stops[1:]):
                yield [index, *rest]

    def element(self, coordinates: Sequence[Any], column: Value, mask: Value | None) -> State:
        places = [
            (cursor, dot(coordinates, strides))
            for cursor, strides in zip(self.cursors[: self.form.input_count], self.strides)
        ]
        read = self.form.input_count - self.form.stored_count
        values: State = [cursor.load(start, column, mask) for cursor, start in places[:read]]
        if not self.form.reads_states:
            values = self.form.reducer.element(*values)
        for (cursor, start), value in zip(places[read:], values):
            cursor.store(start, column, value, mask)
        values = values[self.form.stored_count :]
        return [value.cast(empty.dtype).splat(self.builder.lanes) for value, empty in zip(values, self.identity)]

    def results(self, state: State, coordinates: Sequence[Any]) -> Iterator[tuple[Cursor, Any, Value]]:
        values = state if self.form.writes_states else self.form.reducer.finish(state, self.count)
        for index, value in enumerate(values, self.form.input_count):
            yield self.cursors[index], dot(coordinates, self.strides[index]), value


@kernel
def _reduce_along(builder: Builder, form: _Form) -> None:
    """Vectors run along the innermost reduced dimension."""
    frame, kept, combine = _Frame(builder, form, -1), form.kept_rank, form.reducer.combine
    for starts, stops, piece in frame.units():
        running = [builder.variable(empty.splat(builder.lanes)) for empty in frame.identity]
        for outer in frame.nest(starts[kept:-1], stops[kept:-1]):
            rest = starts[-1]
            if len(frame.identity) == form.input_count == 1 and builder.lanes > 1:
                # With so little to do for each vector, one chain of combinations would wait on its own latency.
                rest += (stops[-1] - rest) & -(2 * builder.lanes)
                for column in builder.range(starts[-1], rest, 2 * builder.lanes):
                    pair = [frame.element([*starts[:kept], *outer], column + at, None) for at in (0, builder.lanes)]
                    (running[0].value,) = combine([running[0].value], combine(*pair))
            for column, mask in builder.vectors(rest, stops[-1], builder.lanes):
                old = [variable.value for variable in running]
                new = combine(old, frame.element([*starts[:kept], *outer], column, mask))
                for variable, before, after in zip(running, old, new):
                    variable.value = after if mask is None else select(mask, after, before)
        state: State = [variable.value for variable in running]
        while state[0].lanes > 1:
            state = combine(*zip(*(part.halves() for part in state)))
        for cursor, start, value in frame.results(state, starts[:kept]):
            cursor.pointer[start + piece] = value


@kernel
def _reduce_across(builder: Builder, form: _Form) -> None:
    """Vectors run along the innermost kept dimension, with the running states of a block of it in the cache."""
    kept, lanes, combine = form.kept_rank, builder.lanes, form.reducer.combine
    frame = _Frame(builder, form, kept - 1)
    running = [builder.local(empty.dtype, min(_COLUMN_BLOCK, task_elements())) for empty in frame.identity]
    for starts, stops, piece in frame.units():
        first, last = starts[kept - 1], stops[kept - 1]
        for column in builder.range(0, last - first, lanes):
            for part, empty in zip(running, frame.identity):
                (part + column).store(empty.splat(lanes))
        for outer in frame.nest(starts[kept:-1], stops[kept:-1]):
            split = stops[-1] - (stops[-1] - starts[-1]) % _ROW_GROUP
            for begin, end, group in ((starts[-1], split, _ROW_GROUP), (split, stops[-1], 1)):
                for row in builder.range(begin, end, group):
                    for column, mask in builder.vectors(first, last, lanes):
                        state: State = [(part + (column - first)).load(lanes) for part in running]
                        for step in range(group):
                            coordinates = [*starts[: kept - 1], 0, *outer, row + step]
                            state = combine(state, frame.element(coordinates, column, mask))
                        for part, value in zip(running, state):
                            (part + (column - first)).store(value)
        for column, mask in builder.vectors(first, last, lanes):
            state = [(part + (column - first)).load(lanes) for part in running]
            for cursor, start, value in frame.results(state, starts[: kept - 1]):
                cursor.store(start + piece, column, value, mask)


def reduce_elements(
    program: Program,
    reducer: Reducer,
    outputs: Sequence[Operand],
    inputs: Sequence[Operand | float],
    dims: Sequence[int],
    stored: Sequence[Operand] = (),
) -> None:
    """Folds the inputs, broadcast to the first one's shape, over `dims`. Outputs may keep those dimensions or not.

    With `stored`, the reducer's `element` gives a value for each of them ahead of its state.
    """
    main = inputs[0]
    assert isinstance(main, Operand)
    if outputs[0].numel == 0:
        return
    program.operations += main.numel
    kept = [dim for dim in range(main.ndim) if dim not in dims]
    extents = [size if dim in dims else 1 for dim, size in enumerate(main.shape)]
    if reducer.positions:
        inputs = [*inputs, positions(extents, stride_rules.dense(extents))]

    def spread(output: Operand) -> Operand:
        strides = dict(enumerate(output.strides) if output.ndim == main.ndim else zip(kept, output.strides))
        return output.window(main.shape, [strides[dim] if dim in kept else 0 for dim in range(main.ndim)])

    results, count = [spread(each) for each in outputs], math.prod(extents)
    _launch(program, reducer, main.dtype, results, [*inputs, *stored], dims, count, False, len(stored))


def merge_states(
    program: Program,
    reducer: Reducer,
    element_type: dtype,
    outputs: Sequence[Operand],
    states: Sequence[Operand],
    count: int,
) -> None:
    """Finishes a fold of `count` elements from its pieces' states, which lie along the first dimension."""
    _launch(program, reducer, element_type, outputs, states, [0], count, True)


def _launch(
    program: Program,
    reducer: Reducer,
    element_type: dtype,
    outputs: Sequence[Operand],
    inputs: Sequence[Operand | float],
    dims: Sequence[int],
    count: int,
    reads_states: bool,
    stored_count: int = 0,
) -> None:
    """Outputs have the inputs' shape here, with strides of zero on the reduced dimensions."""
    shape = outputs[0].shape
    operands = [*(as_operand(each, shape) for each in inputs), *outputs]
    order = sorted(range(len(shape)), key=lambda dim: -(operands[0].strides[dim] or math.inf))
    kept = coalesce(shape, [dim for dim in order if dim not in dims], operands)
    reduced = coalesce(shape, [dim for dim in order if dim in dims], operands) or [(1, (0,) * len(operands))]
    across = bool(kept) and (reduced[-1][0] == 1 or 0 < kept[-1][1][0] < (reduced[-1][1][0] or math.inf))
    across = across and (kept[-1][0] > 2 or reduced[-1][0] < 16)

    blocks = [1] * len(kept)
    if across:
        blocks[-1] = min(kept[-1][0], _COLUMN_BLOCK, task_elements())
    kept_units = math.prod(ceil_divide(size, block) for (size, _), block in zip(kept, blocks))
    total = math.prod(shape)
    # With few independent units, the reduced dimensions are cut too, and a second launch merges the pieces.
    wanted = (
        1
        if reads_states
        else max(1, min(current_target().wanted_tasks, total // (2 * task_elements()), count // 64) // kept_units)
    )
    for index, (size, _) in enumerate(reduced):
        block = ceil_divide(size, wanted) or 1
        blocks.append(round_up(block, 16) if index == len(reduced) - 1 else block)
        wanted = max(1, wanted // (ceil_divide(size, blocks[-1]) or 1))
    sizes = [size for size, _ in kept + reduced]
    grid = [ceil_divide(size, block) or 1 for size, block in zip(sizes, blocks)]
    pieces, kept_shape = math.prod(grid[len(kept) :]), sizes[: len(kept)]

    strides = [list(each) for _, each in kept + reduced]
    written = list(outputs)
    if pieces > 1:
        states = reducer.identity(element_type)
        written = [program.temporary((pieces, *kept_shape), dtypes.arithmetic_type(kind)) for kind, _ in states]
        for dim, own in enumerate(strides):
            own[len(inputs) :] = [written[0].strides[dim + 1] if dim < len(kept) else 0] * len(written)
    accesses = tuple(map(describe, [*operands[: len(inputs)], *written], strides[len(kept) - 1 if across else -1]))
    form = _Form(
        reducer, element_type, accesses, len(inputs), stored_count, len(kept), len(reduced), reads_states, pieces > 1
    )
    units = math.prod(grid)
    task_units = max(1, task_elements() * units // max(total, 16 * units))
    generator: Callable[..., Any] = _reduce_across if across else _reduce_along
    program.launch(
        generator(form),
        ceil_divide(units, task_units),
        sizes=sizes,
        blocks=blocks,
        grid=grid,
        strides=[stride for own in strides for stride in own],
        count=count,
        piece_stride=math.prod(kept_shape) if pieces > 1 else 0,
        units=(units, task_units),
        **sources_by_name([*inputs, *written]),
    )
    if pieces > 1:
        finals = [
            output.window(written[0].shape, [0, *(own[index] for _, own in kept)])
            for index, output in enumerate(outputs, len(inputs))
        ]
        merge_states(program, reducer, element_type, finals, written, count)
