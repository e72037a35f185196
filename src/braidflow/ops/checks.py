"""Checks of the values in an op's arguments."""

from __future__ import annotations

from typing import TypeVar

from braidflow.kernel import Value
from braidflow.ops.families import elementwise
from braidflow.tensor import Tensor, apply, memory
from braidflow.tensor.state import state

Checked = TypeVar("Checked", bound="Tensor | float")


def _pass_if(input: Value, valid: Value, error: type[Exception], message: str) -> Value:
    valid.builder.check(valid, error, message)
    return input


CHECK = elementwise(
    "check",
    ["input", "valid"],
    _pass_if,
    [lambda grad: grad, None],
    lambda input, valid, error, message: input,
    attributes=["error", "message"],
    masks=["valid"],
)


def checked(values: Tensor, valid: Tensor, message: str, error: type[Exception] = RuntimeError) -> Tensor:
    """The values, if `valid` holds everywhere. Eager code waits for the answer; a graph fails when it runs."""
    if state.tracer is not None:
        return apply(CHECK, (values, valid), (error, message))
    if not valid.is_meta and not memory.array_view(valid).all():
        raise error(message)
    return values


def within(values: Checked, low: float, high: float, message: str) -> Checked:
    """Refuses NaN, and values outside [low, high]."""
    if isinstance(values, Tensor):
        return checked(values, (values >= low) & (values <= high), message)  # type: ignore[return-value]
    if not low <= values <= high:
        raise RuntimeError(f"{message}, but got {values}")
    return values
