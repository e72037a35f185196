"""A computation as bytes, for another rank of the same job. Equal computations give equal bytes.

The bytes are a line of JSON, which is a table, and then the constants' data. Each entry of the table is a kind and its
fields, and refers to earlier entries by number. Code is never sent, but named.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from braidflow import _native
from braidflow.core import dtypes
from braidflow.core.devices import device
from braidflow.core.meta import Layout, TensorMeta
from braidflow.core.op import REGISTRY, Op
from braidflow.core.placement import piece_device, placement
from braidflow.core.sbp import sbp
from braidflow.graph.ir import Computation, Node, Value
from braidflow.runtime import sites
from braidflow.tensor import Tensor, memory
from braidflow.tensor.state import traced_by

Entry = tuple[Any, ...]
_REDUCIBLE = (Layout, TensorMeta, device, sbp, dtypes.dtype, slice, range, types.EllipsisType)


class Unsendable(RuntimeError):
    """A plan holds something that another process could not find by name."""


def _find(module: str, path: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), sys.modules.get(module))


def _regular_mesh(shape: Sequence[int], first: int, steps: Sequence[int]) -> Any:
    return first + sum(index * step for index, step in zip(np.indices(shape), steps))


def _placement(kind: str, shape: Sequence[int], ranks: Sequence[int]) -> placement:
    return placement(kind, np.reshape(ranks, shape))


def _regular_placement(kind: str, shape: Sequence[int], first: int, steps: Sequence[int]) -> placement:
    return placement(kind, _regular_mesh(shape, first, steps))


def _constant(layout: Layout, data: bytes) -> Tensor:
    with traced_by(None):
        return memory.from_array(np.frombuffer(data, layout.meta.dtype.numpy).reshape(layout.meta.shape), layout)


def _site(file: str, line: int) -> tuple[int, int]:
    if file not in _native.file_names:
        _native.file_names.append(file)
    return _native.file_names.index(file), line


def _partial(function: Any, arguments: Sequence[Any], keywords: Iterable[tuple[str, Any]]) -> Any:
    return functools.partial(function, *arguments, **dict(keywords))


def _record(kind: type, fields: Iterable[tuple[str, Any]]) -> Any:
    return kind(**dict(fields))


class Encoder:
    def __init__(self) -> None:
        self.table: list[Entry] = []
        self.data: dict[bytes, int] = {}
        self._numbers: dict[Entry, int] = {}
        # Each keeps its object alive, so that no other gets its id.
        self._known: dict[int, tuple[int, Any]] = {}
        # Of ops that share a rule, the first registered names it.
        self._rules = {
            id(rule): (op.name, field)
            for op in reversed(list(REGISTRY.values()))
            for field in ("expression", "reducer")
            if (rule := getattr(op, field)) is not None
        }

    def add(self, item: Any) -> int:
        """The number of the item's entry."""
        if id(item) not in self._known:
            entry = self.entry(item)
            # Values are told apart by identity, and all else by content.
            number = len(self.table) if type(item) is Value else self._numbers.setdefault(entry, len(self.table))
            if number == len(self.table):
                self.table.append(entry)
            self._known[id(item)] = number, item
        return self._known[id(item)][0]

    def call(self, function: Any, *arguments: Any) -> Entry:
        return "call", self.add(function), *map(self.add, arguments)

    def entry(self, item: Any) -> Entry:
        kind = type(item)
        if kind is Value:
            return self.value(item)
        if kind is Node:
            return self.node(item)
        if kind is tuple:
            return ("integers", *item) if all(type(each) is int for each in item) else ("tuple", *map(self.add, item))
        if item is None or kind in (bool, int, str):
            # The type's name keeps 1 and True apart.
            return kind.__name__, item
        if kind is float:
            return "float", item.hex()
        if kind is bytes:
            return self.raw(item)
        if kind is Op:
            return "op", item.name
        if id(item) in self._rules:
            return "rule", *self._rules[id(item)]
        return self._composite(item)

    def _composite(self, item: Any) -> Entry:
        kind = type(item)
        if kind is placement:
            mesh, first = item.ranks, item.flat[0]
            steps = tuple([int(mesh.take(min(1, size - 1), at).flat[0]) - first for at, size in enumerate(item.shape)])
            # The usual meshes take the same few bytes at any size.
            if np.array_equal(mesh, _regular_mesh(item.shape, first, steps)):
                return self.call(_regular_placement, item.type, item.shape, first, steps)
            return self.call(_placement, item.type, item.shape, item.flat)
        if kind is device and item.is_accelerator and item == piece_device(item.type):
            # Each rank has its own.
            return self.call(piece_device, item.type)
        if isinstance(item, _REDUCIBLE):
            recipe: Any = item.__reduce__()
            return ("name", kind.__module__, recipe) if type(recipe) is str else self.call(recipe[0], *recipe[1])
        if isinstance(item, Tensor):
            with traced_by(None):
                return self.call(_constant, item._layout, memory.array_view(item).tobytes())
        if isinstance(item, enum.Enum):
            return self.call(getattr, kind, item.name)
        if isinstance(item, tuple | list):
            return self.call(kind, *item) if hasattr(item, "_fields") else self.call(kind, tuple(item))
        if isinstance(item, set | frozenset):
            return self.call(kind, tuple(sorted(item, key=repr)))
        if isinstance(item, np.number | np.bool_):
            return self.call(kind, item.item())
        if kind is functools.partial:
            return self.call(_partial, item.func, item.args, sorted(item.keywords.items()))
        if kind is types.MethodType:
            return self.call(getattr, item.__self__, item.__name__)
        if dataclasses.is_dataclass(kind):
            fields = [(each.name, getattr(item, each.name)) for each in dataclasses.fields(item) if each.init]
            return self.call(_record, kind, fields)
        return self.named(item)

    def value(self, value: Value) -> Entry:
        return "value", self.add(value.layout), self.add(value.constant), value.name

    def node(self, node: Node) -> Entry:
        file = None if node.site[0] < 0 else sites.resolve(node.site).file
        return "node", *map(self.add, node._replace(site=(file, node.site[1])))  # type: ignore[arg-type]

    def raw(self, data: bytes) -> Entry:
        return "bytes", self.data.setdefault(data, len(self.data))

    def named(self, item: Any) -> Entry:
        module, path = getattr(item, "__module__", ""), getattr(item, "__qualname__", "")
        if _find(module, path) is not item:
            raise Unsendable(f"{item!r} has no name at the top level of a module")
        return "name", module, path


