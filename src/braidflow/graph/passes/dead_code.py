"""Drops the nodes that no result depends on."""

from __future__ import annotations

from braidflow.graph.ir import Computation


def remove_dead_code(computation: Computation) -> Computation:
    needed, kept = set(computation.results), []
    for node in reversed(computation.nodes):
        if node.op.communication or not needed.isdisjoint(node.outputs):
            needed.update(node.operands)
            kept.append(node)
    return computation._replace(nodes=kept[::-1])
