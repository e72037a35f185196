"""Builds the equations that say which dimensions of an op's inputs and output belong together."""

from __future__ import annotations

from typing import Any

from braidflow.core.meta import TensorMeta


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