class _Sizer(Encoder):
    def named(self, item: Any) -> Entry:
        return "name", getattr(item, "__module__", ""), getattr(item, "__qualname__", "")


def size(computation: Computation) -> int:
    """How many bytes it takes, or would if it could be sent."""
    return len(_encode(computation, _Sizer()))


def encode(computation: Computation) -> bytes:
    return _encode(computation, Encoder())


def _encode(computation: Computation, encoder: Encoder) -> bytes:
    encoder.add(tuple(computation.inputs))
    for node in computation.nodes:
        try:
            encoder.add(node)
        except Unsendable as error:
            raise Unsendable(f"{node.name} at {sites.resolve(node.site)} cannot be sent, since {error}") from None
    root = encoder.add((*map(tuple, computation[:3]), tuple(computation.updates.items())))
    head = json.dumps([encoder.table, root, [*map(len, encoder.data)]], separators=(",", ":"))
    return b"".join([head.encode(), b"\n", *encoder.data])


def _decoded(kind: str, fields: Sequence[Any], items: Sequence[Any], data: Sequence[bytes]) -> Any:
    if kind == "value":
        return Value(items[fields[0]], items[fields[1]], fields[2])
    if kind == "node":
        node = Node(*[items[each] for each in fields])
        file, line = node.site
        return node._replace(site=(-1, line) if file is None else _site(file, line))  # type: ignore[arg-type]
    if kind == "tuple":
        return tuple([items[each] for each in fields])
    if kind == "integers":
        return tuple(fields)
    if kind == "call":
        return items[fields[0]](*[items[each] for each in fields[1:]])
    if kind == "float":
        return float.fromhex(fields[0])
    if kind == "bytes":
        return data[fields[0]]
    if kind in ("op", "rule"):
        if fields[0] not in REGISTRY:
            raise Unsendable(f"this process has no op named {fields[0]!r}")
        return REGISTRY[fields[0]] if kind == "op" else getattr(REGISTRY[fields[0]], fields[1])
    if kind == "name":
        if (found := _find(*fields)) is None:
            raise Unsendable(f"this process has not defined {'.'.join(fields)}")
        return found
    return fields[0]


def decode(encoded: bytes) -> Computation:
    """It calls the functions that the bytes name, so they must come from a rank of this job."""
    start = encoded.index(b"\n") + 1
    table, root, lengths = json.loads(encoded[:start])
    data = []
    for length in lengths:
        data.append(encoded[start : start + length])
        start += length
    items: list[Any] = []
    for kind, *fields in table:
        items.append(_decoded(kind, fields, items, data))
    inputs, nodes, outputs, updates = items[root]
    return Computation(list(inputs), list(nodes), list(outputs), dict(updates))
