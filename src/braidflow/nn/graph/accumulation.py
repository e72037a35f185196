"""Gradient accumulation: a batch is cut into parts, and the parts' results are joined again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from braidflow.graph.nesting import mapped, rebuilt
from braidflow.ops import namespace as ops
from braidflow.ops.global_tensors import moved
from braidflow.tensor import Tensor


def _piece_count(tensor: Tensor) -> int:
    where: Any = tensor._layout.meta.device
    return math.prod(where.placement.shape[axis] for axis in where.axes_splitting(0)) if where.sbp else 1


def _cut_like(tensor: Tensor, other: Tensor) -> Tensor:
    where: Any = other._layout.meta.device
    return moved(tensor, where) if other.is_global else tensor


class Cut:
    """The batch is seen as groups x parts x rest. With a group for each rank's piece, no sample leaves its rank.

    All inputs have the same groups, however they are split, so that a sample stays with its label.
    """

    def __init__(self, tensors: Sequence[Tensor], count: int) -> None:
        batched = [each for each in tensors if each.ndim]
        for tensor in batched:
            if len(tensor) % count:
                raise RuntimeError(
                    f"gradient accumulation cuts each input into {count} equal parts, but one has shape "
                    f"{tuple(tensor.shape)}; use a batch size that is a multiple of {count}"
                )
        self._count, self._lengths = count, {len(each) // count for each in batched} - {0}
        groups = math.lcm(*map(_piece_count, batched))
        self._groups = 1 if any(length % groups for length in self._lengths) else groups

    def part(self, value: Any, index: int) -> Any:
        """Tensors without dimensions, and Python values, go to every part."""
        return mapped(lambda tensor: self._part(tensor, index) if tensor.ndim else tensor, value)

    def _part(self, tensor: Tensor, index: int) -> Tensor:
        length = len(tensor) // self._count // self._groups
        if self._groups == 1:
            part = tensor.narrow(0, index * length, length)
        else:
            part = tensor.unflatten(0, (self._groups, self._count, length)).select(1, index).flatten(0, 1)
        return _cut_like(part, tensor)

    def joined(self, results: Sequence[Any]) -> Any:
        """Tensors are concatenated, in the batch's order; those without dimensions, such as losses, are stacked."""
        first = results[0]
        if isinstance(first, list | tuple | dict):
            keys = first if isinstance(first, dict) else range(len(first))
            return rebuilt(first, [self.joined([each[key] for each in results]) for key in keys])
        if not isinstance(first, Tensor):
            return first
        if not first.ndim:
            return ops.stack(list(results))
        if self._groups == 1 or all(len(first) % length for length in self._lengths):
            return _cut_like(ops.cat(list(results)), first)
        shape = self._groups, len(first) // self._groups
        return ops.stack([each.unflatten(0, shape) for each in results], 1).flatten(0, 2)
