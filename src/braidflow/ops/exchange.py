"""Tensors to and from Python data, NumPy and buffers."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from braidflow._native import Storage, new_tensor
from braidflow.core import devices, dtypes, strides
from braidflow.core.meta import Layout, TensorMeta, preserved_layout
from braidflow.ops import namespace, nested_data
from braidflow.ops.creation import defaults_from, new_layout
from braidflow.ops.registration import attach, method, public
from braidflow.ops.sparsity import check_strided
from braidflow.tensor import Tensor, layouts, memory, pinning
from braidflow.tensor.dispatch import is_recording

# DLPack's numbers for a GPU's own memory, and for managed memory.
DLPACK_CUDA = (2, 13)


@public(method=False)
def tensor(
    data: Any,
    *,
    dtype: dtypes.dtype | None = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A copy of the data, without history."""
    dtype = None if dtype is None else dtypes.checked(dtype)
    data = _shared_if_on_gpu(data)
    if isinstance(data, Tensor):
        result = data.detach().to(device=device, dtype=dtype, copy=True)
    elif isinstance(data, np.ndarray):
        result = _copy_of_array(data, dtype, device)
    else:
        array, dtype = nested_data.read(data, dtype)
        result = memory.from_array(array, new_layout(array.shape, dtype, device))
    if pin_memory and pinning.can_pin(result._layout):
        result = result.pin_memory()
    return result.requires_grad_() if requires_grad else result


def _shared_if_on_gpu(data: Any) -> Any:
    """Another library's array becomes a tensor if its DLPack device is CUDA."""
    is_foreign = not isinstance(data, Tensor) and hasattr(data, "__dlpack_device__")
    return namespace.from_dlpack(data) if is_foreign and data.__dlpack_device__()[0] in DLPACK_CUDA else data


def _copy_of_array(array: np.ndarray, dtype: dtypes.dtype | None, device: Any) -> Tensor:
    own = dtypes.from_numpy(array.dtype.newbyteorder("="))
    layout = new_layout(array.shape, dtype or own, device)
    if not array.flags.c_contiguous:
        layout = preserved_layout(Layout(layout.meta, tuple(abs(step) // own.itemsize for step in array.strides)))
    return memory.from_array(array, layout)


def _obstacle_to_sharing(array: np.ndarray) -> str | None:
    if not array.dtype.isnative:
        return "its byte order is not this machine's"
    if any(step < 0 for size, step in zip(array.shape, array.strides) if size > 1):
        return f"at least one of its strides {array.strides} is negative"
    if any(step % array.itemsize for size, step in zip(array.shape, array.strides) if size > 1):
        return f"its strides {array.strides} are not multiples of the element size, {array.itemsize} bytes"
    if array.size and array.ctypes.data % array.itemsize and array.flags.writeable:
        return f"its memory is not aligned to the element size, {array.itemsize} bytes"
    return None


def share_array(name: str, array: np.ndarray) -> Tensor:
    """A tensor on the array's own memory, or on a copy if that memory must not be written."""
    meta = TensorMeta(array.shape, dtypes.from_numpy(array.dtype.newbyteorder("=")))
    if obstacle := _obstacle_to_sharing(array):
        raise ValueError(f"{name}: a tensor cannot share this array: {obstacle}. Copy it with braidflow.tensor(array).")
    if not array.size:
        return memory.allocate(Layout(meta), name)
    if not array.flags.writeable:
        # Any tensor may be written to, and a write to a read-only mapping would end the process.
        warnings.warn(f"{name}: the given memory is not writable, so the tensor holds a copy of it", stacklevel=3)
        return _copy_of_array(array, None, devices.CPU)
    steps = tuple(abs(step) // array.itemsize for step in array.strides)
    size = strides.span(array.shape, steps) * array.itemsize
    return new_tensor(Storage.borrow(array.ctypes.data, size, array), Layout(meta, steps))


@public(method=False)
def from_numpy(array: np.ndarray) -> Tensor:
    """A tensor on the array's own memory. Ops on it complete before they return."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy: expected np.ndarray (got {type(array).__name__}); use braidflow.tensor()")
    return share_array("from_numpy", array)


@public(method=False)
def frombuffer(
    buffer: Any, *, dtype: dtypes.dtype, count: int = -1, offset: int = 0, requires_grad: bool = False
) -> Tensor:
    """A one-dimensional tensor on the memory of an object with the buffer protocol. `offset` is in bytes."""
    try:
        size = memoryview(buffer).nbytes
    except TypeError:
        raise ValueError(f"frombuffer: {type(buffer).__name__} does not implement the buffer protocol") from None
    if count == 0 or not 0 <= offset < size:
        raise ValueError(f"frombuffer: count {count} at offset {offset} selects nothing from a buffer of {size} bytes")
    array = np.frombuffer(buffer, dtypes.checked(dtype).numpy, count, offset)
    return share_array("frombuffer", array).requires_grad_(requires_grad)


@public(method=False)
def as_tensor(data: Any, dtype: dtypes.dtype | None = None, device: Any = None) -> Tensor:
    """The data as a tensor, which shares its memory and history where it can."""
    data = _shared_if_on_gpu(data)
    if isinstance(data, Tensor):
        return data.to(device=device, dtype=dtype)
    if isinstance(data, np.ndarray) and can_share(data):
        return from_numpy(data).to(device=devices.resolve(device, devices.defaults.stack[-1]), dtype=dtype)
    return tensor(data, dtype=dtype, device=device)


def can_share(array: np.ndarray) -> bool:
    return array.flags.writeable and array.itemsize > 0 and _obstacle_to_sharing(array) is None


def _new_tensor(self: Tensor, data: Any, *, layout: Any = None, **options: Any) -> Tensor:
    check_strided("new_tensor", layout)
    return tensor(data, **defaults_from(self, options))


attach("new_tensor", _new_tensor)


@method
def numpy(self: Tensor, *, force: bool = False) -> np.ndarray:
    """An array on the tensor's own memory. While it lives, ops on the tensor complete before they return.

    Of a global tensor it is a copy of the whole value, and every rank must call it.
    """
    if is_recording(self) and not force:
        raise RuntimeError("Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead.")
    if self.is_meta:
        raise TypeError("can't convert a meta tensor to NumPy: it holds no values")
    if self.device.is_accelerator and not force:
        raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() to copy it first.")
    if not self.is_cpu or self.is_global:
        return memory.array_view(self).copy()
    layouts.restore(self)
    return memory.array_view(self, write=True)


@method
def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    return np.array(numpy(self), dtype, copy=copy)


@method
def __array_wrap__(self: Tensor, array: Any, context: Any = None, return_scalar: bool = False) -> Tensor:
    """NumPy's functions give a tensor for a tensor; as in PyTorch, their booleans become bytes."""
    array = np.asarray(array)
    return as_tensor(array, dtypes.uint8 if array.dtype == np.bool_ else None, devices.CPU)
