"""The constants of a convolution, shared by its ops and their schedules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from braidflow.core.shapes import Shape


class Convolution(NamedTuple):
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int

    def reach(self, kernel: Sequence[int]) -> Shape:
        """How many input pixels the dilated filter spans."""
        return tuple(step * (size - 1) + 1 for size, step in zip(kernel, self.dilation))

    def output_size(self, input: Sequence[int], kernel: Sequence[int]) -> Shape:
        return tuple(
            (size + 2 * pad - reach) // step + 1
            for size, pad, reach, step in zip(input, self.padding, self.reach(kernel), self.stride)
        )
