"""The operands of an optimizer's fused update."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def update_rows(inputs: Sequence[T], width: int, count: int) -> list[Sequence[T]]:
    """For each parameter: itself, its gradient and its states. The inputs after these are numbers."""
    return [inputs[first : first + width] for first in range(0, width * count, width)]
