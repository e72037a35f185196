"""A state dict as JSON, in which a tensor is only a name.

A node is None, a bool, a number or a string, or an object with one of the keys `dict`, `list`, `tuple`, `tensor`
and `saved`. The last holds any other plain data, as `braidflow.save` writes it.
"""

from __future__ import annotations

import base64
import collections
import io
from collections.abc import Hashable, Mapping
from typing import Any

from braidflow import serialization
from braidflow.distributed.checkpoint.stateful import Stateful
from braidflow.ops.adoption import identity
from braidflow.tensor import Tensor

Keys = tuple[Any, ...]


def label(keys: Keys) -> str:
    return "state_dict" + "".join(f"[{key!r}]" for key in keys)


def kind_of(node: Any) -> str | None:
    return next(iter(node)) if isinstance(node, dict) else None


class Outliner:
    """Tied tensors are one entry of `tensors`, named by the first place that has them."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[Hashable, str] = {}

    def node(self, value: Any, keys: Keys = ()) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Tensor):
            if value.is_meta:
                raise RuntimeError(f"checkpoint.save: {label(keys)} is a meta tensor, which has no values")
            name = self._names.setdefault(identity(value), label(keys))
            self.tensors.setdefault(name, value.detach())
            return {"tensor": name}
        if isinstance(value, Stateful):
            return self.node(value.state_dict(), keys)
        if isinstance(value, Mapping) and not isinstance(value, collections.Counter):
            node = {"dict": [[_key(key, keys), self.node(each, (*keys, key))] for key, each in value.items()]}
            return node | ({"metadata": self.node(value._metadata, keys)} if hasattr(value, "_metadata") else {})
        if type(value) in (list, tuple):
            return {type(value).__name__: [self.node(each, (*keys, at)) for at, each in enumerate(value)]}
        return {"saved": _saved(value, keys)}


def _key(key: Any, keys: Keys) -> Any:
    if key is not None and type(key) not in (bool, int, float, str):
        raise TypeError(f"checkpoint.save: keys must be strings or numbers, but {label(keys)} has {key!r}")
    return key


def _saved(value: Any, keys: Keys) -> str:
    file = io.BytesIO()
    serialization.save(value, file)
    text = base64.b64encode(file.getvalue()).decode()
    try:
        restored(text)
    except serialization.FormatError as error:
        raise TypeError(
            f"checkpoint.save: {label(keys)} is a {type(value).__name__}, which could not be loaded without running "
            "code. Convert it to tensors and plain data, or allow it with serialization.safe_globals."
        ) from error
    return text


def restored(text: str) -> Any:
    try:
        contents = base64.b64decode(text)
    except ValueError as error:
        raise serialization.FormatError(f"a value in the checkpoint's index is not base64: {error}") from None
    return serialization.load(io.BytesIO(contents))


def merged(first: Any, second: Any) -> Any:
    """Two ranks' outlines as one: dicts have the keys of both, and in all else the first counts."""
    if kind_of(first) != "dict" or kind_of(second) != "dict":
        return first
    entries = dict(first["dict"])
    for key, node in second["dict"]:
        entries[key] = merged(entries[key], node) if key in entries else node
    return first | {"dict": list(entries.items())}
