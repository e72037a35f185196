"""An operator's cases, in each of its combinations of types, and their golden outputs."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.core.meta import overflows
from braidflow.kernel.blocks.program import definition_line
from braidflow.opkit.operator import Operator, metas_of
from braidflow.opkit.testing.problems import Problem, blamed
from braidflow.tensor import Tensor, memory

Arrays = dict[str, np.ndarray]


def named(declared: Any, values: Any) -> dict[str, Any]:
    """Flat, and without those that are absent. The members of a list `x` are `x.0`, `x.1` and so on."""
    flat: dict[str, Any] = {}
    for each, value in zip(declared, values):
        if each.kind == "dynamic":
            flat |= {f"{each.name}.{at}": item for at, item in enumerate(value)}
        elif value is not None:
            flat[each.name] = value
    return flat


def converted(array: np.ndarray, element: dtype, what: str) -> np.ndarray:
    """Floats are rounded, but any other type must hold the values exactly."""
    if array.dtype.kind not in "biuf" and array.dtype.name not in dtypes.BY_NAME:
        raise Problem(f"{what} must hold {element.name} numbers, but its type is {array.dtype}")
    if overflows(array.shape, element):
        raise Problem(f"{what} has the impossible shape {list(array.shape)}")
    with np.errstate(all="ignore"):
        result = array.astype(element.numpy, order="C")
        if not element.is_floating_point and (lost := array[result != array]).size:
            raise Problem(f"{what} has the value {lost[0]}, which {element.name} cannot hold")
    return result


class Case:
    """Arguments by name, with arrays for tensors. Making it checks them, and fills in the defaults."""

    def __init__(self, operator: Operator, arguments: Mapping[str, Any]) -> None:
        self.operator, signature = operator, operator.signature
        with blamed(operator, operator.cases):
            records, inputs, self.attributes = operator.bind(**_tensors(operator, arguments))
        with blamed(operator, operator.infer):
            metas = metas_of(inputs)
            made = records.op.infer(*metas, *self.attributes)
        self.inputs = records.group(memory.array_view(each) if isinstance(each, Tensor) else each for each in inputs)
        self.arguments = dict(zip(operator.__signature__.parameters, [*self.inputs, *self.attributes]))
        self.outputs = named(signature.outputs, records.outputs(metas, made))

    def tensors(self) -> dict[str, Any]:
        """The arguments for a call, with new tensors."""
        return _tensors(self.operator, self.arguments)

    def checked(self, name: str, array: np.ndarray, what: str) -> np.ndarray:
        """The array in the dtype of the output `name`."""
        meta = self.outputs[name]
        array = converted(array, meta.dtype, what)
        if array.shape != tuple(meta.shape):
            raise Problem(f"{what} has the shape {list(array.shape)}, but these inputs give it {list(meta.shape)}")
        return array

    def golden(self) -> Arrays:
        reference, declared = self.operator.reference, self.operator.signature.outputs
        assert reference is not None
        start = f"{definition_line(reference)}: the reference"
        with blamed(self.operator, reference), np.errstate(all="ignore"):
            result = reference(*copy.deepcopy(self.inputs), *self.attributes)
            values = [result] if len(declared) == 1 else result
            is_sequence = isinstance(values, list | tuple)
            if not is_sequence or len(values) != len(declared):
                got = f"{len(values)}" if is_sequence else f"one {type(result).__name__}"
                wanted = ", ".join(each.name for each in declared)
                raise Problem(f"{start} must return {len(declared)} outputs ({wanted}), but returned {got}")
            for each, value in zip(declared, values):
                if each.kind == "dynamic" and not isinstance(value, list | tuple):
                    raise Problem(f"{start} must return a list for {each.name}, but returned {type(value).__name__}")
            given = named(declared, values)
            if list(given) != list(self.outputs):
                raise Problem(f"{start} must return {', '.join(self.outputs)}, but gave {', '.join(given) or None}")
            if len(declared) == 1 and declared[0].kind != "dynamic" and isinstance(result, tuple):
                raise Problem(f"{start} must return {declared[0].name} itself, but returned a tuple of {len(result)}")
            return {name: self.checked(name, np.asarray(each), f"{start}'s {name}") for name, each in given.items()}


def _tensors(operator: Operator, arguments: Mapping[str, Any]) -> dict[str, Any]:
    def tensor(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(tensor, value))
        return memory.from_array(value) if isinstance(value, np.ndarray) else value

    names = {each.name for each in operator.signature.inputs if not each.is_number}
    return {name: tensor(value) if name in names else value for name, value in arguments.items()}


def _typed(operator: Operator, arguments: Mapping[str, Any], types: dict[str, dtype]) -> dict[str, Any]:
    def array(name: str, value: Any) -> Any:
        if value is None or (name not in types and isinstance(value, numbers.Real)):
            return value
        with np.errstate(all="ignore"):
            return np.asarray(value).astype(types[name].numpy) if name in types else np.asarray(value)

    result = dict(arguments)
    for each in operator.signature.inputs:
        if each.name in result and not each.is_number:
            value = result[each.name]
            is_list = each.kind == "dynamic" and isinstance(value, list | tuple)
            result[each.name] = [array(each.name, item) for item in value] if is_list else array(each.name, value)
    return result


def _labelled(combinations: list[dict[str, dtype]]) -> dict[str, dict[str, dtype]]:
    """A label has the types that tell its combination from the others."""
    columns = dict.fromkeys(tuple(each[name] for each in combinations) for name in combinations[0])
    varying = [column for column in columns if len(set(column)) > 1]
    return {"".join(f"-{column[at].name}" for column in varying): each for at, each in enumerate(combinations)}


def generated(operator: Operator, seed: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each case's name and arguments."""
    if operator.cases is None or operator.reference is None:
        missing = [f"{name}=" for name in ("cases", "reference") if getattr(operator, name) is None]
        raise Problem(f"there is nothing to test with; give the Operator {' and '.join(missing)}")
    start, count = f"{definition_line(operator.cases)}: cases", 0
    with blamed(operator, operator.cases):
        for count, arguments in enumerate(operator.cases(np.random.default_rng(seed)) or (), 1):
            if not isinstance(arguments, Mapping):
                raise Problem(f"{start} must yield dicts of arguments by name, but gave {type(arguments).__name__}")
            for label, types in _labelled(operator.signature.combinations).items():
                yield f"case{count}{label}", _typed(operator, arguments, types)
    if not count:
        raise Problem(f"{start} yielded no case, so there is nothing to test with")
