"""OneFlow's folders: `pickled_data`, and for each tensor a folder with its description, `meta`, and bytes, `out`."""

from __future__ import annotations

import io
import math
import os
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from braidflow.core import dtypes
from braidflow.core.meta import contiguous_layout
from braidflow.nn import Parameter
from braidflow.ops.storages import UntypedStorage
from braidflow.serialization import unpickling, vocabulary
from braidflow.serialization.files import FileName, FormatError, fill
from braidflow.tensor import Tensor

_PICKLE, _FINISHED = "pickled_data", "snapshot_done"
_DTYPES = {
    "Float": dtypes.float32,
    "Double": dtypes.float64,
    "Float16": dtypes.float16,
    "BFloat16": dtypes.bfloat16,
    "Bool": dtypes.bool,
    "Char": dtypes.int8,
    **{f"Int{bits}": dtypes.BY_NAME[f"int{bits}"] for bits in (8, 16, 32, 64)},
    **{f"UInt{bits}": dtypes.BY_NAME[f"uint{bits}"] for bits in (8, 16, 32, 64)},
}
_DESCRIPTION = re.compile(r"\s*shape\s*\{((?:\s*dim:\s*\d{1,19})*)\s*\}\s*data_type:\s*k(\w+)\s*")


class Reader:
    """Opens nothing but regular files within the folder."""

    def __init__(self, folder: FileName) -> None:
        self.name, self._folder = os.fspath(folder), Path(folder).resolve()
        self.has_pickle = os.path.lexists(self._folder / _PICKLE)
        if not self.has_pickle and not (self._folder / _FINISHED).exists():
            raise FormatError(
                f"{self.name} is a folder, but not a checkpoint of OneFlow's: it has no {_PICKLE}. Name a file in it, "
                "or use distributed.checkpoint.load for a sharded checkpoint."
            )

    def _path(self, record: str) -> str:
        path = os.path.realpath(self._folder / (_PICKLE if record == "data.pkl" else record))
        if not Path(path).is_relative_to(self._folder):
            raise FormatError(f"{record} leads out of the folder {self.name}; if it is a link, copy its file in")
        if not os.path.isfile(path):
            raise FormatError(f"{self.name} is damaged: its file {record} is missing")
        return path

    def size_of(self, record: str) -> int:
        return os.path.getsize(self._path(record))

    def read(self, record: str) -> bytes:
        return Path(self._path(record)).read_bytes()

    def read_into(self, record: str, destination: np.ndarray) -> None:
        with open(self._path(record), "rb") as file:
            fill(destination, file)

    def tensor(self, name: Any, storage: Callable[[str, int, str], UntypedStorage]) -> Tensor:
        if type(name) is not str or Path(name).name != name:
            raise FormatError(f"a tensor's path, {vocabulary.shown(name)}, is not a name within the folder")
        if not (found := _DESCRIPTION.fullmatch(self.read(f"{name}/meta").decode("utf-8-sig", "replace"))):
            raise FormatError(f"{name}/meta does not give a shape and a data type")
        if found[2] not in _DTYPES:
            raise FormatError(f"{name} has the unsupported type k{found[2]}")
        shape, dtype = tuple(map(int, re.findall(r"\d+", found[1]))), _DTYPES[found[2]]
        if (size := self.size_of(f"{name}/out")) != math.prod(shape) * dtype.itemsize:
            raise FormatError(f"{name}/out has {size} bytes, which is not {dtype} of shape {list(shape)}")
        strides = contiguous_layout(shape, dtype).strides
        return vocabulary.tensor_of_dtype(storage(f"{name}/out", size, "cpu"), 0, shape, strides, False, None, dtype)

    def names(self) -> list[str]:
        """Before it had pickles, OneFlow named each tensor's folder by its key."""
        return sorted(each.name for each in self._folder.iterdir() if (each / "out").exists())


class _Awaited:
    """OneFlow's pickle makes an empty tensor, and then gives it the name of its folder as its state."""


class _AwaitedParameter(_Awaited):
    pass


class _Tensors(pickle._Unpickler):
    stack: list[Any]
    memo: Any
    tensor: Callable[[Any], Tensor]
    awaited = 0

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "oneflow":
            return super().find_class(module, name)
        if name not in ("Tensor", "Parameter"):
            raise FormatError(f"it holds a {module}.{name}; save the state_dict() with OneFlow instead")
        return _Awaited if name == "Tensor" else _AwaitedParameter

    def _make(self) -> bool:
        if self.stack[-2] is not _Awaited and self.stack[-2] is not _AwaitedParameter:
            return False
        self.stack[-2:] = [self.stack[-2]()]
        self.awaited += 1
        return True

    def _build(self) -> bool:
        empty, state = self.stack[-2:]
        if not isinstance(empty, _Awaited):
            return False
        made = self.tensor(state["path"])
        if isinstance(empty, _AwaitedParameter):
            made = Parameter(made, made.is_floating_point())
        self.stack[-2:] = [made]
        self.awaited -= 1
        # A tied weight refers to this entry again.
        self.memo[next((key for key in reversed(self.memo) if self.memo[key] is empty), None)] = made
        return True


def _unpickler(base: Any) -> Any:
    def first(step: Callable[[Any], bool], opcode: bytes) -> dict[int, Any]:
        return {opcode[0]: lambda self: step(self) or base.dispatch[opcode[0]](self)}

    steps = base.dispatch | first(_Tensors._make, pickle.NEWOBJ) | first(_Tensors._build, pickle.BUILD)
    return type("Unpickler", (_Tensors,) if base is pickle._Unpickler else (_Tensors, base), {"dispatch": steps})


def load(reader: Reader, storage: Callable[[str, int, str], UntypedStorage], restricted: bool, **options: Any) -> Any:
    if not reader.has_pickle:
        return {name: reader.tensor(name, storage) for name in reader.names()}
    kind = _unpickler(unpickling.WeightsUnpickler if restricted else pickle._Unpickler)
    unpickler = kind(io.BytesIO(reader.read("data.pkl")), **options)
    unpickler.tensor = lambda name: reader.tensor(name, storage)
    whole = unpickler.load()
    if type(whole) is not dict or whole.get("protocol_version") != 1 or "data" not in whole or unpickler.awaited:
        raise FormatError("its pickle is not a whole one of OneFlow's protocol version 1")
    return whole["data"]
