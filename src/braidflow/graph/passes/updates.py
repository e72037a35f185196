"""Joins a parameter's update with the CPU's product that makes its gradient, so that the gradient is never stored.

The product moves to the update's place, after all that reads the parameter or may fail. Its operands then live as long
as the gradient would have, so it is done only where they are no larger: at small batches.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

from braidflow.backends.common.updates import update_rows
from braidflow.core.devices import CPU
from braidflow.core.dtypes import float32
from braidflow.graph.ir import FUSED, Computation, Node, Value, producers
from braidflow.kernel.formula import Formula, Fusion, Head, Step
from braidflow.ops.convolution import WEIGHT_GRAD
from braidflow.ops.matmul import MATMUL
from braidflow.ops.updates import FUSED_UPDATE

# A smaller gradient is still in the caches when it is read.
_LEAST_ELEMENTS = 1 << 16


def _is_worth_joining(product: Node, row: Sequence[Value]) -> bool:
    meta = row[1].meta
    if product.op not in (WEIGHT_GRAD, MATMUL) or meta.device is not CPU or any(each.meta is not meta for each in row):
        return False
    kept = sum(each.meta.numel for each in product.operands)
    return meta.dtype is float32 and meta.numel >= max(kept, _LEAST_ELEMENTS)


def _joined(product: Node, update: Node, row: Sequence[Value], outputs: Sequence[Value]) -> Node:
    rule, constants, width, count = update.attributes
    parameter, gradient, *states = row
    sides = parameter, *states, *update.inputs[width * count :]
    operands = 1, 0, *range(2, len(sides) + 1)
    step = Step(rule, operands, (float32,) * len(operands), constants, (float32,) * len(outputs))
    formula = Formula((step,), tuple(range(len(operands), len(operands) + len(outputs))))
    head = Head(product.op.name, len(product.inputs), product.attributes, float32)
    return product._replace(
        op=FUSED,
        inputs=(*product.inputs, *sides),
        attributes=(Fusion(formula, gradient.meta.shape, (), head),),
        outputs=tuple(outputs),
        label=f"{product.name}+{update.name}",
    )


def join_updates(computation: Computation) -> Computation:
    """For a fused computation."""
    made_by = producers(computation.nodes)
    readers = collections.Counter(
        [*computation.results, *(each for node in computation.nodes for each in node.operands)]
    )
    nodes, taken = list[Node](), set[Value]()
    for node in computation.nodes:
        if node.op is not FUSED_UPDATE:
            nodes.append(node)
            continue
        rule, constants, width, count = node.attributes
        inputs, outputs = list[Value](), list[Value]()
        rows = update_rows(node.inputs, width, count)
        for row, own in zip(rows, update_rows(node.outputs, width - 1, count)):
            product = made_by.get(row[1])
            if product is not None and readers[row[1]] == 1 and _is_worth_joining(product, row):
                nodes.append(_joined(product, node, row, own))
                taken.add(row[1])
            else:
                inputs += row
                outputs += own
        if inputs:
            attributes = rule, constants, width, len(inputs) // width
            rest = (*inputs, *node.inputs[width * count :])
            nodes.append(node._replace(inputs=rest, attributes=attributes, outputs=tuple(outputs)))
    return computation._replace(nodes=[node for node in nodes if taken.isdisjoint(node.outputs)])
