"""Makes one channels-last copy of a value that several convolutions read, where each would make its own."""

from __future__ import annotations

import collections

from braidflow.core import strides
from braidflow.core.meta import Layout
from braidflow.graph.ir import Computation, Node, Value
from braidflow.ops.convolution import CONVOLUTION, TRANSPOSED, WEIGHT_GRAD
from braidflow.ops.copying import COPY

_CONVOLUTIONS = (CONVOLUTION, TRANSPOSED, WEIGHT_GRAD)
# With fewer channels, a convolution makes a padded copy in any case.
_FEW_CHANNELS = 16


def _channels_last(value: Value) -> Layout:
    shape = value.meta.shape
    return Layout(value.meta, value.layout.strides, strides.dense(shape, strides.channels_last_order(len(shape))))


def _lies_so(value: Value) -> bool:
    return value.meta.ndim > 2 and strides.equivalent(
        value.meta.shape, value.layout.physical, _channels_last(value).physical
    )


def choose_layouts(computation: Computation) -> Computation:
    """Convolutions write channels-last, and other ops keep the order of their inputs; so only entries need a copy."""
    readers = collections.Counter(
        each for node in computation.nodes if node.op in _CONVOLUTIONS for each in node.inputs[:2]
    )
    if not readers:
        return computation
    settled: set[Value] = set()
    nodes, copies = [], dict[Value, Value]()
    for node in computation.nodes:
        if node.op in _CONVOLUTIONS:
            for value in node.inputs[:2]:
                wanted = readers[value] > 1 and value.meta.shape[1] >= _FEW_CHANNELS
                if wanted and value not in settled and value not in copies and not _lies_so(value):
                    layout = _channels_last(value)
                    copies[value] = Value(layout)
                    nodes.append(Node(COPY, (value,), (layout,), (copies[value],), *node[4:7]))
            node = node.reading(copies)
            settled.update(node.outputs)
        elif any(each in settled or (each.layout.private and _lies_so(each)) for each in node.operands):
            settled.update(node.outputs)
        nodes.append(node)
    return computation._replace(nodes=nodes)
