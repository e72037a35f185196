"""What schedules work with: strided windows on the inputs, outputs and temporaries of a program."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from braidflow.core import strides as stride_rules
from braidflow.core.dtypes import dtype
from braidflow.core.shapes import Shape, replaced

# A slot of this number has no memory: its "value" at an element is that element's offset.
POSITION = -1


@dataclass(frozen=True)
class Operand:
    """Strides are physical. They and the offset count elements."""

    slot: int
    dtype: dtype
    shape: Shape
    strides: Shape
    offset: int = 0
    # A Python number, which arrives in the argument word itself.
    is_number: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> Shape:
        return stride_rules.order_of(self.strides)

    @property
    def span(self) -> int:
        return stride_rules.span(self.shape, self.strides)

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        """Without gaps, in this order of dimensions; row-major by default."""
        return stride_rules.equivalent(self.shape, self.strides, stride_rules.dense(self.shape, order))

    def window(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Operand:
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=self.offset + offset)

    def expand(self, shape: Sequence[int]) -> Operand:
        return self.window(shape, stride_rules.broadcast(self.shape, self.strides, shape))

    def permute(self, order: Sequence[int]) -> Operand:
        return self.window([self.shape[dim] for dim in order], [self.strides[dim] for dim in order])

    def turned(self) -> Operand:
        """With the last two dimensions swapped."""
        return self.permute([*range(self.ndim - 2), -1, -2])

    def inserted(self, dim: int) -> Operand:
        """With a dimension of one element before `dim`."""
        return self.window((*self.shape[:dim], 1, *self.shape[dim:]), (*self.strides[:dim], 0, *self.strides[dim:]))

    def distinct(self, kept: int = 0) -> Operand:
        """Without what broadcasting repeats, which is not worth copying. The last `kept` dimensions stay whole."""
        outer = self.ndim - kept
        sizes = [size if stride else min(size, 1) for size, stride in zip(self.shape[:outer], self.strides)]
        return self.window((*sizes, *self.shape[outer:]), self.strides)

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> Operand:
        stride = self.strides[dim]
        return self.window(
            replaced(self.shape, dim, length), replaced(self.strides, dim, stride * step), start * stride
        )

    def sliced(self, ranges: Sequence[range]) -> Operand:
        """With one range for each of the last dimensions."""
        operand = self
        for dim, each in enumerate(ranges, self.ndim - len(ranges)):
            operand = operand.narrow(dim, each.start, len(each), each.step)
        return operand

    def along(self, dim: int, rank: int) -> Operand:
        """A vector placed on one dimension of `rank`, ready to broadcast."""
        return self.window(replaced((1,) * rank, dim, self.shape[0]), replaced((0,) * rank, dim, self.strides[0]))

    def view(self, shape: Sequence[int]) -> Operand | None:
        strides = stride_rules.for_view(self.shape, self.strides, tuple(shape))
        return None if strides is None else self.window(shape, strides)


def coalesce(shape: Sequence[int], order: Sequence[int], operands: Sequence[Operand]) -> list[tuple[int, Shape]]:
    """The dimensions in `order` as (size, each operand's stride), merged wherever every operand allows."""
    merged: list[tuple[int, Shape]] = []
    for dim in order:
        size, strides = shape[dim], tuple(operand.strides[dim] for operand in operands)
        if size == 1:
            continue
        if merged and merged[-1][1] == tuple(size * stride for stride in strides):
            size *= merged.pop()[0]
        merged.append((size, strides))
    return merged
