"""Turns a draft into a ModelProto, and saves that."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

try:
    import onnx
    from onnx import helper
except ImportError as error:
    raise ImportError("export needs the onnx package: pip install 'braidflow[onnx]'") from error

from braidflow.core import dtypes
from braidflow.onnx.exporting.draft import Call, Symbol
from braidflow.onnx.exporting.drafting import array_of
from braidflow.onnx.exporting.errors import refusal
from braidflow.onnx.types import CODES
from braidflow.serialization.files import is_special, replacing
from braidflow.tensor import Tensor
from braidflow.version import __version__

# Protobuf's limit, less room for the graph.
MOST_BYTES = 2**31 - 2**26
_SMALLEST_EXTERNAL = 1024
# Runtimes map external tensors that start on a page.
_ALIGNMENT = 4096


class Port(NamedTuple):
    """An input or an output. A size is a number or a name."""

    name: str
    symbol: Symbol
    dtype: dtypes.dtype
    shape: Sequence[int | str]

    def described(self) -> Any:
        return helper.make_tensor_value_info(self.name, CODES[self.dtype], self.shape)


def _bytes(array: np.ndarray, element: dtypes.dtype) -> bytes:
    with np.errstate(over="ignore"):
        return array.astype(helper.tensor_dtype_to_np_dtype(CODES[element]), copy=False).tobytes()


def build(
    calls: Sequence[Call], inputs: Sequence[Port], outputs: Sequence[Port], known: Mapping[int, str], opset: int
) -> tuple[Any, dict[str, Tensor]]:
    """A checked model that lacks its weights, and those. `known` names tensors by their ids."""
    names: dict[Symbol | None, str] = {None: "", **{port.symbol: port.name for port in inputs}}
    ports = {port.name for port in (*inputs, *outputs)}
    taken, counter = {*ports, *known.values()}, itertools.count()
    weights: dict[str, Tensor] = {}
    literals: dict[Any, Any] = {}

    def fresh(stem: str) -> str:
        return next(name for number in counter if (name := f"{stem}_{number}") not in taken)

    def named(symbol: Any) -> str:
        if symbol in names:
            return names[symbol]
        if symbol.weight is not None:
            own = known.get(id(symbol.weight))
            name = own if own and own not in ports else fresh(own or "tensor")
            weights[name] = symbol.weight
        elif symbol.literal is not None:
            key = (CODES[symbol.dtype], symbol.literal.shape, _bytes(symbol.literal, symbol.dtype))
            if key not in literals:
                literals[key] = onnx.TensorProto(name=fresh("constant"), data_type=key[0], dims=key[1], raw_data=key[2])
            name = literals[key].name
        else:
            name = fresh(symbol.call.type.lower())
        return names.setdefault(symbol, name)

    for port in outputs:
        if port.symbol.call is not None:
            names.setdefault(port.symbol, port.name)
    nodes, origins = [], {}
    for call in calls:
        name = fresh(call.type)
        origins[name] = call.origin
        nodes.append(
            helper.make_node(call.type, map(named, call.inputs), map(named, call.outputs), name, **call.attributes)
        )
    nodes += [
        helper.make_node("Identity", [named(port.symbol)], [port.name], fresh("Identity"))
        for port in outputs
        if named(port.symbol) != port.name
    ]
    # As inputs, the weights cost the check nothing.
    held = [helper.make_tensor_value_info(name, CODES[each.dtype], tuple(each.shape)) for name, each in weights.items()]
    described = [[port.described() for port in each] for each in (inputs, outputs)]
    graph = helper.make_graph(nodes, "main", described[0] + held, described[1], list(literals.values()))
    model = helper.make_model_gen_version(
        graph, opset_imports=[helper.make_opsetid("", opset)], producer_name="braidflow", producer_version=__version__
    )
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        culprit = next((origins[word] for word in re.findall(r"\w+", str(error)) if word in origins), "an op")
        raise refusal([f"{culprit} has no ONNX form for these operands: {str(error).splitlines()[0]}"]) from None
    del model.graph.input[len(inputs) :]
    return model, weights


def text(model: Any) -> str:
    return onnx.printer.to_text(model.graph)


def attach(model: Any, weights: Mapping[str, Tensor], file: Any = None, location: str = "") -> None:
    """Adds the weights to the model; the bytes of large ones go to `file`, if there is one."""
    for name, weight in weights.items():
        tensor = model.graph.initializer.add(name=name, data_type=CODES[weight.dtype], dims=weight.shape)
        data = _bytes(array_of(weight), weight.dtype)
        if file is None or len(data) < _SMALLEST_EXTERNAL:
            tensor.raw_data = data
            continue
        file.write(bytes(-file.tell() % _ALIGNMENT))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", location), ("offset", file.tell()), ("length", len(data))):
            tensor.external_data.add(key=key, value=str(value))
        file.write(data)


def save(model: Any, weights: Mapping[str, Tensor], target: Any, external_data: bool) -> None:
    size = model.ByteSize() + sum(each.numel() * each.itemsize for each in weights.values())
    is_external = external_data or size > MOST_BYTES
    if isinstance(target, str | os.PathLike) and not is_special(target):
        with replacing(target) as temporary:
            if not is_external:
                attach(model, weights)
                temporary.write_bytes(model.SerializeToString())
                return
            beside = Path(f"{os.fspath(target)}.data")
            # Both files are whole before either takes its place.
            with replacing(beside) as data, data.open("wb") as file:
                attach(model, weights, file, beside.name)
                temporary.write_bytes(model.SerializeToString())
        return
    if is_external:
        reason = "external_data=True" if external_data else f"a model of {size} bytes"
        raise ValueError(f"export: {reason} needs a second file, so f must be the path of a file, not {target!r}")
    attach(model, weights)
    if isinstance(target, str | os.PathLike):
        Path(target).write_bytes(model.SerializeToString())
    elif target is not None:
        target.write(model.SerializeToString())
