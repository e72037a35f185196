"""Einstein summation, as a chain of batched matrix products from left to right."""

from __future__ import annotations

import collections
import functools
import math
import re
from typing import Any

from braidflow.core.meta import result_type
from braidflow.core.shapes import Shape
from braidflow.ops.matmul import matmul
from braidflow.ops.registration import public
from braidflow.tensor import Tensor

# A letter, or for a dimension under the ellipsis its position from the end.
Label = str | int
Labelled = tuple[Tensor, list[Label]]

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _parse(equation: str, term: str, hidden: int) -> list[Label]:
    match = _TERM.fullmatch(term)
    if match is None:
        raise RuntimeError(f"einsum: the term {term!r} of {equation!r} may hold only letters and one '...'")
    return [*match[1], *range(-hidden if match[2] else 0, 0), *match[3]]


@functools.lru_cache(maxsize=256)
def _labels(equation: str, *operands: Shape) -> tuple[list[list[Label]], list[Label]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise RuntimeError(f"einsum: {equation!r} has {len(terms)} terms, but there are {len(operands)} operands")
    inputs = [_parse(equation, term, len(each) - len(term) + 3) for term, each in zip(terms, operands)]
    for term, labels, each in zip(terms, inputs, operands):
        if len(labels) != len(each):
            raise RuntimeError(f"einsum: the term {term!r} does not fit an operand of shape {list(each)}")
    counts = collections.Counter(label for labels in inputs for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label in counts if isinstance(label, str) and counts[label] == 1))
    output = _parse(equation, right, sum(isinstance(label, int) for label in counts))
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise RuntimeError(f"einsum: each output label of {equation!r} must appear once, and in some input")
    return inputs, output


def _without_repeats(tensor: Tensor, labels: list[Label]) -> Labelled:
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            if tensor.shape[first] != tensor.shape[second]:
                raise RuntimeError(f"einsum: {label!r} is repeated for different sizes of shape {list(tensor.shape)}")
            tensor = tensor.diagonal(0, first, second)
            labels = [*(each for dim, each in enumerate(labels) if dim not in (first, second)), label]
    return tensor, labels


def _ordered(operand: Labelled, order: list[Label]) -> Tensor:
    tensor, labels = operand
    return tensor if labels == order else tensor.permute([labels.index(label) for label in order])


def _expanded(operand: Labelled, sizes: dict[Label, int]) -> Labelled:
    tensor, labels = operand
    shape = tuple([sizes[label] for label in labels])
    return tensor if tensor.shape == shape else tensor.expand(shape), labels


def _keeping(operand: Labelled, needed: set[Label]) -> Labelled:
    tensor, labels = operand
    dims = [dim for dim, label in enumerate(labels) if label not in needed]
    return tensor.sum(dims) if dims else tensor, [label for label in labels if label in needed]


def _contract(first: Labelled, second: Labelled, needed: set[Label], sizes: dict[Label, int]) -> Labelled:
    first, second = _keeping(first, needed | set(second[1])), _keeping(second, needed | set(first[1]))
    batch = [label for label in first[1] if label in second[1] and label in needed]
    summed = [label for label in first[1] if label in second[1] and label not in needed]
    rows, columns = ([label for label in own if label not in batch + summed] for _, own in (first, second))

    def matrices(operand: Labelled, *groups: list[Label]) -> Tensor:
        shape = [math.prod(map(sizes.__getitem__, group)) for group in groups]
        return _ordered(operand, sum(groups, [])).reshape(shape)

    left, right = matrices(first, batch, rows, summed), matrices(second, batch, summed, columns)
    if summed and left.dtype is not right.dtype:
        common = result_type(left._layout.meta, right._layout.meta)
        left, right = left.to(common), right.to(common)
    labels = batch + rows + columns
    return (matmul(left, right) if summed else left * right).reshape([sizes[label] for label in labels]), labels


@public(method=False)
def einsum(equation: str, *operands: Any) -> Tensor:
    tensors = list(operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands)
    if not isinstance(equation, str) or not tensors:
        raise ValueError("einsum: give the equation as a string, and then at least one tensor")
    inputs, output = _labels(equation, *[each.shape for each in tensors])
    labelled = [_without_repeats(tensor, labels) for tensor, labels in zip(tensors, inputs)]
    sizes: dict[Label, int] = {}
    for tensor, labels in labelled:
        for label, size in zip(labels, tensor.shape):
            if sizes.setdefault(label, size) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                found = [list(each.shape) for each in tensors]
                raise RuntimeError(f"einsum: {label!r} in {equation!r} has sizes {sizes[label]} and {size} in {found}")
    result, *rest = [_expanded(each, sizes) for each in labelled]
    for index, operand in enumerate(rest, 1):
        result = _contract(result, operand, set(output).union(*(labels for _, labels in rest[index:])), sizes)
    tensor, labels = _keeping(result, set(output))
    return tensor.permute([labels.index(label) for label in output])
