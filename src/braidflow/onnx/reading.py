"""From ONNX's protocol buffers to a `Graph`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

try:
    import onnx
except ImportError as error:
    raise ImportError("reading a model needs the onnx package: pip install 'braidflow[onnx]'") from error

from braidflow.core.dtypes import dtype
from braidflow.core.meta import TensorMeta
from braidflow.onnx import files, functions, lowerings, registry, structure  # noqa: F401
from braidflow.onnx.model import Graph, ModelError, Node, Port
from braidflow.onnx.types import CODES, DTYPES, name_of

# The attributes that name an element type.
_TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype", "output_datatype"}
# Some exporters give every size that they do not know one of these names.
_UNKNOWN_SIZES = ("", "?", "*", "None")
_MOST_BODIES = 16


def _checked(source: files.Source) -> tuple[onnx.ModelProto, Path | None]:
    model, path = files.parse(source)
    structure.check_header(model)
    if model.functions:
        functions.inline_local(model)
    structure.put_in_order(model.graph, structure.opsets_of(model))
    files.check_total(structure.graphs_of(model))
    return model, path


def load_model(source: files.Source) -> onnx.ModelProto:
    """A checked copy that stands alone: its nodes are in order, its functions inlined, its initializers dense, and its
    external data inside. It may still use ops that braidflow lacks."""
    model, path = _checked(source)
    for graph in structure.graphs_of(model):
        attributes = [each for node in graph.node for each in node.attribute]
        sparse = [each.sparse_tensor for each in attributes if each.HasField("sparse_tensor")]
        tensors = [*graph.initializer, *(each.t for each in attributes if each.HasField("t"))]
        for tensor in [*tensors, *(part for each in sparse for part in (each.values, each.indices))]:
            array = files.array_of(tensor, path) if tensor.data_type in DTYPES else None
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.raw_data = (files.external_bytes(tensor, path) if array is None else array).tobytes()
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
        for each in graph.sparse_initializer:
            graph.initializer.append(onnx.numpy_helper.from_array(files.dense_array_of(each, path), each.values.name))
        graph.ClearField("sparse_initializer")
    return model


def read_model(source: files.Source) -> Graph:
    """It refuses a model that braidflow cannot run, and lists all that is missing."""
    model, path = _checked(source)
    reader = _Reader(path, functions.prefixes(model))
    graph = reader.graph(model.graph, structure.opsets_of(model))
    reader.check(graph)
    # Before version 4, every initializer had to be listed as an input.
    if model.ir_version < 4:
        graph.defaults.clear()
    return graph


def _type(meta: TensorMeta | None) -> onnx.TypeProto:
    return onnx.TypeProto() if meta is None else onnx.helper.make_tensor_type_proto(CODES[meta.dtype], meta.shape)


class _Reader:
    def __init__(self, path: Path | None, prefixes: Iterator[str]) -> None:
        self._path, self._prefixes = path, prefixes
        self._missing_types: set[str] = set()
        # Nodes of functions that are only expanded when a plan is made.
        self._foreseen: list[Node] = []

    def check(self, graph: Graph) -> None:
        lists = {
            "ops": registry.missing(Graph([*graph.nodes, *self._foreseen], [], [])),
            "element types": sorted(self._missing_types),
        }
        if lacks := [f"{kind} that braidflow lacks: {', '.join(names)}" for kind, names in lists.items() if names]:
            raise ModelError(f"the model uses {'; and '.join(lacks)}")

    def _dtype(self, code: int) -> dtype | None:
        if code not in DTYPES:
            self._missing_types.add(name_of(code))
        return DTYPES.get(code)

    def _array(self, tensor: Any) -> np.ndarray:
        is_sparse = isinstance(tensor, onnx.SparseTensorProto)
        if self._dtype((tensor.values if is_sparse else tensor).data_type) is None:
            return np.empty(0)
        return (files.dense_array_of if is_sparse else files.array_of)(tensor, self._path)

    def _port(self, info: onnx.ValueInfoProto) -> Port:
        kind, containers = info.type, []
        while (which := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
            containers.append(which.removesuffix("_type"))
            kind = getattr(kind, which).elem_type
        if which not in (None, "tensor_type"):
            self._missing_types.add(which.removesuffix("_type"))
        tensor = kind.tensor_type
        sizes = [
            (each.dim_value if each.dim_value >= 0 else None)
            if each.HasField("dim_value")
            else (each.dim_param if each.dim_param not in _UNKNOWN_SIZES else None)
            for each in tensor.shape.dim
        ]
        files.check_shape(repr(info.name), [each if isinstance(each, int) else 1 for each in sizes])
        element = self._dtype(tensor.elem_type) if tensor.elem_type else None
        return Port(info.name, element, tuple(sizes) if tensor.HasField("shape") else None, tuple(containers))

    def _value(self, value: Any, opsets: Mapping[str, int]) -> Any:
        if isinstance(value, list):
            return [self._value(each, opsets) for each in value]
        if isinstance(value, onnx.GraphProto):
            return self.graph(value, opsets)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self._array(value)
        if isinstance(value, onnx.TypeProto):
            return self._port(onnx.ValueInfoProto(type=value))
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _node(self, proto: onnx.NodeProto, opsets: Mapping[str, int]) -> Node:
        domain, attributes = structure.domain_of(proto), {}
        for each in proto.attribute:
            is_graph = each.type == onnx.AttributeProto.GRAPH
            if each.ref_attr_name or not each.type or is_graph != each.HasField("g"):
                raise ModelError(f"the attribute {each.name!r} of the {structure.described(proto)} has no valid value")
            attributes[each.name] = self._value(onnx.helper.get_attribute_value(each), opsets)
            if each.name in _TYPE_ATTRIBUTES and each.i:
                self._dtype(each.i)
        op = f"{domain}.{proto.op_type}" if domain else proto.op_type
        return Node(op, opsets[domain], proto.name, list(proto.input), list(proto.output), attributes)

    def nodes(self, protos: Iterable[onnx.NodeProto], opsets: Mapping[str, int]) -> Iterator[Node]:
        for proto in protos:
            node = self._node(proto, opsets)
            if not registry.lack(node) or (found := functions.standard_definition(proto, opsets)) is None:
                yield node
                continue
            define, is_typed = found
            if not is_typed:
                yield from self.nodes(*define([], next(self._prefixes)))
            elif node.graphs:
                yield node
            else:
                yield self._deferred(node, define)

    def _deferred(self, node: Node, define: functions.Definition) -> Node:
        """The body depends on the inputs' types. Most have the same ops for all, so a guess finds the missing ones."""
        prefix, guess = next(self._prefixes), onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
        try:
            body = define([guess if name else onnx.TypeProto() for name in node.inputs], prefix)
        except ModelError:
            pass
        else:
            self._foreseen += self.nodes(*body)
        node.body = functools.lru_cache(_MOST_BODIES)(functools.partial(_body, define, prefix, node.outputs, {}))
        return node

    def graph(self, proto: onnx.GraphProto, opsets: Mapping[str, int]) -> Graph:
        arrays = map(self._array, (*proto.initializer, *proto.sparse_initializer))
        constants, ports = dict(zip(structure.constant_names(proto), arrays)), [*map(self._port, proto.input)]
        return Graph(
            [*self.nodes(proto.node, opsets)],
            [each for each in ports if each.name not in constants],
            [*map(self._port, proto.output)],
            constants,
            [each for each in ports if each.name in constants],
        )


def _body(
    define: functions.Definition, prefix: str, outputs: Sequence[str], made: dict[Any, Graph], *metas: TensorMeta | None
) -> Graph:
    """Shapes that give the same nodes share a graph, since what is folded from a graph is kept for good."""
    protos, opsets = define([*map(_type, metas)], prefix)
    if (key := tuple(each.SerializeToString() for each in protos)) not in made:
        reader = _Reader(None, (f"{prefix}{number}/" for number in itertools.count()))
        graph = Graph([*reader.nodes(protos, opsets)], [], [Port(name, None, None) for name in outputs if name])
        reader.check(graph)
        made[key] = graph
    return made[key]
