"""The numbers that a piece's elements have in the whole tensor. Random values and ranges depend on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from braidflow.core import strides
from braidflow.core.shapes import Shape


class Numbering(NamedTuple):
    """An element's number is `origin` plus its coordinates times `steps`. None stands for the whole."""

    origin: int
    steps: Shape

    @staticmethod
    def of(shape: Sequence[int], bounds: Sequence[tuple[int, int]] = ()) -> Numbering:
        """Row-major, for the part of a tensor that has these starts and stops."""
        steps = strides.dense(shape)
        return Numbering(sum(start * step for (start, _), step in zip(bounds, steps)), steps)
