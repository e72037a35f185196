"""One fused update of many tensors: an optimizer's whole step."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from braidflow.core.meta import TensorMeta, common_device
from braidflow.core.op import AS_THEY_LIE, Op
from braidflow.core.strides import is_expanded, order_of
from braidflow.ops.global_tensors import moved
from braidflow.tensor import Tensor, apply, layouts


def _infer(*arguments: Any) -> list[TensorMeta]:
    *inputs, _, _, width, count = arguments
    for first in range(0, width * count, width):
        parameter = inputs[first]
        for other in inputs[first : first + width]:
            if other.shape != parameter.shape or not other.dtype.is_floating_point:
                raise RuntimeError(f"fused_update: a parameter with {parameter} has a gradient or state with {other}")
    return []


def _updated(inputs: int, rule: Any, constants: Any, width: int, count: int) -> list[int]:
    return [position for position in range(width * count) if position % width != 1]


# The inputs are `count` rows of `width` tensors, then the numbers.
FUSED_UPDATE = Op(
    "fused_update",
    ["*values"],
    ["rule", "constants", "width", "count"],
    infer=_infer,
    labels=AS_THEY_LIE,
    updates=_updated,
)


def _real(number: float) -> float:
    # A graph's run-time numbers are of a subclass, which converting would lose.
    return number if isinstance(number, float) else float(number)


def fused_update(
    rule: Callable[..., Sequence[Any]],
    rows: Sequence[Sequence[Tensor]],
    numbers: Sequence[float],
    constants: tuple[Hashable, ...] = (),
) -> None:
    """Updates each row of (parameter, gradient, *states) in place, in one pass. Call it without grad mode.

    `rule(parameter, gradient, *states, *numbers, *constants)` gets kernel values of the parameter's arithmetic type,
    and the constants as they are; it returns the new (parameter, *states). Kernels are cached by `rule` and
    `constants`. If any gradient carries an error, nothing changes.
    """
    if any(
        not (layout := row[0]._layout).contiguous and is_expanded(layout.meta.shape, layout.strides) for row in rows
    ):
        raise RuntimeError("fused_update: elements of an expanded parameter share their memory; clone() it first")
    if len({(row[0]._storage, row[0]._offset) for row in rows}) < len(rows):
        # Rows of one launch run in parallel, so a parameter that is listed twice takes its updates in turn.
        for row in rows:
            fused_update(rule, [row], numbers, constants)
    elif any(row[0].is_global for row in rows):
        _update_pieces(rule, rows, numbers, constants)
    elif rows:
        for row in rows:
            # State loaded before a convolution first rearranged its weight would otherwise be copied at every step.
            for state in row[2:] if row[0]._layout.private else ():
                if state._layout is not row[0]._layout:
                    layouts.rearrange(state, order_of(row[0]._layout.physical))
        inputs = (*[tensor for row in rows for tensor in row], *map(_real, numbers))
        apply(FUSED_UPDATE, inputs, (rule, constants, len(rows[0]), len(rows)))


def _update_pieces(rule: Any, rows: Sequence[Sequence[Tensor]], numbers: Sequence[float], constants: Any) -> None:
    """A row is updated in the SBP of its last tensor. So split state gives each rank a part of the work, as in ZeRO."""
    by_placement: dict[Any, list[Tensor]] = {}
    copied_back = []
    for row in rows:
        common_device("fused_update", *(each._layout.meta for each in row))
        where: Any = row[-1]._layout.meta.device
        cut = [moved(each, where.without_partial()) for each in row] if row[0].is_global else row
        by_placement.setdefault(getattr(where, "placement", None), []).extend(cut)
        copied_back += [pair for at, pair in enumerate(zip(row, cut)) if at != 1 and pair[0] is not pair[1]]
    width = len(rows[0])
    for tensors in by_placement.values():
        apply(FUSED_UPDATE, (*tensors, *map(_real, numbers)), (rule, constants, width, len(tensors) // width))
    for original, updated in copied_back:
        original.copy_(updated)
