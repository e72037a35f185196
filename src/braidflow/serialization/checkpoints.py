"""`save` and `load`."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import pickle
import pickletools
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from braidflow.core import devices, world
from braidflow.core.errors import OutOfMemoryError
from braidflow.ops.storages import STORAGE_TYPES, UntypedStorage, is_storage
from braidflow.serialization import archive, legacy, oneflow_format, ranks, unpickling, vocabulary
from braidflow.serialization.files import HEAD_BYTES, FileName, FormatError, is_legacy, is_special, replacing
from braidflow.serialization.locations import UnavailableDevice, destination
from braidflow.serialization.pickling import Pickler
from braidflow.serialization.safetensors_format import load_safetensors, save_safetensors
from braidflow.tensor import Tensor

File = FileName | IO[bytes]
Reader = archive.Reader | legacy.Reader | oneflow_format.Reader


def _check_arguments(name: str, f: Any, needs: str, pickle_module: Any) -> None:
    if not isinstance(f, str | os.PathLike) and (not hasattr(f, needs) or isinstance(f, io.TextIOBase)):
        raise AttributeError(f"{name}: expected a path or a binary file with {needs}(), but got {type(f).__name__}")
    if pickle_module not in (None, pickle):
        raise NotImplementedError(f"{name}: only Python's own pickle module is supported")


def _is_safetensors(path: FileName) -> bool:
    return os.fspath(path).endswith(".safetensors")


def save(
    obj: Any,
    f: File,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    *,
    global_dst_rank: int | None = None,
) -> None:
    """Saves in PyTorch's format, or as safetensors if the path ends in `.safetensors`.

    A path holds its old contents until the new ones are whole. A view is saved with all of its storage: clone it
    to save its elements alone. With `global_dst_rank` every rank must call it, and that one writes the file, with
    global tensors as whole, local ones.
    """
    world.refuse_if_imagined("save")
    prepare = functools.partial(_prepare, obj, f, pickle_module, pickle_protocol, _use_new_zipfile_serialization)
    if global_dst_rank is None:
        return prepare(ranks.refuse_global)()
    return ranks.save_on(global_dst_rank, prepare)


def _prepare(
    obj: Any, f: File, pickle_module: Any, pickle_protocol: int, zipped: bool, as_local: Callable[[Tensor], Tensor]
) -> Callable[[], None]:
    """Finds the tensors. The result reads their values and writes the file."""
    if isinstance(f, str | os.PathLike) and _is_safetensors(f):
        _check_arguments("save", f, "write", pickle_module)
        if isinstance(obj, Mapping):
            obj = {name: as_local(each) if isinstance(each, Tensor) else each for name, each in obj.items()}
        return functools.partial(save_safetensors, obj, f)
    if pickle_protocol in (0, 1):
        raise ValueError(f"save: the format needs pickle_protocol 2 or later, not {pickle_protocol}")
    pickled = io.BytesIO()
    pickler = Pickler(pickled, pickle_protocol, as_local, zipped)
    pickler.dump(obj)
    return functools.partial(_write, f, pickle_module, pickled, pickler, zipped)


def _write(f: File, pickle_module: Any, pickled: io.BytesIO, pickler: Pickler, zipped: bool) -> None:
    _check_arguments("save", f, "write", pickle_module)
    records = itertools.chain(
        [("data.pkl", pickled.getvalue()), ("byteorder", b"little"), ("version", b"3\n")],
        ((f"data/{key}", storage._array().data) for storage, (key, _) in pickler.storages.items()),
    )
    with contextlib.ExitStack() as stack:
        if isinstance(f, str | os.PathLike):
            f = stack.enter_context(open(f if is_special(f) else stack.enter_context(replacing(f)), "wb"))
        return archive.write(f, records) if zipped else legacy.write(f, pickled.getvalue(), pickler.storages)


def _reader(file: IO[bytes], name: str) -> Reader:
    start, head = file.tell(), file.read(HEAD_BYTES)
    file.seek(start)
    return legacy.Reader(file, name) if is_legacy(head) else archive.Reader(file, name)


@contextlib.contextmanager
def _opened(f: File) -> Iterator[Reader]:
    if not isinstance(f, str | os.PathLike):
        yield _reader(f, str(getattr(f, "name", "the given file")))
    elif os.path.isdir(f):
        yield oneflow_format.Reader(f)
    else:
        with open(f, "rb") as file:
            yield _reader(file, os.fspath(f))


class _Storages:
    """Reads each storage when the pickle first refers to it."""

    def __init__(self, reader: Reader, map_location: Any) -> None:
        self.reader, self.map_location = reader, map_location
        self.loaded: dict[str, UntypedStorage] = {}

    def __call__(self, reference: Any) -> Any:
        if type(reference) is not tuple:
            raise FormatError(f"a storage is described by {vocabulary.shown(reference)}")
        # The older format keeps a module's class with its source, and lets a storage be a part of another.
        if reference[0] == "module":
            return reference[1]
        _, cls, key, saved_on, count, *part = reference
        if any(each is not None for each in part):
            raise FormatError("a storage is a view of another; save the file again with PyTorch 1.0 or later")
        kinds = type(key), type(saved_on), type(count)
        if cls not in (UntypedStorage, *STORAGE_TYPES.values()) or kinds != (str, str, int):
            raise FormatError("a storage is not described by a type, a key, a device and a size")
        record = f"data/{key}"
        size = self.reader.size_of(record)
        if count * cls.dtype.itemsize != size:
            raise FormatError(f"{record} has {size} bytes, which is not {count} elements of {cls.dtype}")
        storage = self.once(record, size, saved_on)
        return storage if cls is UntypedStorage else cls(wrap_storage=storage)

    def once(self, record: str, size: int, saved_on: str) -> UntypedStorage:
        if record not in self.loaded:
            self.loaded[record] = self._read(record, size, saved_on)
        return self.loaded[record]

    def _read(self, record: str, size: int, saved_on: str) -> UntypedStorage:
        by_function = callable(self.map_location)
        place = devices.CPU if by_function else destination(self.map_location, saved_on)
        if place is devices.META:
            return UntypedStorage(size, device=place)
        storage = UntypedStorage(size, device=devices.CPU)
        self.reader.read_into(record, storage._array(write=True))
        if by_function:
            moved = self.map_location(storage, saved_on)
            if is_storage(moved):
                return moved.untyped()
            place = destination(None, saved_on)
        return storage.to(device=place) if place.is_accelerator else storage


def load(
    f: File,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = True,
    mmap: bool | None = None,
    global_src_rank: int | None = None,
    **pickle_load_args: Any,
) -> Any:
    """Loads a file of `save` or PyTorch, or a folder of OneFlow. A damaged or foreign file raises `FormatError`.

    No code from the file runs unless `weights_only` is False, which is for trusted files alone. `mmap` is a hint
    that is not taken: every byte is read, to be checked. With `global_src_rank` every rank must call it, and that
    one reads the file: all get the same object, whose tensors are global and live on that rank.
    """
    if global_src_rank is not None:
        read = functools.partial(load, f, map_location, pickle_module, weights_only=weights_only, **pickle_load_args)
        return ranks.load_on(global_src_rank, read)
    _check_arguments("load", f, "seek", pickle_module)
    if isinstance(f, str | os.PathLike) and _is_safetensors(f):
        return load_safetensors(f, destination(None if callable(map_location) else map_location, "cpu"))
    restricted = weights_only is None or weights_only
    with _opened(f) as reader:
        storages, options = _Storages(reader, map_location), {"encoding": "utf-8", **pickle_load_args}
        try:
            if isinstance(reader, oneflow_format.Reader):
                return oneflow_format.load(reader, storages.once, restricted, **options)
            kind = unpickling.WeightsUnpickler if restricted else unpickling.Unpickler
            unpickler: Any = kind(io.BytesIO(reader.read("data.pkl")), **options)
            unpickler.persistent_load = storages
            return unpickler.load()
        except (UnavailableDevice, OutOfMemoryError, OSError):
            raise
        except Exception as error:
            # A restricted pickle runs only our code, so whatever goes wrong is the file's doing.
            if not restricted and not isinstance(error, pickle.UnpicklingError):
                raise
            cause = error if isinstance(error, FormatError) else f"its pickle is malformed ({error!r})"
            raise FormatError(f"cannot load {reader.name}: {cause}") from error


def get_unsafe_globals_in_checkpoint(f: File) -> list[str]:
    """The names that `load` would refuse, found without running the pickle."""
    with _opened(f) as reader:
        try:
            steps = list(pickletools.genops(reader.read("data.pkl")))
        except (ValueError, OverflowError) as error:
            raise FormatError(f"{reader.name} is damaged: its pickle is malformed ({error})") from error
    if any(opcode.name == "STACK_GLOBAL" for opcode, _, _ in steps):
        raise FormatError(f"{reader.name} uses pickle protocol 4 or later, whose names are known only by running it")
    names = {unpickling.full_name(*str(text).split(" ", 1)) for opcode, text, _ in steps if opcode.name == "GLOBAL"}
    return sorted(name for name in names if unpickling.allowed(name) is None)
