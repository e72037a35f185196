"""From the logical graph, whose values are global, to one rank's own: its pieces of each op, and its messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from braidflow.core import dtypes
from braidflow.core.devices import CPU
from braidflow.core.meta import Layout, TensorMeta
from braidflow.core.placement import Distribution
from braidflow.core.sbp import partial_sum
from braidflow.graph.ir import OVERWRITE, WINDOW, Computation, Node, Value, meta_of
from braidflow.graph.tracer import Tracer
from braidflow.ops.copying import COPY
from braidflow.sharding.bounds import local_layout
from braidflow.tensor import Tensor, pieces, transfers
from braidflow.tensor.grad_mode import no_grad
from braidflow.tensor.state import traced_by

# Stands for an input of which the rank has no piece.
_ABSENT = Layout(TensorMeta((0,), dtypes.uint8))


def _is_global(value: Any) -> bool:
    return type(value) is Value and value.meta.device.sbp is not None


class _Localizer:
    """It traces what eager mode would do on this rank."""

    def __init__(self, rank: int) -> None:
        self.rank, self.tracer = rank, Tracer("a pass")
        # Each logical value's piece, or None outside its placement.
        self.local: dict[Value, Value | None] = {}
        self.converted: dict[tuple[Any, ...], Value | None] = {}
        self.calls: dict[tuple[Any, ...], pieces.Call] = {}

    def value(self, input: Any) -> Any:
        if not _is_global(input):
            return self.local.get(input, input) if type(input) is Value else input
        if input not in self.local:
            # A constant holds the whole array, on the CPU.
            where, piece = input.meta.device.whole, None
            whole = input.meta.on(where if where.type == "meta" else where.of_type("cpu"))
            if local_layout(input.layout, self.rank) is not None:
                piece = self.tracer.tensor(Value(input.constant._layout, input.constant))
            self.define([input], [transfers.convert(piece, whole, input.meta.device, self.rank)])
        return self.local[input]

    def operand(self, value: Any) -> Any:
        if type(value) is not Value:
            return value
        return self.tracer.number_of(value) if value.meta.is_number else self.tracer.tensor(value)

    def define(self, values: Sequence[Value], made: Sequence[Tensor | None]) -> None:
        self.local.update(zip(values, map(self.tracer.value, made), strict=True))

    def add(self, node: Node) -> None:
        inputs = [self.value(each) for each in node.inputs]
        if not any(map(_is_global, (*node.inputs, *node.outputs))):
            self.tracer.nodes.append(node._replace(inputs=tuple(inputs)))
        elif node.op is WINDOW or node.op is OVERWRITE:
            (frame,), piece = node.attributes, self.operand(inputs[0])
            piece = pieces.conformed(piece, local_layout(frame.whole, self.rank))
            if node.op is WINDOW:
                piece = pieces.window(piece, frame, self.rank)
            else:
                pieces.overwrite(piece, frame, self.operand(inputs[1]), meta_of(node.inputs[1]), self.rank)  # type: ignore[arg-type]
            self.define(node.outputs, [piece])
        else:
            self.add_call(node, inputs)

    def add_call(self, node: Node, inputs: Sequence[Any]) -> None:
        def convert(at: int, piece: Any, meta: TensorMeta, wanted: Distribution) -> Any:
            # A sum is reduced once. What is gathered is not kept: each micro-batch and direction gathers it again.
            key = node.inputs[at], wanted, partial_sum in meta.device.sbp or (node.backward, node.part)
            if key not in self.converted:
                self.converted[key] = self.tracer.value(transfers.convert(piece, meta, wanted, self.rank))
            return self.operand(self.converted[key])

        metas = [meta_of(each) for each in node.inputs]
        outputs = [each.layout for each in node.outputs[: len(node.outputs) - len(node.updated)]]
        key = node.op, node.attributes, *metas, *outputs
        if key not in self.calls:
            self.calls[key] = pieces.Call(node.op, metas, node.attributes, outputs, self.rank)
        results, updated = self.calls[key].run([self.operand(each) for each in inputs], convert)
        self.define(node.outputs, [*results, *updated])


def _without_downloads(nodes: Sequence[Node]) -> list[Node]:
    """A traced collective reads a copy on the CPU. Given the original, it queues that copy without waiting."""
    originals = {
        node.outputs[0]: source
        for node in nodes
        for source in node.operands
        if node.op is COPY and source.meta.device.is_accelerator and node.outputs[0].meta is source.meta.on(CPU)
    }
    return [node.reading(originals) if node.op.communication else node for node in nodes]


def _with_late_uploads(nodes: Sequence[Node]) -> list[Node]:
    """Uploading a collective's result waits for it. Until that is needed, the accelerator has other work to queue."""
    arrived: set[Value] = set()
    waiting: dict[Value, Node] = {}
    ordered: list[Node] = []
    for node in nodes:
        if node.op is COPY and not arrived.isdisjoint(node.operands) and node.outputs[0].meta.device.is_accelerator:
            waiting[node.outputs[0]] = node
            continue
        ordered += [*(waiting.pop(each) for each in node.operands if each in waiting), node]
        arrived.update(node.outputs if node.op.communication else ())
    return [*ordered, *waiting.values()]


def localize(computation: Computation, rank: int) -> Computation:
    """It has every input, but only the outputs of which the rank has a piece."""
    localizer = _Localizer(rank)
    local, nodes = localizer.local, localizer.tracer.nodes
    for value in filter(_is_global, computation.inputs):
        layout = local_layout(value.layout, rank)
        local[value] = None if layout is None else Value(layout, name=value.name)
    with traced_by(localizer.tracer), no_grad():
        for node in computation.nodes:
            first = len(nodes)
            localizer.add(node)
            nodes[first:] = [
                each._replace(site=node.site, backward=node.backward, part=node.part) for each in nodes[first:]
            ]
        first = len(nodes)
        inputs = [localizer.value(each) or Value(_ABSENT) for each in computation.inputs]
        outputs = [own for each in computation.outputs if (own := localizer.value(each)) is not None]
        pairs = [(localizer.value(old), localizer.value(new)) for old, new in computation.updates.items()]
    # What cuts a constant result belongs to no line, and least of all to the one that is planning.
    nodes[first:] = [each._replace(site=(-1, 0)) for each in nodes[first:]]
    nodes = _with_late_uploads(_without_downloads(nodes))
    return Computation(inputs, nodes, outputs, {old: new for old, new in pairs if old is not None and new is not old})
