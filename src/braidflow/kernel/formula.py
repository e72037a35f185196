"""Several elementwise ops and reductions as one function of kernel values."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from braidflow.core.dtypes import dtype
from braidflow.kernel.reducer import Reducer, State
from braidflow.kernel.values import Value


class Step(NamedTuple):
    """One op's expression. Operands are register numbers: the formula's inputs first, then each step's results."""

    expression: Callable[..., Any]
    operands: tuple[int, ...]
    read_as: tuple[dtype | None, ...]
    constants: tuple[Hashable, ...]
    # What each result is rounded to.
    types: tuple[dtype, ...]


class Fold(NamedTuple):
    reducer: Reducer
    operands: tuple[int, ...]
    element_type: dtype


class Formula(NamedTuple):
    """Equal formulas share a kernel."""

    steps: tuple[Step, ...]
    stored: tuple[int, ...]
    folds: tuple[Fold, ...] = ()

    def read_as(self, count: int) -> list[dtype | None]:
        """For each of the inputs, the type that all its readers convert it to. A loop can then do that once."""
        kinds: list[set[dtype | None]] = [set() for _ in range(count)]
        uses = [pair for step in self.steps for pair in zip(step.operands, step.read_as)]
        unconverted = [*self.stored, *(index for fold in self.folds for index in fold.operands)]
        for index, kind in (*uses, *zip(unconverted, itertools.repeat(None))):
            if index < count:
                kinds[index].add(kind)
        return [own.pop() if len(own) == 1 else None for own in kinds]

    def __call__(self, *inputs: Value) -> list[Value]:
        """The values to store, then one element's part of each fold's state."""
        registers = list(inputs)
        for step in self.steps:
            operands = [registers[index] for index in step.operands]
            operands = [value if kind is None else value.cast(kind) for value, kind in zip(operands, step.read_as)]
            results = step.expression(*operands, *step.constants)
            results = [results] if isinstance(results, Value) else results
            registers += [
                result.rounded(kind).splat(inputs[0].lanes) for result, kind in zip(results, step.types, strict=True)
            ]
        terms = [fold.reducer.element(*(registers[index] for index in fold.operands)) for fold in self.folds]
        return [*(registers[index] for index in self.stored), *itertools.chain(*terms)]


# It stores its one input.
STORE = Formula((), (0,))


@functools.lru_cache(maxsize=512)
def joint_reducer(formula: Formula) -> Reducer:
    """All the folds side by side. Its first input only gives the order of the walk."""
    identities = [fold.reducer.identity(fold.element_type) for fold in formula.folds]
    bounds = list(itertools.pairwise(itertools.accumulate(map(len, identities), initial=0)))

    def parts(*states: State) -> Iterator[tuple[Reducer, list[State]]]:
        for fold, (start, stop) in zip(formula.folds, bounds):
            yield fold.reducer, [state[start:stop] for state in states]

    def combine(first: State, second: State) -> Sequence[Value]:
        return [value for reducer, own in parts(first, second) for value in reducer.combine(*own)]

    def finish(state: State, count: Value) -> Sequence[Value]:
        return [value for reducer, (own,) in parts(state) for value in reducer.finish(own, count)]

    return Reducer(lambda _: [*itertools.chain(*identities)], combine, lambda guide, *inputs: formula(*inputs), finish)


class Head(NamedTuple):
    """The product whose result is a formula's first input."""

    name: str
    input_count: int
    attributes: tuple[Any, ...]
    dtype: dtype
    # How many of the fused op's last outputs it writes itself.
    own_outputs: int = 0


class Fusion(NamedTuple):
    """The attribute of a fused op, whose inputs are the head's and then the formula's."""

    formula: Formula
    shape: tuple[int, ...]
    # What the folds reduce.
    dims: tuple[int, ...] = ()
    head: Head | None = None
