"""Computes once what is the same in every call."""

from __future__ import annotations

from braidflow.graph import constants
from braidflow.graph.ir import WINDOW, Computation, Node, Value, producers

# Larger results are computed at each call, in the arena, and not kept for the graph's life.
_MOST_ELEMENTS = 1 << 22


def fold_constants(computation: Computation) -> Computation:
    known: dict[Value, Node] = {}
    # Fills, and windows on them, cost less to make again than to read.
    cheap: set[Value] = set()
    wanted = dict.fromkeys(computation.results)
    for node in computation.nodes:
        operands = node.operands
        small = all(each.meta.numel <= _MOST_ELEMENTS for each in node.outputs) or node.op is WINDOW
        if small and not node.op.communication and all(each.constant is not None or each in known for each in operands):
            known |= producers([node])
            if node.op.name in ("copy", "zeros", "ones", "full") and not operands:
                cheap.update(node.outputs)
            elif node.op is WINDOW and (operands[0] in cheap or node.outputs[0].meta.numel > operands[0].meta.numel):
                cheap.update(node.outputs)
                wanted[operands[0]] = None
        else:
            wanted.update(dict.fromkeys(operands))
    folded = [value for value in wanted if value in known and value not in cheap]
    if not folded:
        return computation
    tensors = constants.compute(computation.nodes, folded)
    replacements = {value: Value(tensor._layout, tensor) for value, tensor in zip(folded, tensors)}
    return computation.rewritten([node.reading(replacements) for node in computation.nodes], replacements)
