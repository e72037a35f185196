"""The memory beneath tensors, as users see it."""

from __future__ import annotations

import gc
import mmap
import operator
import os
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from braidflow._native import Handle, Storage, new_tensor, owns_storage
from braidflow.backends.cuda import presence
from braidflow.backends.gpu.driver import DeviceStorage
from braidflow.core import devices, dtypes
from braidflow.core.meta import Layout, contiguous_layout
from braidflow.ops.copying import COPY
from braidflow.ops.creation import strided_layout
from braidflow.ops.exchange import tensor
from braidflow.ops.registration import export, method, public
from braidflow.tensor import Tensor, apply, layouts, memory

# One object for each native storage, by its id: pickles and copies find shared memory by identity.
_wrappers: weakref.WeakValueDictionary[int, UntypedStorage] = weakref.WeakValueDictionary()
_between_processes: weakref.WeakSet[Storage] = weakref.WeakSet()


class _Elements:
    """What typed and untyped storages have in common: a flat run of elements."""

    dtype: dtypes.dtype

    def untyped(self) -> UntypedStorage:
        raise NotImplementedError

    def _flat(self) -> Tensor:
        return self.untyped()._view(self.dtype, 0, (len(self),), (1,))

    def __len__(self) -> int:
        return self.nbytes() // self.dtype.itemsize

    def size(self) -> int:
        return len(self)

    def nbytes(self) -> int:
        return self.untyped()._size

    def element_size(self) -> int:
        return self.dtype.itemsize

    @property
    def device(self) -> devices.device:
        native = self.untyped()._native
        return devices.META if native is None else _device_of(native)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def is_pinned(self) -> bool:
        return self._flat().is_pinned()

    def data_ptr(self) -> int:
        return data_ptr(self._flat())

    def __getitem__(self, index: Any) -> Any:
        return self._flat().select(0, index).item()

    def __setitem__(self, index: Any, value: Any) -> None:
        self._flat()[index] = value

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    def tolist(self) -> list[Any]:
        return self._flat().tolist()

    def fill_(self, value: float) -> Any:
        self._flat().fill_(value)
        return self

    def copy_(self, source: _Elements, non_blocking: bool = False) -> Any:
        if len(source) != len(self):
            raise RuntimeError(f"copy_: the storages' sizes differ: {len(self)} and {len(source)}")
        self._flat().copy_(source._flat(), non_blocking)
        return self

    def resize_(self, size: int) -> Any:
        """Keeps the bytes that fit. Every tensor on this storage follows it."""
        whole, wanted = self.untyped(), operator.index(size) * self.dtype.itemsize
        if whole._native is None:
            whole._size = wanted
        elif wanted != whole._size:
            if whole._native.shared:
                raise RuntimeError("Trying to resize storage that is not resizable: another library or process has it")
            whole._move_to(UntypedStorage(wanted, device=self.device)._native)
        return self

    def is_shared(self) -> bool:
        return self.untyped()._native in _between_processes

    def share_memory_(self) -> Any:
        """Moves the bytes to memory that forked children share. Every tensor on this storage follows it."""
        if self.device is devices.CPU and not self.is_shared():
            self.untyped()._move_to(_shared_memory(self.nbytes()))
        return self

    def __repr__(self) -> str:
        return f"<braidflow.{type(self).__name__} of size {len(self)} on {self.device}>"


