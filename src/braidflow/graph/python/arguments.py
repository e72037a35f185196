"""Takes a call's nested arguments apart, and words how two calls differ."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from braidflow._native import Handle
from braidflow.core.meta import TensorMeta
from braidflow.graph.python.survey import PLAIN, plain_fact
from braidflow.tensor import Tensor

# A flat record of the arguments: each tensor's meta, each container's type and size or keys, each Python value.
Signature = tuple[Any, ...]
# Stands for an object, which a survey has to look into.
OBJECT = (object, None)


def _flatten(values: Any, tensors: list[Any], signature: list[Any]) -> None:
    for value in values:
        if isinstance(value, Handle):
            tensors.append(value)
            signature.append(value._layout.meta)
        elif isinstance(value, list | tuple):
            signature.append((list, type(value), len(value)))
            _flatten(value, tensors, signature)
        elif isinstance(value, dict):
            signature.append((dict, type(value), tuple(value)))
            _flatten(value.values(), tensors, signature)
        else:
            signature.append(plain_fact(value) if isinstance(value, PLAIN) else OBJECT)


def flatten(arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[list[Tensor], Signature]:
    tensors: list[Tensor] = []
    signature: list[Any] = [len(arguments), tuple(keywords)]
    try:
        _flatten(arguments, tensors, signature)
        if keywords:
            _flatten(keywords.values(), tensors, signature)
    except RecursionError:
        raise ValueError("an argument of compiled code contains itself, or is nested too deeply") from None
    return tensors, tuple(signature)


def by_path(signature: Signature, parameters: Sequence[str]) -> dict[str, Any]:
    """Each entry under the name that the user would write. `parameters` names the first positions."""
    count, keywords, *rest = signature
    entries = iter(rest)

    def named(path: str) -> Iterator[tuple[str, Any]]:
        entry = next(entries)
        yield path, entry
        if type(entry) is tuple and len(entry) == 3:
            for key in range(entry[2]) if entry[0] is list else entry[2]:
                yield from named(f"{path}[{key!r}]")

    names = [*parameters[:count], *(f"args[{index}]" for index in range(len(parameters), count)), *keywords]
    return {path: entry for name in names for path, entry in named(name)}


def structure(entry: Any) -> str:
    """What the static check compares. Python values are left out: a new one is compiled for."""
    if entry is None:
        return "no such argument"
    if isinstance(entry, TensorMeta):
        return f"a tensor with {entry}"
    if len(entry) == 2:
        return "None" if entry[0] is type(None) else "a Python value"
    if entry[0] is list:
        return f"a list or tuple of {entry[2]}"
    return f"a dict with the keys {', '.join(sorted(map(repr, entry[2])))}"


class Request(NamedTuple):
    """A call. `root` is the function, module, graph or (method, module) whose state the code can reach."""

    root: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    tensors: list[Tensor]
    signature: Signature
