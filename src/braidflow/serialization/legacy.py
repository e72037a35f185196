"""PyTorch's format before version 1.6: five pickles, then each storage as a count of elements and their bytes."""

from __future__ import annotations

import os
import pickle
from collections.abc import Mapping
from typing import IO, Any, ClassVar

import numpy as np

from braidflow.core import dtypes
from braidflow.ops.storages import UntypedStorage
from braidflow.serialization import vocabulary
from braidflow.serialization.bounded import BoundedUnpickler
from braidflow.serialization.files import LEGACY_MARK, FormatError, fill

_VERSION = 1001
_COUNT_BYTES = 8
_MACHINE = {"protocol_version": _VERSION, "little_endian": True, "type_sizes": {"short": 2, "int": 4, "long": 4}}


def write(file: IO[bytes], pickled: bytes, storages: Mapping[UntypedStorage, tuple[str, dtypes.dtype | None]]) -> None:
    for each in (LEGACY_MARK, _VERSION, _MACHINE):
        pickle.dump(each, file, 2)
    file.write(pickled)
    pickle.dump([key for key, _ in storages.values()], file, 2)
    for storage, (_, dtype) in storages.items():
        file.write((storage.nbytes() // (dtype or dtypes.uint8).itemsize).to_bytes(_COUNT_BYTES, "little"))
        file.write(storage._array().data)


class _Bounded:
    """A file allocates what it is asked for before it finds that it has less."""

    def __init__(self, file: IO[bytes]) -> None:
        start = file.tell()
        self.file, self.readline, self.tell, self.end = file, file.readline, file.tell, file.seek(0, os.SEEK_END)
        file.seek(start)

    def read(self, count: int) -> bytes:
        if not 0 <= count <= self.end - self.file.tell():
            raise EOFError("the file ends too soon")
        return self.file.read(count)


class _Inert:
    """Takes the place of whatever a pickle names, and does nothing."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> _Inert:
        return self

    __setstate__ = __setitem__ = extend = add = __call__


class _Survey(BoundedUnpickler):
    """Only the pickle tells how large each storage's elements are, and so where the storages lie."""

    read: Any
    append: Any

    def __init__(self, file: Any, item_sizes: dict[str, int]) -> None:
        super().__init__(file, encoding="latin1")
        self.item_sizes = item_sizes

    def find_class(self, module: str, name: str) -> Any:
        return type("Inert", (_Inert,), {"named": f"{module}.{name}"})

    def get_extension(self, code: int) -> None:
        self.append(_Inert)

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "storage":
            if reference[1].named not in vocabulary.MEANINGS:
                raise ValueError(f"{reference[1].named} is not a supported storage")
            self.check_keys([reference[2]])
            self.item_sizes.setdefault(reference[2], vocabulary.MEANINGS[reference[1].named].dtype.itemsize)
        return _Inert

    def _load_bytearray(self) -> None:
        self.append(self.read(int.from_bytes(self.read(8), "little")))

    dispatch: ClassVar[Any] = {**BoundedUnpickler.dispatch, pickle.BYTEARRAY8[0]: _load_bytearray}


_Survey.guard(lambda self: self.spend(len(self.stack[-1])), pickle.REDUCE, pickle.NEWOBJ)


class Reader:
    """Finds every storage within the file before any is allocated. The format has no checksum."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name, self._file = name, file
        self._places: dict[str, tuple[int, int]] = {}
        try:
            self._survey(_Bounded(file))
        except OSError:
            raise
        except Exception as error:
            raise FormatError(f"{name} is truncated, damaged or unsupported: {error!r}") from error
        self._end = file.tell()

    def _survey(self, source: _Bounded) -> None:
        item_sizes: dict[str, int] = {}
        mark, version, machine = (_Survey(source, item_sizes).load() for _ in range(3))
        if (mark, version) != (LEGACY_MARK, _VERSION) or not machine["little_endian"]:
            raise ValueError(f"it is not version {_VERSION} of the format, from a little-endian machine")
        start = self._file.tell()
        _Survey(source, item_sizes).load()
        self._places["data.pkl"] = start, self._file.tell() - start
        for key in _Survey(source, item_sizes).load():
            if type(key) is not str or key not in item_sizes:
                raise ValueError(f"it lists a storage that no tensor uses: {vocabulary.shown(key)}")
            size = int.from_bytes(source.read(_COUNT_BYTES), "little") * item_sizes[key]
            if size > source.end - self._file.tell():
                raise EOFError(f"the file ends within a storage of {size} bytes")
            self._places[f"data/{key}"] = self._file.tell(), size
            self._file.seek(size, os.SEEK_CUR)

    def size_of(self, record: str) -> int:
        if record not in self._places:
            raise FormatError(f"{self.name} is damaged: its record {record} is missing")
        return self._places[record][1]

    def read(self, record: str) -> bytes:
        contents = np.empty(self.size_of(record), np.uint8)
        self.read_into(record, contents)
        return contents.tobytes()

    def read_into(self, record: str, destination: np.ndarray) -> None:
        self._file.seek(self._places[record][0])
        fill(destination, self._file)
        # Another checkpoint may follow in the same stream.
        self._file.seek(self._end)