class UntypedStorage(_Elements):
    """The bytes that a tensor and its views share."""

    dtype = dtypes.uint8
    _native: Any
    _size: int
    # The layout of the whole, while the bytes are in a private order. Users never get hold of such a storage.
    _private: Layout | None = None

    def __new__(cls, contents: Any = 0, *, device: Any = None) -> UntypedStorage:
        """`contents` is a count of bytes, which are left undefined, or a sequence of them."""
        place = devices.resolve(device)
        if isinstance(contents, int | np.integer):
            return storage_of(memory.allocate(contiguous_layout((int(contents),), dtypes.uint8, place), "storage"))
        return storage_of(tensor(list(contents), dtype=dtypes.uint8, device=place))

    @staticmethod
    def from_file(filename: str | os.PathLike[str], shared: bool = False, nbytes: int = 0) -> UntypedStorage:
        """Maps a file's first `nbytes`. With `shared`, writes reach the file, which is created or grown to fit."""
        with open(filename, "a+b" if shared else "rb") as file:
            present = os.fstat(file.fileno()).st_size
            if present < nbytes and not shared:
                raise RuntimeError(f"from_file: {filename} has {present} bytes, fewer than the {nbytes} asked for")
            if present < nbytes:
                file.truncate(nbytes)
            if nbytes == 0:
                return UntypedStorage()
            mapping = mmap.mmap(file.fileno(), nbytes, access=mmap.ACCESS_WRITE if shared else mmap.ACCESS_COPY)
        native = _borrowed(mapping, nbytes)
        if shared:
            _between_processes.add(native)
        return _wrapper(native, nbytes)

    def untyped(self) -> UntypedStorage:
        return self

    def __getitem__(self, index: Any) -> Any:
        """A slice shares these bytes. It is how the safetensors library reads a mapped file."""
        if not isinstance(index, slice):
            return super().__getitem__(index)
        start, stop, step = index.indices(self._size)
        if step != 1:
            raise RuntimeError(f"Trying to slice with a step of {step}, but only a step of 1 is supported")
        if self._native is None or stop <= start:
            return UntypedStorage(max(stop - start, 0), device=self.device)
        if self.device is not devices.CPU:
            raise NotImplementedError(f"a storage on {self.device} cannot be sliced; call cpu() on it first")
        # While the array lives, ops on either storage complete at once, which keeps them in order.
        array = self._array(write=True)[start:stop]
        return _wrapper(Storage.borrow(array.ctypes.data, array.size, array), array.size)

    def clone(self) -> UntypedStorage:
        return storage_of(self._ordered() if self._private else self._flat().clone())

    def to(self, *, device: Any, non_blocking: bool = False) -> UntypedStorage:
        return storage_of(self._flat().to(device, non_blocking=non_blocking))

    def cpu(self) -> UntypedStorage:
        return self.to(device=devices.CPU)

    def cuda(self, device: Any = None, non_blocking: bool = False) -> UntypedStorage:
        return self.to(device=presence.place_of(device), non_blocking=non_blocking)

    def _view(self, dtype: dtypes.dtype, offset: int, size: Any, stride: Any) -> Tensor:
        """A tensor on these bytes, which must hold all of it."""
        layout, offset = strided_layout("storage", size, stride, dtype, self.device), operator.index(offset)
        needed = (offset + layout.span) * dtype.itemsize
        if offset < 0 or needed >= 2**63 or (layout.span and needed > self._size):
            raise RuntimeError(f"a tensor with {layout} at offset {offset} is outside a storage of {self._size} bytes")
        if layout.span and self.device is devices.CPU and self._native.address % dtype.itemsize:
            raise RuntimeError(f"the storage's memory is not aligned for {dtype}; clone() it first")
        return new_tensor(self._native, layout, offset, offset)

    def _ordered(self) -> Tensor:
        """A tensor whose storage has these bytes in logical order: a copy, if theirs is private."""
        if self._private is None:
            return self._flat()
        ordered = Layout(self._private.meta, self._private.strides)
        return apply(COPY, (new_tensor(self._native, self._private),), (ordered,))

    def _array(self, write: bool = False) -> np.ndarray:
        """The bytes in logical order. Drop the array soon: while it lives, ops on them run synchronously."""
        return memory.array_view(storage_of(self._ordered())._flat(), write)

    def _move_to(self, target: Storage) -> None:
        _copy_bytes(self._native, target)
        # Storages keep no list of their tensors, since that would slow every view down; the collector knows them.
        for holder in gc.get_referrers(self._native):
            if isinstance(holder, Handle):
                holder._storage = target
        del _wrappers[id(self._native)]
        self._native, self._size, target.pinned = target, target.nbytes, True
        _wrappers[id(target)] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> UntypedStorage:
        return self.clone()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._native is None:
            return _meta_storage, (self._size,)
        place = () if self.device is devices.CPU else (str(self.device),)
        return _storage_from_bytes, (self._array().tobytes(), *place)


def _device_of(native: Any) -> devices.device:
    return native.driver.device if hasattr(native, "driver") else devices.CPU


def _meta_storage(size: int) -> UntypedStorage:
    return _wrapper(None, size)


def _storage_from_bytes(contents: bytes, device: str = "cpu") -> UntypedStorage:
    layout = contiguous_layout((len(contents),), dtypes.uint8, devices.resolve(device))
    return storage_of(memory.from_array(np.frombuffer(contents, np.uint8), layout))


def _wrapper(native: Storage | None, size: int) -> UntypedStorage:
    fresh = object.__new__(UntypedStorage)
    fresh._native, fresh._size = native, size
    return fresh if native is None else _wrappers.setdefault(id(native), fresh)


def storage_of(tensor: Tensor) -> UntypedStorage:
    """The tensor's storage, for reading and copying: its layout is neither restored nor pinned."""
    native, layout = tensor._storage, tensor._layout
    if native is None:
        return _meta_storage((tensor._logical_offset + layout.span) * tensor.itemsize)
    result = _wrapper(native, native.nbytes)
    if native.aliases is not None or layout.private:
        result._private = layout if native.aliases is None else native.aliases.whole
    return result


def _borrowed(mapping: mmap.mmap, size: int) -> Storage:
    array = np.frombuffer(mapping, np.uint8)
    return Storage.borrow(array.ctypes.data, size, array)


