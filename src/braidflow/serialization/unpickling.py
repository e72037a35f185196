"""Reads the pickle of a checkpoint: in full, or with nothing but tensors and plain data allowed."""

from __future__ import annotations

import collections
import contextlib
import io
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

from braidflow import nn
from braidflow.core.devices import device
from braidflow.core.shapes import Size
from braidflow.ops.storages import is_storage
from braidflow.serialization import vocabulary
from braidflow.serialization.bounded import BoundedUnpickler
from braidflow.serialization.files import FormatError
from braidflow.tensor import Tensor

_safe_globals: list[Any] = []


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Lets checkpoints use these classes and functions. An entry may be a pair of one and the name in the file."""
    _safe_globals.extend(safe_globals)


def get_safe_globals() -> list[Any]:
    return list(dict.fromkeys(_safe_globals))


def clear_safe_globals() -> None:
    _safe_globals.clear()


@contextlib.contextmanager
def safe_globals(safe_globals: Iterable[Any]) -> Iterator[None]:
    """As `add_safe_globals`, until the block ends."""
    added = list(safe_globals)
    add_safe_globals(added)
    try:
        yield
    finally:
        for entry in added:
            if entry in _safe_globals:
                _safe_globals.remove(entry)


def _trusted() -> dict[str, Any]:
    pairs = (
        each if isinstance(each, tuple) else (each, f"{each.__module__}.{each.__qualname__}") for each in _safe_globals
    )
    return {name: value for value, name in pairs}


# Protocol 2 spells bytes as calls. These take neither a size to allocate nor a codec to run.
def _encode(text: str, encoding: str) -> bytes:
    if encoding != "latin1":
        raise FormatError(f"bytes are stored in latin1, not in {vocabulary.shown(encoding)}")
    return str.encode(text, "latin1")


def _bytes() -> bytes:
    return b""


def _bytearray(contents: bytes = b"") -> bytearray:
    return bytearray(memoryview(contents))


_PLAIN_DATA: dict[str, Any] = {
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": collections.Counter,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytearray,
    "_codecs.encode": _encode,
}
_TAKE_TENSORS = (vocabulary.parameter, vocabulary.parameter_with_state)
_COPIED = (str, bytes, bytearray, tuple, list, set, frozenset, dict)


def full_name(module: str, name: str) -> str:
    return f"{'builtins' if module == '__builtin__' else module}.{name}"


def _ours(module: str) -> str:
    return "braidflow" + module.removeprefix("torch") if module.partition(".")[0] == "torch" else module


def allowed(name: str) -> Any:
    """What a name means when only weights are loaded; None if it is not allowed."""
    known = _trusted() | _PLAIN_DATA | vocabulary.MEANINGS
    return known.get(name, known.get(_ours(name)))


class Unpickler(pickle.Unpickler):
    """Runs whatever the file asks for. PyTorch's classes become ours of the same name."""

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in vocabulary.MEANINGS:
            return vocabulary.MEANINGS[f"{module}.{name}"]
        if module.startswith("torch.nn.modules.") and hasattr(nn, name):
            return getattr(nn, name)
        return super().find_class(_ours(module), name)


def _is_among(value: Any, candidates: Iterable[Any]) -> bool:
    return any(value is each for each in candidates)


def _is_list_of_pairs(value: Any) -> bool:
    """How Python 2 pickled an OrderedDict's items."""
    return type(value) is list and all(type(each) in (list, tuple) and len(each) == 2 for each in value)


def _is_method_name(name: Any) -> bool:
    """Unpickling calls these on an object, and would call whatever an attribute put in their place."""
    return name in ("__setstate__", "append", "extend", "add") or hasattr(collections.OrderedDict, name)


class WeightsUnpickler(BoundedUnpickler):
    """Makes only tensors and plain data, and trusts no length that the file states."""

    def __init__(self, file: io.BytesIO, **options: Any) -> None:
        super().__init__(file, **options)
        self.trusted = list(_trusted().values())

    def find_class(self, module: str, name: str) -> Any:
        wanted = full_name(module, name)
        if (meaning := allowed(wanted)) is None:
            raise FormatError(
                f"it names {wanted}, which is not a supported tensor type or plain data, and loading that could run "
                "code. If you trust the file, allow the name with serialization.safe_globals, or pass "
                "weights_only=False."
            )
        return meaning

    def _check_call(self, function: Any, arguments: Any) -> None:
        called = vocabulary.shown(function)
        if type(arguments) is not tuple:
            raise FormatError(f"it calls {called} without a tuple of arguments")
        if _is_among(function, self.trusted):
            return
        if not _is_among(function, (*_PLAIN_DATA.values(), *vocabulary.CONSTRUCTORS.values())):
            raise FormatError(f"it calls {called}, which a checkpoint may only mention")
        # An expanded tensor costs nothing to store, and any amount to iterate over.
        if function not in _TAKE_TENSORS and any(isinstance(each, Tensor) for each in arguments):
            raise FormatError(f"it calls {called} on a tensor")
        self.spend(len(arguments) + sum(len(each) for each in arguments if isinstance(each, _COPIED)))
        if function is collections.OrderedDict:
            if not all(map(_is_list_of_pairs, arguments)):
                raise FormatError("it fills an OrderedDict in a way that no save does")
            self.check_keys(key for pairs in arguments for key, _ in pairs)
        elif function in (set, frozenset, collections.Counter, Size):
            if not all(isinstance(each, _COPIED) for each in arguments):
                raise FormatError(f"it calls {called} on something that is no container")
            self.check_keys(item for each in arguments for item in each)
        elif function is device and not all(isinstance(each, str | int | None) for each in arguments):
            raise FormatError("a device is not described by a name and an index")

    def _check_new(self, cls: Any, arguments: Any) -> None:
        self._check_call(cls, arguments)
        if cls is device:
            raise FormatError("it makes a device without a name")

    def _check_change(self, target: Any) -> None:
        if isinstance(target, Tensor | type) or is_storage(target):
            raise FormatError(f"it changes a {type(target).__name__} as if that were a container")

    def _check_state(self, target: Any, state: Any) -> None:
        if type(target) is collections.OrderedDict:
            if not isinstance(state, dict) or any(map(_is_method_name, state)):
                raise FormatError("an OrderedDict's saved attributes would replace parts of the OrderedDict itself")
            self.spend(len(state))
        elif not _is_among(type(target), self.trusted):
            raise FormatError(
                f"it sets the state of a {type(target).__module__}.{type(target).__qualname__}. If you trust the file, "
                "allow that class with serialization.safe_globals, or pass weights_only=False."
            )

    def _refuse(self) -> None:
        raise FormatError("its pickle has a step that only weights_only=False allows")

    dispatch = dict(BoundedUnpickler.dispatch)


WeightsUnpickler.guard(lambda self: self._check_call(*self.stack[-2:]), pickle.REDUCE)
WeightsUnpickler.guard(lambda self: self._check_new(*self.stack[-2:]), pickle.NEWOBJ)
WeightsUnpickler.guard(lambda self: self._check_state(*self.stack[-2:]), pickle.BUILD)
WeightsUnpickler.guard(lambda self: self._check_change(self.stack[-2]), pickle.APPEND)
WeightsUnpickler.guard(lambda self: self._check_change(self.stack[-3]), pickle.SETITEM)
WeightsUnpickler.guard(
    lambda self: self._check_change(self.metastack[-1][-1]), pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS
)
WeightsUnpickler.guard(
    WeightsUnpickler._refuse,
    *(pickle.INST, pickle.OBJ, pickle.NEWOBJ_EX, pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.BYTEARRAY8),
)
