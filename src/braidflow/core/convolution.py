"""The constants of a convolution, shared by its ops and their schedules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from braidflow.core.shapes import Shape


class Phase(NamedTuple):
    """In one dimension, the pixels with one remainder of the stride. To them the gradient is a stride-1 convolution."""

    pixels: range
    taps: range
    # Where the first tap reads for the first pixel, and how far each further tap moves from there.
    shift: int
    dilation: int

    @property
    def shifts(self) -> list[int]:
        return [self.shift + index * self.dilation for index in range(len(self.taps))]


def _phases(size: int, extent: int, stride: int, padding: int, dilation: int) -> list[Phase]:
    common, phases = math.gcd(stride, dilation), []
    for start in range(min(stride, size)):
        first = next((tap for tap in range(extent) if (start + padding - tap * dilation) % stride == 0), extent)
        shift = (start + padding - first * dilation) // stride if first < extent else 0
        phases.append(
            Phase(range(start, size, stride), range(first, extent, stride // common), shift, -dilation // common)
        )
    return phases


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

    def phases(self, input: Sequence[int], kernel: Sequence[int]) -> list[list[Phase]]:
        """Those of each dimension of the input's gradient."""
        return [*map(_phases, input, kernel, self.stride, self.padding, self.dilation)]