def _shared_memory(size: int) -> Storage:
    native = _borrowed(mmap.mmap(-1, size or 1), size)
    _between_processes.add(native)
    return native


def _copy_bytes(source: Storage, target: Storage) -> None:
    place = _device_of(source)
    layout = contiguous_layout((min(source.nbytes, target.nbytes),), dtypes.uint8, place)
    if place is devices.CPU:
        memory.array_view(new_tensor(target, layout), write=True)[:] = memory.array_view(new_tensor(source, layout))
    else:
        new_tensor(target, layout).copy_(new_tensor(source, layout))


class TypedStorage(_Elements):
    """An untyped storage, seen as elements of one dtype."""

    def __init__(
        self, contents: Any = 0, *, wrap_storage: UntypedStorage | None = None, dtype: Any = None, device: Any = None
    ) -> None:
        self.dtype = dtypes.checked(dtype or getattr(self, "dtype", dtypes.get_default_dtype()))
        if wrap_storage is None and isinstance(contents, int):
            wrap_storage = UntypedStorage(contents * self.dtype.itemsize, device=device)
        elif wrap_storage is None:
            wrap_storage = untyped_storage(tensor(contents, dtype=self.dtype, device=devices.resolve(device)))
        self._untyped = wrap_storage

    def untyped(self) -> UntypedStorage:
        return self._untyped

    def clone(self) -> TypedStorage:
        return type(self)(wrap_storage=self._untyped.clone(), dtype=self.dtype)


STORAGE_TYPES: dict[dtypes.dtype, type[TypedStorage]] = {}


def _storage_type(name: str, dtype: dtypes.dtype) -> Any:
    STORAGE_TYPES[dtype] = type(name, (TypedStorage,), {"dtype": dtype})
    return STORAGE_TYPES[dtype]


ComplexFloatStorage = _storage_type("ComplexFloatStorage", dtypes.complex64)
ComplexDoubleStorage = _storage_type("ComplexDoubleStorage", dtypes.complex128)
BoolStorage = _storage_type("BoolStorage", dtypes.bool)
ByteStorage = _storage_type("ByteStorage", dtypes.uint8)
CharStorage = _storage_type("CharStorage", dtypes.int8)
ShortStorage = _storage_type("ShortStorage", dtypes.int16)
IntStorage = _storage_type("IntStorage", dtypes.int32)
LongStorage = _storage_type("LongStorage", dtypes.int64)
HalfStorage = _storage_type("HalfStorage", dtypes.float16)
BFloat16Storage = _storage_type("BFloat16Storage", dtypes.bfloat16)
FloatStorage = _storage_type("FloatStorage", dtypes.float32)
DoubleStorage = _storage_type("DoubleStorage", dtypes.float64)
for _class in (UntypedStorage, TypedStorage, *STORAGE_TYPES.values()):
    export(_class.__name__, _class)


@public(method=False)
def is_storage(obj: Any) -> bool:
    return isinstance(obj, _Elements)


def require_local(name: str, tensor: Tensor, error: type[Exception] = RuntimeError) -> None:
    if tensor.is_global:
        raise error(
            f"{name}: a global tensor ({tensor._layout.meta}) has no single block of memory; "
            "use to_local() for this rank's piece, or numpy() for a copy of the whole"
        )


def expose(name: str, tensor: Tensor) -> None:
    """From now on the tensor's memory stays where it is, in the order that its strides describe."""
    require_local(name, tensor)
    layouts.restore(tensor)
    if tensor._storage is not None:
        tensor._storage.pinned = True


@method
def untyped_storage(self: Tensor) -> UntypedStorage:
    expose("storage", self)
    return storage_of(self)


@method
def storage(self: Tensor) -> TypedStorage:
    return STORAGE_TYPES.get(self.dtype, TypedStorage)(wrap_storage=untyped_storage(self), dtype=self.dtype)


@method
def data_ptr(self: Tensor) -> int:
    """The first element's address, once queued work is done with the memory. Later ops are queued as usual.

    It does not wait for a GPU: use the address on `cuda.current_stream()`.
    """
    if self.is_meta or not self.numel():
        return 0
    expose("data_ptr", self)
    if self.is_cuda and isinstance(self._storage, DeviceStorage):
        self._storage.settle(True)
        return self._storage.buffer.address + self._offset * self.itemsize
    self._storage.wait(True)
    return self._storage.address + self._offset * self.itemsize


@method
def is_shared(self: Tensor) -> bool:
    return self.is_local and self._storage in _between_processes


@method
def share_memory_(self: Tensor) -> Tensor:
    require_local("share_memory_", self)
    if self.device.is_accelerator:
        return self
    layouts.restore(self)
    if owns_storage(self):
        target = _shared_memory(self._storage.nbytes)
        _copy_bytes(self._storage, target)
        self._storage = target
    else:
        untyped_storage(self).share_memory_()
    return self
