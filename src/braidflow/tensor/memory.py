"""Tensors and their storage: new ones, aliases, and NumPy's view of the same bytes."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from braidflow._native import Storage, new_tensor
from braidflow.backends.drivers import driver_of
from braidflow.core import dtypes
from braidflow.core.devices import CPU, META
from braidflow.core.meta import Layout, contiguous_layout
from braidflow.sharding import views
from braidflow.tensor import crossings, shards
from braidflow.tensor.state import state

if TYPE_CHECKING:
    from braidflow.tensor.tensor import Tensor


class Aliases:
    """The tensors that share a storage whose layout is private, so that restoring it can move them all."""

    __slots__ = ("whole", "references", "capacity")

    def __init__(self, first: Tensor) -> None:
        self.whole = first._layout
        self.references = [weakref.ref(first)]
        self.capacity = 16

    def add(self, tensor: Tensor) -> None:
        self.references.append(weakref.ref(tensor))
        if len(self.references) > self.capacity:
            self.references = [reference for reference in self.references if reference() is not None]
            self.capacity = 16 + 2 * len(self.references)


def allocate(layout: Layout, op: str = "empty") -> Tensor:
    """A tensor with undefined values."""
    if layout.meta.device is META:
        return new_tensor(None, layout)
    if state.tracer is not None:
        return state.tracer.allocate(layout)
    if layout.meta.device.sbp is not None:
        return shards.allocate(layout, op)
    if layout.meta.device is not CPU:
        return new_tensor(
            driver_of(layout.meta.device).allocate(layout.span * layout.meta.dtype.itemsize, op, layout), layout
        )
    return new_tensor(Storage.allocate(layout.span * layout.meta.dtype.itemsize, op, layout), layout)


def version_counter(tensor: Tensor) -> list[int]:
    """The cell that counts in-place changes, shared by a tensor's views. Most tensors never need one."""
    if tensor._counter is None:
        tensor._counter = [0]
    return tensor._counter


def _register(source: Tensor, sharer: Tensor) -> None:
    storage = source._storage
    if storage is None:
        return
    if storage.aliases is None and source._layout.private:
        storage.aliases = Aliases(source)
    if storage.aliases is not None:
        storage.aliases.add(sharer)


def alias(source: Tensor, layout: Layout | None = None, shift: int = 0, logical_shift: int = 0) -> Tensor:
    """A tensor without history on the same storage, with the same version counter."""
    if state.tracer is not None:
        source = state.tracer.stand_in(source)
    if layout is not None and layout.meta.device.sbp is not None:
        layout = views.framed(source._storage.whole, layout, source._offset + shift)
    result = new_tensor(
        source._storage, layout or source._layout, source._offset + shift, source._logical_offset + logical_shift
    )
    result._counter = source._counter or version_counter(source)
    _register(source, result)
    return result


def rebind(tensor: Tensor, source: Tensor) -> None:
    """Makes `tensor` show the memory of `source`. Its history and version counter stay."""
    if state.tracer is not None:
        source = state.tracer.rebinding(tensor, source)
    _register(source, tensor)
    tensor._storage, tensor._layout = source._storage, source._layout
    tensor._offset, tensor._logical_offset = source._offset, source._logical_offset


def array_view(tensor: Tensor, write: bool = False) -> np.ndarray:
    """The tensor's memory in its physical layout, once queued work allows reading it, or writing.

    While the array lives, the storage counts as shared and ops on it complete before they return.
    """
    if state.tracer is not None and tensor._storage is not None:
        return state.tracer.read(tensor, write)
    storage, layout, offset = tensor._storage, tensor._layout, tensor._offset
    if storage is None:
        raise NotImplementedError("Cannot copy out of meta tensor; no data! Use to_empty() to give it storage")
    if layout.meta.device is not CPU and not write:
        return shards.whole_array(tensor) if layout.meta.device.sbp else array_view(crossings.downloaded(tensor))
    storage.wait(write)
    return _array(storage, layout, offset, storage.bytes)


def later_array(tensor: Tensor) -> Callable[[], np.ndarray]:
    """For a host instruction that lists the tensor's storage: it gives the memory that the tensor has now."""
    storage = tensor._storage

    def memory() -> Any:
        # `bytes()` would count as sharing, and ops that are queued meanwhile would wait for the whole queue.
        block: Any = (ctypes.c_char * storage.nbytes).from_address(storage.address)
        block.owner = storage
        return block

    return functools.partial(_array, storage, tensor._layout, tensor._offset, memory)


def _array(storage: Storage, layout: Layout, offset: int, memory: Callable[[], Any]) -> np.ndarray:
    element = layout.meta.dtype
    if layout.span == 0:
        return np.empty(layout.meta.shape, element.numpy)
    # NumPy skips its own check when the buffer is empty.
    if offset < 0 or (offset + layout.span) * element.itemsize > storage.nbytes:
        raise RuntimeError(f"a tensor with {layout} reaches outside its storage of {storage.nbytes} bytes")
    strides = [stride * element.itemsize for stride in layout.physical]
    return np.ndarray(layout.meta.shape, element.numpy, memory(), offset * element.itemsize, strides)


def from_array(array: np.ndarray, layout: Layout | None = None, op: str = "tensor") -> Tensor:
    """A copy of the array: contiguous and of its dtype, unless a layout says otherwise."""
    if state.tracer is not None:
        return state.tracer.constant(array, layout, op)
    if layout is not None and layout.meta.device.sbp is not None:
        return shards.from_array(array, layout, op)
    if layout is not None and layout.meta.device.is_accelerator:
        return crossings.uploaded(from_array(array, crossings.on(layout, CPU), op), layout.meta.device)
    result = allocate(layout or contiguous_layout(array.shape, dtypes.from_numpy(array.dtype), CPU), op)
    if result._storage is not None:
        with np.errstate(all="ignore"):
            np.copyto(array_view(result, write=True), array, casting="unsafe")
    return result
