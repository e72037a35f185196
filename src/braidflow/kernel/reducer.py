"""How a reduction folds elements, apart from the order in which a back end visits them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from braidflow.core.dtypes import dtype, float64, int64
from braidflow.kernel.values import Value

State = Sequence[Value]


@dataclass(frozen=True, eq=False)
class Reducer:
    """A fold whose state is a tuple of values. `combine` must be associative and commutative."""

    # The first input's dtype to the (dtype, value) of each part of the empty state.
    identity: Callable[[dtype], Sequence[tuple[dtype, Any]]]
    combine: Callable[[State, State], State]
    # One element of each input to a state; its parts are converted to the state's dtypes.
    element: Callable[..., State] = lambda *values: values
    # The final state and the float64 count of elements to one value for each output.
    finish: Callable[[State, Value], State] = lambda state, count: state
    # Whether `element` also gets the element's row-major position among the reduced dimensions.
    positions: bool = False


def add_states(first: State, second: State) -> State:
    return [one + other for one, other in zip(first, second)]


def wide_type(element: dtype) -> dtype:
    """Sums run in 64 bits, which keeps them accurate on long inputs."""
    return float64 if element.is_floating_point else int64


def wide_zero(element: dtype) -> list[tuple[dtype, int]]:
    return [(wide_type(element), 0)]


def float_zeros(count: int) -> Callable[[dtype], list[tuple[dtype, int]]]:
    """The identity of so many sums in float64, whatever the input's type."""
    return lambda element: [(float64, 0)] * count


MEAN_REDUCER = Reducer(wide_zero, add_states, finish=lambda state, count: [state[0] / count])
