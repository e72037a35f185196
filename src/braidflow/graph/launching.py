"""Runs a plan on tensors that may lie otherwise than those it was compiled for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from braidflow.core import strides
from braidflow.graph.plan import Plan
from braidflow.tensor import Tensor, layouts, memory
from braidflow.tensor.grad_mode import no_grad


class Overlap(Exception):
    """The plan writes memory that another of its inputs shows too. Nothing has been queued."""


def launch(plan: Any, inputs: tuple[Any, ...], argument_count: int = 0) -> Sequence[Tensor]:
    """The first `argument_count` inputs are the caller's. The others last, so they are rearranged for good."""
    if type(plan) is not Plan:
        outputs = plan.launch(inputs, argument_count)
    elif (outputs := plan.run(inputs)) is None:
        with no_grad():
            outputs = _run_on_copies(plan, inputs, argument_count)
    for position in plan.written:
        (inputs[position]._counter or memory.version_counter(inputs[position]))[0] += 1
    return outputs


def _run_on_copies(plan: Plan, inputs: tuple[Any, ...], argument_count: int) -> Sequence[Tensor]:
    conformed = list(inputs)
    for position, layout in plan.layouts.items():
        tensor = inputs[position]
        if tensor._layout is not layout and position >= argument_count and tensor._layout.strides == layout.strides:
            layouts.rearrange(tensor, strides.order_of(layout.physical))
        if tensor._layout is layout:
            continue
        sharers = [other for other in plan.layouts if other != position and inputs[other]._storage is tensor._storage]
        if sharers and any(each in plan.written for each in (position, *sharers)):
            raise Overlap
        conformed[position] = memory.allocate(layout, plan.name).copy_(tensor)
    outputs = plan.run(tuple(conformed))
    if outputs is None:
        raise Overlap
    for position in plan.written:
        if conformed[position] is not inputs[position]:
            inputs[position].copy_(conformed[position])
    return outputs
