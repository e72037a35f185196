"""Tensors within lists, tuples and dicts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from braidflow.tensor import Tensor


def rebuilt(container: Any, items: list[Any]) -> Any:
    """A container of the same type and keys, with these items."""
    if isinstance(container, dict):
        made = container.copy()
        made.update(zip(container, items))
        return made
    return getattr(type(container), "_make", type(container))(items)


def mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A container in which no tensor is replaced stays the same object."""
    if not isinstance(value, list | tuple | dict):
        return function(value) if isinstance(value, Tensor) else value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [mapped(function, each) for each in old]
    return value if all(one is other for one, other in zip(old, new)) else rebuilt(value, new)
