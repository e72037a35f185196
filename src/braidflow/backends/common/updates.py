"""The operands of an optimizer's fused update."""

from __future__ import annotations

from collections.abc import Sequence

from braidflow.backends.common.operand import Operand
from braidflow.core.strides import is_expanded


def update_rows(inputs: Sequence[Operand], width: int, count: int) -> list[Sequence[Operand]]:
    """For each parameter: itself, its gradient and its states. The inputs after these are numbers."""
    rows = [inputs[first : first + width] for first in range(0, width * count, width)]
    if any(is_expanded(parameter.shape, parameter.strides) for parameter, *_ in rows):
        raise RuntimeError("fused_update: elements of an expanded parameter share their memory; clone() it first")
    return rows
