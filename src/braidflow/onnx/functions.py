"""Replaces a call of a function by its body. A model may define functions, and ONNX defines some ops as such."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx

from braidflow.onnx import structure
from braidflow.onnx.model import ModelError

# Functions that each call the next one twice would fill any memory.
_MOST_NODES = 1_000_000
# So would a few calls of one with large constants or names. The model's nodes may grow by this factor, and these bytes.
_MOST_GROWTH, _FREE_BYTES = 16, 2**28


def prefixes(model: onnx.ModelProto) -> Iterator[str]:
    """No name of the model starts with any of them."""
    names = [
        name
        for graph in structure.graphs_of(model)
        for name in itertools.chain(
            structure.constant_names(graph), (each.name for each in graph.input), *(node.output for node in graph.node)
        )
    ]
    structure.check_text(names)
    stem = "_" * max((len(name) - len(name.lstrip("_")) for name in names), default=0)
    return (f"{stem}_{number}/" for number in itertools.count())


def instantiate(
    function: onnx.FunctionProto,
    call: onnx.NodeProto,
    prefix: str,
    defaults: Iterable[Any] = (),
    spend: Callable[[int], None] = lambda size: None,
) -> list[onnx.NodeProto]:
    """The body, with the call's inputs, outputs and attributes. Its own names get the prefix.

    `spend` is told the size of each thing that is copied into it.
    """
    if any(call.input[len(function.input) :]) or any(call.output[len(function.output) :]):
        raise ModelError(f"the {structure.described(call)} has more inputs or outputs than its function")
    attributes = {each.name: each for each in (*defaults, *function.attribute_proto, *call.attribute)}
    names, passed = {"": ""} | dict.fromkeys(function.input, "") | dict(zip(function.input, call.input)), []
    for formal, actual in zip(function.output, call.output):
        if actual and formal in names:
            passed.append(onnx.helper.make_node("Identity", [names[formal]], [actual]))
        elif actual:
            names[formal] = actual

    def renamed(name: str) -> str:
        structure.check_text([name, names.get(name, "")])
        spend(len(result := names.get(name, prefix + name)))
        return result

    body = onnx.GraphProto(node=function.node)
    # The list is made first, since the graphs that the call passes in keep their names.
    for node in list(structure.nested_nodes(body.node)):
        node.input[:], node.output[:] = [*map(renamed, node.input)], [*map(renamed, node.output)]
        node.name = f"{call.name or next(iter(call.output), '')}/{node.name or node.op_type}"
        spend(len(node.name))
        for graph in structure.subgraphs(node):
            sparse = [each.values for each in graph.sparse_initializer]
            for each in (*graph.input, *graph.output, *graph.initializer, *graph.value_info, *sparse):
                each.name = renamed(each.name)
        for attribute in [each for each in node.attribute if each.ref_attr_name]:
            if attribute.ref_attr_name in attributes:
                structure.check_text([name := attribute.name])
                spend(attributes[attribute.ref_attr_name].ByteSize())
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
    return [*body.node, *passed]


def _key(node: onnx.NodeProto) -> tuple[str, str, str]:
    return structure.domain_of(node), node.op_type, node.overload


def _size(
    nodes: Iterable[Any], functions: Mapping[Any, Any], sizes: dict[Any, tuple[int, int]], callers: Sequence[Any]
) -> tuple[int, int]:
    """How many nodes these expand to, and the bytes of the bodies that are copied for them."""
    structure.check_depth(len(callers))
    count = copied = 0
    for key in map(_key, structure.nested_nodes(nodes)):
        if key in callers:
            raise ModelError(f"the function {key[1]!r} is recursive")
        if key in functions and key not in sizes:
            inner = _size(functions[key].node, functions, sizes, [*callers, key])
            sizes[key] = inner[0], inner[1] + _bytes(functions[key].node)
        inner = sizes.get(key, (0, 0))
        count, copied = count + 1 + inner[0], copied + inner[1]
    return count, copied


def _bytes(messages: Iterable[Any]) -> int:
    return sum(each.ByteSize() for each in messages)


def _check_size(size: int) -> None:
    if size > _MOST_NODES:
        raise ModelError(f"the model's functions expand to more than {_MOST_NODES} nodes")


class _Inliner:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.functions = {(structure.domain_of(each), each.name, each.overload): each for each in model.functions}
        self.opsets, self._prefixes, self._size = structure.opsets_of(model), prefixes(model), 0
        self._body_bytes = {key: _bytes(each.node) for key, each in self.functions.items()}
        self._spent, self._most_bytes = 0, _FREE_BYTES + _MOST_GROWTH * _bytes((*model.graph.node, *model.functions))

    def check_bytes(self, size: int) -> None:
        if size > self._most_bytes:
            raise ModelError(f"the model's functions expand to more than {self._most_bytes} bytes")

    def _spend(self, size: int) -> None:
        self._spent += size
        self.check_bytes(self._spent)

    def inline(self, graph: onnx.GraphProto, depth: int) -> None:
        nodes = [each for node in graph.node for each in self._expanded(node, depth)]
        graph.ClearField("node")
        graph.node.extend(nodes)

    def _expanded(self, node: onnx.NodeProto, depth: int) -> list[onnx.NodeProto]:
        # Graphs that are passed as attributes escape the count that is made beforehand.
        self._size += 1
        _check_size(self._size)
        structure.check_depth(depth)
        if (function := self.functions.get(_key(node))) is None:
            for graph in structure.subgraphs(node):
                self.inline(graph, depth + 1)
            return [node]
        for domain, version in structure.opsets_of(function).items():
            if self.opsets.setdefault(domain, version) != version:
                _check_compatible(function, domain, version, self.opsets[domain])
        self._spend(self._body_bytes[_key(node)])
        body = instantiate(function, node, next(self._prefixes), spend=self._spend)
        return [each for inner in body for each in self._expanded(inner, depth + 1)]


def _check_compatible(function: onnx.FunctionProto, domain: str, own: int, outer: int) -> None:
    for node in structure.nested_nodes(function.node):
        if structure.domain_of(node) == domain:
            structure.check_text([node.op_type])
            if len({getattr(_schema(node, each), "since_version", None) for each in (own, outer)}) > 1:
                raise ModelError(
                    f"the function {function.name!r} uses {node.op_type} of opset {own}, which differs from that of "
                    f"the model's opset, {outer}"
                )


def inline_local(model: onnx.ModelProto) -> None:
    inliner = _Inliner(model)
    count, copied = _size(model.graph.node, inliner.functions, {}, [])
    _check_size(count)
    inliner.check_bytes(copied)
    inliner.inline(model.graph, 0)
    model.ClearField("functions")
    model.ClearField("opset_import")
    model.opset_import.extend(itertools.starmap(onnx.helper.make_opsetid, inliner.opsets.items()))


def _schema(node: onnx.NodeProto, version: int) -> Any:
    try:
        return onnx.defs.get_schema(node.op_type, version, structure.domain_of(node))
    except onnx.defs.SchemaError:
        return None


Definition = Callable[[Sequence[onnx.TypeProto], str], tuple[list[onnx.NodeProto], dict[str, int]]]


def standard_definition(node: onnx.NodeProto, opsets: Mapping[str, int]) -> tuple[Definition, bool] | None:
    """If ONNX defines the op as a function: what gives its nodes and their opsets, from the inputs' types and a
    prefix, and whether the types matter."""
    version = opsets[structure.domain_of(node)]
    if (schema := _schema(node, version)) is None or not (schema.has_function or schema.has_context_dependent_function):
        return None
    # A copy, so that the model can be freed.
    call, opsets = onnx.NodeProto(), dict(opsets)
    call.CopyFrom(node)
    call.domain = structure.domain_of(node)
    if not any(structure.subgraphs(call)):
        # ONNX's native code trusts a node to fit its schema.
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, opsets
        try:
            onnx.checker.check_node(call, context)
        except (onnx.checker.ValidationError, UnicodeError) as error:
            raise ModelError(f"the {structure.described(node)} is invalid: {error}") from None
    is_typed = schema.has_context_dependent_function
    versions = schema.context_dependent_function_opset_versions if is_typed else schema.function_opset_versions
    chosen = max((each for each in versions if each <= version), default=min(versions))
    defaults = [each.default_value for each in schema.attributes.values() if each.default_value.name]

    def define(types: Sequence[onnx.TypeProto], prefix: str) -> tuple[list[onnx.NodeProto], dict[str, int]]:
        if is_typed:
            given = call.SerializeToString(), [each.SerializeToString() for each in types]
            try:
                text = schema.get_context_dependent_function_with_opset_version(chosen, *given)
            except onnx.shape_inference.InferenceError as error:
                raise ModelError(f"the {structure.described(call)} is invalid: {error}") from None
        else:
            text = schema.get_function_with_opset_version(chosen)
        if not (function := onnx.FunctionProto.FromString(text)).node:
            raise ModelError(f"ONNX does not define the {structure.described(call)} for such inputs and attributes")
        return instantiate(function, call, prefix, defaults), {**opsets, **structure.opsets_of(function)}

    return define, is_typed
