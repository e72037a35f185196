"""Moves the nodes that only compute new state to the end, where they can write it in place."""

from __future__ import annotations

from braidflow.graph.ir import Computation


def sink_updates(computation: Computation) -> Computation:
    read = {value for node in computation.nodes for value in node.operands}
    final = set(computation.updates.values()) - read
    early, late = [], []  # type: ignore[var-annotated]
    for node in computation.nodes:
        (late if final.issuperset(node.outputs) and not node.op.communication else early).append(node)
    return computation._replace(nodes=early + late)
