"""An ONNX model's main graph, in a form that passes can edit. The graphs inside its nodes stay as they are."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from braidflow.onnx.evaluation import MOST_SHAPE_ELEMENTS
from braidflow.onnx.model import ModelError
from braidflow.onnx.structure import described

# Before this version, every initializer had to be listed as an input.
_FREE_INITIALIZERS = 4
# None is a size that the model leaves open.
Sizes = tuple[int | None, ...]


def kind(node: Any) -> str:
    """Its op, or "" for an absent node and for one of another domain."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else ""


def attribute(node: Any, name: str, default: Any = None) -> Any:
    value = next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)
    if isinstance(default, int | float) and not isinstance(value, int | type(default)):
        raise ModelError(f"the attribute {name!r} of the {described(node)} must be one {type(default).__name__}")
    return value


def optional(names: Any, position: int) -> str:
    return names[position] if position < len(names) else ""


def inner_names(node: Any) -> Iterator[str]:
    """Every name in the node's graphs, at any depth."""
    for each in node.attribute:
        for graph in [each.g, *each.graphs] if each.type in (each.GRAPH, each.GRAPHS) else ():
            yield from (value.name for value in (*graph.input, *graph.output, *graph.initializer))
            for inner in graph.node:
                yield from (*inner.input, *inner.output, *inner_names(inner))


class Editor:
    """It owns the model. `index` brings `producers` and `readers` up to date."""

    def __init__(self, model: Any) -> None:
        self.model, graph = model, model.graph
        self.opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)
        if model.ir_version < _FREE_INITIALIZERS:
            stored = {each.name for each in graph.initializer}
            keep_only(graph.input, {each.name for each in graph.input} - stored)
            model.ir_version = _FREE_INITIALIZERS
        self.inputs = {each.name for each in graph.input}
        # An initializer that is an input too is only a default.
        self.constants = {each.name: each for each in graph.initializer if each.name not in self.inputs}
        self.nodes = list(graph.node)
        self._names = {*self.inputs, *self.constants}
        self._names.update(name for node in self.nodes for name in (*node.output, *inner_names(node)))
        self.index()

    def index(self) -> None:
        # The names that must stay: the graph's outputs, and what inner graphs may read.
        self.pinned = {each.name for each in self.model.graph.output}
        self.producers: dict[str, Any] = {}
        self.readers: dict[str, list[Any]] = collections.defaultdict(list)
        for node in self.nodes:
            self.pinned.update(inner_names(node))
            self.producers.update(dict.fromkeys(filter(None, node.output), node))
            for name in filter(None, node.input):
                self.readers[name].append(node)

    def is_read(self, name: str) -> bool:
        return name in self.pinned or bool(self.readers[name])

    def is_private(self, name: str) -> bool:
        """Whether one node reads it, once, and nothing else does."""
        return name not in self.pinned and len(self.readers[name]) == 1

    def private_producer(self, name: str, *kinds: str) -> Any:
        node = self.producers.get(name)
        return node if kind(node) in kinds and self.is_private(name) else None

    def array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def fresh_name(self, stem: str) -> str:
        name, count = stem, 0
        while name in self._names:
            name = f"{stem}_{(count := count + 1)}"
        self._names.add(name)
        return name

    def store(self, name: str, array: np.ndarray) -> None:
        self.constants[name] = self.model.graph.initializer.add()
        self.constants[name].CopyFrom(numpy_helper.from_array(array, name))

    def new_constant(self, stem: str, array: np.ndarray) -> str:
        """A changed weight is always a new one, since other nodes may read the old."""
        self.store(name := self.fresh_name(stem), array)
        return name

    def replace(self, old: Any, *new: Any) -> None:
        position = next(at for at, each in enumerate(self.nodes) if each is old)
        self.nodes[position : position + 1] = new

    def rename(self, names: dict[str, str]) -> None:
        for node in self.nodes:
            for field in (node.input, node.output):
                field[:] = [names.get(each, each) for each in field]

    def shapes(self) -> dict[str, Sizes]:
        """As they follow from the inputs. Those that the file declares may be stale, and large weights are left out."""
        graph, is_small = self.model.graph, lambda each: math.prod(each.dims) <= MOST_SHAPE_ELEMENTS
        stored = [
            helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in self.constants.values()
        ]
        large = [info for info, each in zip(stored, self.constants.values()) if not is_small(each)]
        outline = helper.make_graph(
            self.nodes, "", [*graph.input, *large], [], [*filter(is_small, self.constants.values())]
        )
        model = helper.make_model(outline, opset_imports=self.model.opset_import, ir_version=self.model.ir_version)
        for size in (size for each in model.graph.input for size in each.type.tensor_type.shape.dim):
            if size.dim_value < 0:
                size.ClearField("dim_value")
        try:
            inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        except (onnx.shape_inference.InferenceError, ValueError) as error:
            raise ModelError(f"the model is not valid ONNX: {error}") from None
        return {
            each.name: tuple(size.dim_value if size.HasField("dim_value") else None for size in tensor.shape.dim)
            for each in (*inferred.input, *inferred.value_info, *stored)
            if (tensor := each.type.tensor_type).HasField("shape")
        }

    def finished(self) -> Any:
        graph = self.model.graph
        del graph.node[:]
        graph.node.extend(self.nodes)
        keep_only(graph.initializer, {*self.constants, *self.inputs})
        keep_only(graph.value_info, {name for node in self.nodes for name in node.output})
        return self.model


def keep_only(field: Any, names: set[str]) -> None:
    for position in reversed(range(len(field))):
        if field[position].name not in names:
            del field[position]
