"""Builds the equations that say which dimensions of an op's inputs and output belong together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from braidflow.core.meta import TensorMeta


def is_split(meta: TensorMeta | None, dims: Iterable[int]) -> bool:
    """Whether ranks hold different parts of one of these dimensions."""
    where: Any = meta and meta.device
    return where is not None and where.sbp is not None and any(map(where.axes_splitting, dims))


def equation(arguments: Sequence[Any], terms: Sequence[str], results: str) -> str:
    """`terms` has an entry for each leading argument, present or not. The inputs after them are numbers."""
    padded = zip(arguments, [*terms, *[""] * len(arguments)])
    return f"{','.join(term for each, term in padded if isinstance(each, TensorMeta))}->{results}"


def letters(count: int, first: int = 0) -> str:
    return "".join(chr(ord("a") + index) for index in range(first, first + count))


def broadcast_labels(*arguments: Any) -> str:
    """A dimension of size one that broadcasts is needed whole by every piece."""
    shapes = [each.shape for each in arguments if isinstance(each, TensorMeta)]
    result = letters(max(map(len, shapes)))
    terms = [
        "".join("_" if size == 1 else label for size, label in zip(shape, result[len(result) - len(shape) :]))
        for shape in shapes
    ]
    return f"{','.join(terms)}->{result}"


def reduction_labels(input: TensorMeta, dims: tuple[int, ...], keepdim: bool, summed: bool = False) -> str:
    """A label that is missing from the output is summed over."""
    labels = letters(input.ndim)
    source = "".join("_" if dim in dims and not summed else label for dim, label in enumerate(labels))
    result = "".join(("_" if keepdim else "") if dim in dims else label for dim, label in enumerate(labels))
    return f"{source}->{result}"
