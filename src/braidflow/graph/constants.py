"""Computes, while compiling, the values that follow from constants alone."""

from __future__ import annotations

from collections.abc import Sequence

from braidflow.graph.ir import Computation, Node, Value
from braidflow.graph.passes.dead_code import remove_dead_code
from braidflow.graph.plan import Plan
from braidflow.tensor import Tensor
from braidflow.tensor.state import traced_by


def compute(nodes: Sequence[Node], values: Sequence[Value]) -> Sequence[Tensor]:
    nodes = [node for node in nodes if not node.op.communication]
    with traced_by(None):
        results = Plan("constants", remove_dead_code(Computation([], nodes, values, {}))).run(())
    assert results is not None
    return results


def evaluate(nodes: Sequence[Node], value: Value) -> Tensor | None:
    """None if the value depends on an input."""
    needed = remove_dead_code(Computation([], nodes, [value], {})).nodes
    made = {each for node in needed for each in node.outputs}
    used = [value, *(each for node in needed for each in node.operands)]
    if any((each.constant is None and each not in made) or each.meta.device.sbp for each in used):
        return None
    return value.constant if value.constant is not None else compute(needed, [value])[0]
