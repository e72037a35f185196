"""In-place changes of which memory a tensor shows, and in what shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from braidflow.core import shapes, strides
from braidflow.core.strides import memory_format as MemoryFormat
from braidflow.ops.creation import new_layout, strided_layout
from braidflow.ops.registration import method
from braidflow.ops.storages import UntypedStorage, is_storage, require_local, storage_of, untyped_storage
from braidflow.tensor import Tensor, layouts, memory
from braidflow.tensor.dispatch import is_recording


def _show(name: str, tensor: Tensor, storage: UntypedStorage, offset: int, size: Any, stride: Any) -> Tensor:
    """Points the tensor at the storage, which grows if it is too small."""
    span = strided_layout(name, size, stride, tensor.dtype, storage.device).span
    if span and offset >= 0 and (offset + span) * tensor.itemsize > storage.nbytes():
        storage.resize_((offset + span) * tensor.itemsize)
    return _become(tensor, storage._view(tensor.dtype, offset, size, stride))


def _become(tensor: Tensor, source: Tensor) -> Tensor:
    tensor.data = source
    memory.version_counter(tensor)[0] += 1
    return tensor


@method
def set_(
    self: Tensor,
    source: Any = None,
    storage_offset: int = 0,
    size: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
) -> Tensor:
    """Makes this tensor show the memory of a storage or of another tensor; without a source, it becomes empty."""
    if is_recording(self, source):
        raise RuntimeError("set_: a tensor that requires grad cannot change its memory; call it under no_grad()")
    source = self.new_empty(0) if source is None else source
    if not isinstance(source, Tensor) and not is_storage(source):
        raise TypeError(f"set_: the source must be a Tensor or a storage, not {type(source).__name__}")
    if not isinstance(source, Tensor) or size is not None:
        require_local("set_", self)
    if source.device is not self.device or not (isinstance(source, UntypedStorage) or source.dtype is self.dtype):
        raise RuntimeError(
            f"set_: a {self.dtype} tensor on {self.device} cannot take {source.dtype} memory on {source.device}"
        )
    if isinstance(source, Tensor):
        if size is None:
            return _become(self, source)
        source, storage_offset = untyped_storage(source), source.storage_offset() + storage_offset
    shape = (source.nbytes() // self.itemsize,) if size is None else shapes.integers(size)
    return _show("set_", self, source.untyped(), storage_offset, shape, stride or strides.dense(shape))


@method
def resize_(self: Tensor, *sizes: Any, memory_format: MemoryFormat | None = None) -> Tensor:
    """Reads the storage afresh in this shape, whatever the old strides were. Added elements are undefined."""
    layout = new_layout(sizes, self.dtype, self.device, memory_format)
    if layout.meta.shape == self.shape and memory_format is None:
        return self
    if self.requires_grad:
        raise RuntimeError("cannot resize variables that require grad")
    require_local("resize_", self)
    layouts.restore(self)
    return _show("resize_", self, storage_of(self), self.storage_offset(), layout.meta.shape, layout.strides)


@method
def resize_as_(self: Tensor, the_template: Tensor, memory_format: MemoryFormat | None = None) -> Tensor:
    return resize_(self, the_template.shape, memory_format=memory_format)


@method
def is_set_to(self: Tensor, tensor: Tensor) -> bool:
    """Whether both show the same memory in the same way."""
    places = [(each._storage, each.storage_offset(), each.shape, each.stride()) for each in (self, tensor)]
    return self._storage is not None and places[0] == places[1]
