"""The source of one new operator, with its kernel and its reference left to write."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from braidflow.opkit.prototype import Prototype
from braidflow.opkit.signature import REQUIRED, Signature

WIDTH = 120
# `Hardware.cut` and `Tiling` have these already.
_TILING_NAMES = ("self", "blocks", "count", "per_block", "per_pass")
_EXAMPLES = {"int": 1, "float": 0.5, "bool": True, "string": ""}

_MODULE = '''\
"""The operator flow.ops.{vendor}.{name}."""
{exemption}
import numpy as np
from braidflow import opkit

# Host side. In place of a tensor, these get its .shape, .dtype, .ndim and .numel.


{infer_head}
    # Adapt: raise for arguments that do not fit together. {infer_advice}
{inferred}


{tiling_head}
    # Adapt: the count of items to share among the cores, and the bytes of local buffer that one item needs.
    # The kernel reads each keyword as an attribute of `tiling`.
{cut}


# The kernel. It runs once for each block, and sees tensors flat, in row-major order.


{kernel_head}
    # A loop over elements looks like this. opkit.math has sqrt, exp, select and more.
    #
{sketch}
    raise NotImplementedError("write the kernel: store the results in each output")


# Tests. `braidflow op test` compares the kernel with the reference, on each case and for each signature.


{reference_head}
    # It gets copies of the inputs as NumPy arrays, and returns {returned}.
    raise NotImplementedError("write the reference: compute the outputs with NumPy")


def cases(random: np.random.Generator):
    # Adapt: the shapes and values that the op accepts. Arrays are converted to each signature's dtypes.
    for shape in [(1000, 33), (7, 3), (1, 1), (0, 4)]:
{case}


# The operator. For autograd, add `gradient=`; for global tensors, `labels=`.

{name} = opkit.Operator(
    "{name}",
    vendor="{vendor}",
{declarations}
    infer=infer,
    tiling=tiling,
    kernel=kernel,
    reference=reference,
    cases=cases,
)
'''


def _exploded(depth: int, opening: str, items: Iterable[str], closing: str) -> str:
    indent = "    " * depth
    return "\n".join([indent + opening, *(f"{indent}    {item}," for item in items), indent + closing])


def _wrapped(depth: int, opening: str, items: Sequence[str], closing: str) -> str:
    line = f"{'    ' * depth}{opening}{', '.join(items)}{closing}"
    return line if len(line) <= WIDTH else _exploded(depth, opening, items, closing)


def _literal(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return "np.nan" if math.isnan(value) else "np.inf" if value > 0 else "-np.inf"
    if isinstance(value, str) and '"' not in value:
        return f'"{repr(value)[1:-1]}"'
    return repr(value).replace("e+", "e") if isinstance(value, float) else repr(value)


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _example(kind: str) -> Any:
    return (_example(kind.removeprefix("list_")),) if kind.startswith("list_") else _EXAMPLES[kind]


def _random(tensor: Any) -> str:
    floating = {each.is_floating_point for each in tensor.types}
    if floating == {True}:
        array = "random.standard_normal(shape)"
    else:
        array = "random.uniform(0, 10, shape)" if True in floating else "random.integers(0, 10, shape)"
    if [each.name for each in tensor.types] == ["bool"]:
        array = "random.random(shape) < 0.5"
    return f"[{array}, {array}]" if tensor.kind == "dynamic" else array


def _member(tensor: Any) -> str:
    return f"{tensor.name}[0]" if tensor.kind == "dynamic" else tensor.name


class OperatorSource:
    """The source of one op."""

    def __init__(self, prototype: Prototype) -> None:
        self.prototype, signature = prototype, Signature(*prototype)
        self.new_outputs = signature.new_outputs
        self.arguments = [each.name for each in prototype.inputs] + [each.name for each in prototype.attributes]
        self.names = {*self.arguments, *(each.name for each in prototype.outputs)}
        self.present = [each for each in prototype.inputs if each.kind != "optional"]
        self.first = next(iter(self.present), None)
        # As in a cast, the inputs' types may leave an output's open. Then `infer` chooses it.
        self.open = {
            output.name
            for types in signature.combinations
            for first in [signature.choose([(each.name, types[each.name]) for each in prototype.inputs])]
            for output in self.new_outputs
            if first[output.name] is not types[output.name]
        }

    def inferred(self) -> str:
        entries = []
        for output in self.new_outputs:
            is_list = output.kind == "dynamic" and self.first is not None and self.first.kind == "dynamic"
            entry = "(1,)" if self.first is None else "each.shape" if is_list else f"{_member(self.first)}.shape"
            if output.name in self.open:
                entry = f"opkit.TensorMeta({entry}, opkit.{output.types[0].name})"
            if is_list and self.first is not None:
                entry += f" for each in {self.first.name}"
            entries.append(f"[{entry}]" if output.kind == "dynamic" else entry)
        if len(entries) < 2:
            return f"    return {entries[0] if entries else None}"
        return _wrapped(1, "return [", entries, "]")

    def infer_advice(self) -> str:
        if not self.new_outputs:
            return "All outputs are changed in place, so none needs a shape."
        lines = [f"Return the shape of {', '.join(each.name for each in self.new_outputs)}."]
        for each in self.new_outputs:
            if each.kind == "optional":
                lines.append(f"To leave {each.name} out, give None for it.")
            if each.name in self.open:
                allowed = ", ".join(dict.fromkeys(own.name for own in each.types))
                lines.append(f"The inputs do not settle the dtype of {each.name}. Choose among {allowed}.")
        return "\n    # ".join(lines)

    def cut(self) -> str:
        first = self.first and _member(self.first)
        sizes = [f"{first}.numel", f"{first}.dtype.itemsize"] if first else ["1", "1"]
        names = [each.name for each in self.prototype.attributes]
        taken = {*_TILING_NAMES, *names}
        keywords = [f"{_unused(name, taken) if name in _TILING_NAMES else name}={name}" for name in names]
        return _wrapped(1, "return hardware.cut(", [*sizes, *keywords], ")")

    def sketch(self) -> str:
        start, stop, at, mask, value, each = (
            _unused(name, self.names) for name in ("start", "stop", "at", "mask", "value", "each")
        )
        lines = [
            f"for {start}, {stop} in block.passes():",
            f"    for {at}, {mask} in block.vectors({start}, {stop}):",
            f"        {value} = {f'{_member(self.first)}.load({at}, {mask})' if self.first else 0}",
        ]
        for output in self.prototype.outputs:
            store = f".store({at}, {value}, {mask})"
            if output.kind == "dynamic":
                lines += [f"        for {each} in {output.name}:", f"            {each}{store}"]
            elif output.kind == "optional":
                lines += [f"        if {output.name} is not None:", f"            {output.name}{store}"]
            else:
                lines.append(f"        {output.name}{store}")
        return "\n".join(f"    # {line}" for line in lines)

    def case(self) -> str:
        values = {each.name: _random(each) for each in self.prototype.inputs}
        for each in self.prototype.attributes:
            values[each.name] = _literal(_example(each.type) if each.default in (None, REQUIRED) else each.default)
        items = [f'"{name}": {value}' for name, value in values.items()]
        return _exploded(2, "yield {", items, "}") if items else "        yield {}"

    def declared(self, tensor: Any) -> str:
        types = [f"opkit.{each.name}" for each in tensor.types if tensor.name not in self.open]
        items = [f'"{tensor.name}"', *([f"[{', '.join(types)}]"] if len(types) > 1 else types)]
        if len(types) > 1 and len(items[1]) > WIDTH - 13:
            items[1] = _exploded(3, "[", types, "]").lstrip()
        items += [f'kind="{tensor.kind}"'] * (tensor.kind != "required")
        return _wrapped(2, f"opkit.{type(tensor).__name__}(", items, "),").strip()[:-1]

    def declarations(self) -> str:
        attributes = [
            [f'"{each.name}"', f'"{each.type}"', *([] if each.default is REQUIRED else [_literal(each.default)])]
            for each in self.prototype.attributes
        ]
        lists = {
            "inputs": [*map(self.declared, self.prototype.inputs)],
            "outputs": [*map(self.declared, self.prototype.outputs)],
            "attributes": [_wrapped(2, "opkit.Attribute(", each, "),").strip()[:-1] for each in attributes],
        }
        return "\n".join(
            _exploded(1, f"{name}=[", items, "],") if items else f"    {name}=[]," for name, items in lists.items()
        )

    def source(self, vendor: str) -> str:
        tensors = [each.name for each in (*self.prototype.inputs, *self.new_outputs)]
        outputs = ", ".join(each.name for each in self.prototype.outputs)
        return _MODULE.format(
            vendor=vendor,
            name=self.prototype.name,
            exemption="\n# ruff: noqa: E741\n" if self.names & {"l", "I", "O"} else "",
            infer_head=_wrapped(0, "def infer(", self.arguments, "):"),
            infer_advice=self.infer_advice(),
            inferred=self.inferred(),
            tiling_head=_wrapped(0, "def tiling(", ["hardware", *self.arguments], "):"),
            cut=self.cut(),
            kernel_head=_wrapped(0, "def kernel(", ["block", *tensors, "tiling"], "):"),
            sketch=self.sketch(),
            reference_head=_wrapped(0, "def reference(", self.arguments, "):"),
            returned=outputs if len(self.prototype.outputs) == 1 else f"({outputs})",
            case=self.case(),
            declarations=self.declarations(),
        )
