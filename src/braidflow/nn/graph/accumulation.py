"""Gradient accumulation: a batch is cut into parts, and the parts' results are joined again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from braidflow.ops import namespace as ops
from braidflow.tensor import Tensor


def _like(container: Any, items: list[Any]) -> Any:
    if isinstance(container, dict):
        made = container.copy()
        made.update(zip(container, items))
        return made
    return getattr(type(container), "_make", type(container))(items)


def part(value: Any, index: int, count: int) -> Any:
    """Tensors without dimensions, and Python values, go to every part."""
    if isinstance(value, list | tuple | dict):
        return _like(
            value, [part(each, index, count) for each in (value.values() if isinstance(value, dict) else value)]
        )
    if not isinstance(value, Tensor) or not value.ndim:
        return value
    if len(value) % count:
        raise RuntimeError(
            f"gradient accumulation cuts each input into {count} equal parts, but one has shape {tuple(value.shape)}; "
            f"use a batch size that is a multiple of {count}"
        )
    return value.narrow(0, index * (len(value) // count), len(value) // count)


def joined(results: Sequence[Any]) -> Any:
    """Tensors are concatenated; those without dimensions, such as losses, are stacked."""
    first = results[0]
    if isinstance(first, list | tuple | dict):
        keys = first if isinstance(first, dict) else range(len(first))
        return _like(first, [joined([each[key] for each in results]) for key in keys])
    if not isinstance(first, Tensor):
        return first
    return ops.cat(list(results)) if first.ndim else ops.stack(list(results))
