"""Orders the logical graph. All ranks follow the one order, so none can wait for another that waits for it."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from braidflow.core.sbp import partial_sum
from braidflow.graph.ir import WINDOW, Computation, Node, Value
from braidflow.ops.copying import COPY
from braidflow.ops.global_tensors import TO_GLOBAL

# On the simulated clock, a stage computes at even ticks and sends at odd ones.
_BLOCK = 2
# A micro-batch starts whenever a stage has had the time for one forward and one backward block.
_PERIOD = 2 * _BLOCK


def _placement(values: Sequence[Value]) -> Any:
    return next(filter(None, (getattr(each.meta.device, "placement", None) for each in values)), None)


def _sorted(computation: Computation, keys: Sequence[int]) -> Computation:
    """Equal keys keep their order, so a node may have the key of one that it reads."""
    return computation._replace(nodes=[computation.nodes[at] for at in sorted(range(len(keys)), key=keys.__getitem__)])


def interleave_stages(computation: Computation) -> Computation:
    """1F1B: a stage starts a micro-batch for each stage from itself on, and then alternates backward and forward.

    A stage's nodes for one micro-batch keep their order, and none starts before its operands are there.
    """
    ready: dict[Value, int] = {}
    # By placement and micro-batch.
    clocks: dict[tuple[Any, int], int] = collections.defaultdict(int)
    going_forward: set[tuple[Any, int]] = set()
    starts, latest_message = [], 0
    for node in computation.nodes:
        target = _placement(node.outputs)
        source = _placement(node.operands) or target
        own = source, node.part
        start = max(_PERIOD * node.part, clocks[own], *(ready.get(each, 0) for each in node.operands))
        if target is not None and target is not source:
            start |= 1
            clocks[target, node.part] = max(clocks[target, node.part], start)
            if node.backward:
                going_forward.discard((target, node.part))
        else:
            start += start % 2
            if not node.backward:
                going_forward.add(own)
            elif own in going_forward:
                going_forward.remove(own)
                start = max(start, clocks[own] + clocks[own] % 2 + _BLOCK)
            if node.op.communication:
                start = latest_message = max(start, latest_message)
            clocks[own] = start
        ready.update(dict.fromkeys(node.outputs, start))
        starts.append(start)
    return _sorted(computation, starts)


def _partial_axes(value: Value) -> int:
    return (value.meta.device.sbp or ()).count(partial_sum)


def is_conversion(node: Node) -> bool:
    """Whether it gives a global tensor in another SBP, on the same placement."""
    if node.op not in (COPY, TO_GLOBAL) or not node.operands:
        return False
    old, new = node.operands[0].meta.device, node.outputs[0].meta.device
    return old is not new and old.sbp is not None and _placement(node.operands) is _placement(node.outputs)


def hoist_reductions(computation: Computation) -> Computation:
    """A partial sum is reduced right after its last contribution, which frees it, and overlaps with what follows."""
    hoisted, summed = set[int](), set[Value]()
    for index, node in reversed(list(enumerate(computation.nodes))):
        reduces = is_conversion(node) and _partial_axes(node.operands[0]) > _partial_axes(node.outputs[0])
        # Adding, scaling and transposing the contributions must not hold it back.
        is_light = node.op in (WINDOW, COPY) or node.op.expression is not None
        if reduces or (is_light and not summed.isdisjoint(node.outputs)):
            hoisted.add(index)
            summed.update(filter(_partial_axes, node.operands))
    made_at: dict[Value, int] = {}
    places = []
    for index, node in enumerate(computation.nodes):
        place = index
        if index in hoisted:
            place = max((made_at[each] for each in node.operands if each in made_at), default=index)
        made_at.update(dict.fromkeys(node.outputs, place))
        places.append(place)
    return _sorted(computation, places)
