"""Tells whether ranks have the same logical graph, whatever their addresses, file paths and orders of sets."""

from __future__ import annotations

import hashlib
import inspect
from typing import Any

import numpy as np

from braidflow.graph.encoding import Encoder, Entry
from braidflow.graph.ir import Computation, Node, Value
from braidflow.runtime import sites
from braidflow.tensor import memory
from braidflow.tensor.state import traced_by

_LONGEST_ATTRIBUTE = 160


class _Digester(Encoder):
    """Nothing is decoded from its table, so it can describe what could not be sent."""

    def __init__(self, computation: Computation) -> None:
        super().__init__()
        self._positions = {value: at for at, value in enumerate(computation.inputs) if not value.meta.is_number}

    def value(self, value: Value) -> Entry:
        return "value", self.add(value.meta), value.layout.strides, self.add(value.constant), self._positions.get(value)

    def node(self, node: Node) -> Entry:
        return "node", *map(self.add, node._replace(site=(-1, 0)))

    def raw(self, data: bytes) -> Entry:
        return "bytes", hashlib.sha256(data).hexdigest()

    def named(self, item: Any) -> Entry:
        closed = inspect.getclosurevars(item).nonlocals.values() if inspect.isfunction(item) else ()
        numbers = [repr(each) for each in closed if isinstance(each, int | float)]
        return "name", getattr(item, "__qualname__", type(item).__qualname__), *numbers


def fingerprints(computation: Computation) -> list[bytes]:
    """One for each node, and a last for the inputs and results. Each covers all that comes before it too."""
    digester, digest, found = _Digester(computation), hashlib.blake2b(digest_size=12), []
    positions = {value: at for at, value in enumerate(computation.inputs)}
    updates = sorted(computation.updates.items(), key=lambda pair: positions[pair[0]])
    for item in (*computation.nodes, (tuple(computation.inputs), tuple(computation.outputs), tuple(updates))):
        first = len(digester.table)
        digest.update(repr((digester.add(item), digester.table[first:])).encode())
        found.append(digest.digest())
    return found


def _operand(input: Any, computation: Computation) -> str:
    if type(input) is not Value:
        return repr(input)
    meta = input.meta
    text = "a number" if meta.is_number else f"{meta.dtype.name}{list(meta.shape)}"
    if meta.device.sbp is not None:
        text += f" on {meta.device}"
    if not input.layout.contiguous:
        text += f" with strides {input.layout.strides}"
    if input.constant is not None:
        with traced_by(None):
            array = memory.array_view(input.constant)
        shown = np.array2string(array.ravel(), threshold=8, separator=", ")
        return f"constant {shown} (checksum {hashlib.sha256(array.tobytes()).hexdigest()[:8]}): {text}"
    makers = (f"result of op {at}" for at, node in enumerate(computation.nodes) if input in node.outputs)
    return f"{input.name or next(makers, 'input')}: {text}"


def describe(computation: Computation, position: int) -> str:
    """What the fingerprint at this position stands for."""
    if position == len(computation.nodes):
        results = "; ".join(_operand(each, computation) for each in computation.outputs[:4])
        return (
            f"no further op; it takes {len(computation.inputs)} inputs, changes {len(computation.updates)}, "
            f"and returns {len(computation.outputs)} ({results})"
        )
    node = computation.nodes[position]
    arguments = [_operand(each, computation) for each in node.inputs[:8]]
    arguments += [f"{name}={each!r}"[:_LONGEST_ATTRIBUTE] for name, each in zip(node.op.attributes, node.attributes)]
    return f"{node.name}({'; '.join(arguments)}){', backward,' * node.backward} at {sites.resolve(node.site)}"
