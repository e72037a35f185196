"""Splits ops such as batch norm into the elementwise ops and reductions that fusion works on."""

from __future__ import annotations

from braidflow.graph.ir import Computation, Node, Value
from braidflow.graph.tracer import Tracer
from braidflow.tensor.grad_mode import no_grad
from braidflow.tensor.state import traced_by


def split_into_stages(computation: Computation) -> Computation:
    tracer = Tracer("a pass")
    nodes: list[Node] = []
    replacements: dict[Value, Value] = {}
    with traced_by(tracer), no_grad():
        for node in computation.nodes:
            node = node.reading(replacements)
            results = NotImplemented
            if node.op.stages is not None and all(
                each.meta.numel and not each.meta.is_number for each in node.operands
            ):
                inputs = [tracer.tensor(each) if type(each) is Value else each for each in node.inputs]
                results = node.op.stages(*inputs, *node.attributes)
            if results is NotImplemented:
                nodes.append(node)
                continue
            replacements.update(zip(node.outputs, map(tracer.value, results if type(results) is tuple else [results])))
            nodes += [
                each._replace(site=node.site, backward=node.backward, region=node.region, part=node.part)
                for each in tracer.nodes
            ]
            tracer.nodes.clear()
    return computation.rewritten(nodes, replacements)
