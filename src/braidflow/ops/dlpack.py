"""Memory shared with any array library, through DLPack."""

from __future__ import annotations

import ctypes
import types
from typing import Any

import numpy as np

from braidflow import _native
from braidflow.backends.cuda import presence
from braidflow.backends.drivers import BACKENDS
from braidflow.core import devices, dtypes
from braidflow.core.meta import Layout, TensorMeta
from braidflow.ops.exchange import DLPACK_CUDA, as_tensor, can_share, frombuffer, share_array, tensor
from braidflow.ops.registration import attach, method, public
from braidflow.ops.storages import TypedStorage, expose, is_storage, require_local
from braidflow.tensor import Tensor, memory
from braidflow.tensor.state import state

# DLPack's numbers for the CPU, and for each dtype's kind with its width in bits.
_CPU = (1, 0)
_CODES = {
    dtype: (
        4 if dtype is dtypes.bfloat16 else {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}[dtype.numpy.kind],
        8 * dtype.itemsize,
    )
    for dtype in dtypes.BY_NAME.values()
}
# Where a capsule's two numbers for the device lie, by the capsule's name.
_DEVICE_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


@method
def __dlpack_device__(self: Tensor) -> tuple[int, int]:
    if self.is_meta:
        raise ValueError("DLPack has no meta device")
    return _CPU if self.is_cpu else (BACKENDS[self.device.type].dlpack_type, self.get_device())


def _expose_on_gpu(name: str, tensor: Tensor) -> None:
    if state.tracer is not None:
        state.tracer.refuse(f"exports a tensor through {name}", "do that outside it")
    if tensor.is_sparse:
        raise BufferError(f"{name}: a sparse tensor cannot be exported; use to_dense() first")
    expose(name, tensor)
    tensor._storage.settle(True)


def _exported_from_gpu(tensor: Tensor, stream: Any, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    if dl_device is not None and tuple(dl_device) != __dlpack_device__(tensor):
        if tuple(dl_device) != _CPU or copy is False:
            raise BufferError(f"__dlpack__: cannot export from {tensor.device} to device {dl_device} with {copy=}")
        return __dlpack__(tensor.cpu(), max_version=max_version)
    if stream is not None and (type(stream) is not int or stream < -1 or stream == 0):
        raise BufferError(f"__dlpack__: stream must be None, -1, 1, 2 or a CUDA stream's handle, but is {stream!r}")
    from braidflow.backends.cuda import sharing

    source = tensor.clone() if copy else tensor
    _expose_on_gpu("__dlpack__", source)
    return sharing.capsule_of(source._storage, source._layout, source._offset, stream, max_version)


def _cuda_array_interface(self: Tensor) -> dict[str, Any]:
    """It waits for the GPU, since not every consumer heeds a stream."""
    if not self.is_cuda:
        raise AttributeError(f"Can't get __cuda_array_interface__ of a tensor on {self.device}; use .cuda() first")
    if self.requires_grad:
        raise RuntimeError("Can't get __cuda_array_interface__ of a tensor that requires grad; use detach() first")
    _expose_on_gpu("__cuda_array_interface__", self)
    self._storage.driver.synchronize()
    return {
        "version": 2,
        "data": (self.data_ptr(), False),
        "shape": tuple(self.shape),
        "strides": None if self.is_contiguous() else tuple(step * self.itemsize for step in self.stride()),
        "typestr": self.dtype.numpy.str,
    }


attach("__cuda_array_interface__", property(_cuda_array_interface))


@method
def __dlpack__(
    self: Tensor, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
) -> Any:
    require_local("__dlpack__", self, BufferError)
    if self.requires_grad:
        raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
    if self.is_cuda:
        return _exported_from_gpu(self, stream, max_version, dl_device, copy)
    if self.device.is_accelerator:
        raise BufferError(f"__dlpack__: the memory of {self.device} is not exported; use .cpu() first")
    if self.is_meta or stream not in (None, -1) or (dl_device is not None and tuple(dl_device) != _CPU):
        raise BufferError(f"__dlpack__: cannot export from {self.device} to device {dl_device} on stream {stream}")
    source = self.clone() if copy else self
    array = source.numpy()
    if source.dtype is not dtypes.bfloat16:
        return array.__dlpack__(max_version=max_version)
    # NumPy does not export bfloat16.
    start = source._offset * source.itemsize if array.size else 0
    return source._storage.to_dlpack(start, source.shape, source.stride(), *_CODES[source.dtype])


@public(method=False)
def to_dlpack(tensor: Tensor) -> Any:
    """A capsule that one consumer may turn into an array on the tensor's memory."""
    return __dlpack__(tensor.detach())


def _device_of(source: Any) -> tuple[int, int]:
    """It leaves a capsule unused. What is no DLPack source counts as the CPU's, whose import then refuses it."""
    if hasattr(source, "__dlpack_device__"):
        return source.__dlpack_device__()
    for name, offset in _DEVICE_OFFSETS.items():
        if _is_capsule(source, name):
            kind, index = (ctypes.c_int32 * 2).from_address(_capsule_address(source, name) + offset)
            return kind, index
    return _CPU


def _imported_on_gpu(source: Any, index: int) -> Tensor:
    context = presence.context_of(index)
    from braidflow.backends.cuda import sharing

    array = sharing.array_of(context, source)
    meta = TensorMeta(array.shape, dtypes.from_numpy(array.dtype), context.device)
    if not array.size:
        return memory.allocate(Layout(meta), "from_dlpack")
    if any(step < 0 for size, step in zip(array.shape, array.strides) if size > 1) or array.data.ptr % array.itemsize:
        raise ValueError(
            f"from_dlpack: a tensor cannot share memory that is misaligned or has negative strides, and this array has "
            f"the address {array.data.ptr:#x} and the strides {array.strides}. Make a contiguous copy of it first."
        )
    layout = Layout(meta, tuple(abs(step) // array.itemsize for step in array.strides))
    return _native.new_tensor(sharing.borrowed(context, array, layout.span * array.itemsize), layout)


def _imported(source: Any) -> np.ndarray:
    try:
        address, shape, steps, code, bits, owner = _native.from_dlpack(source)
    except TypeError:
        raise RuntimeError(
            f"from_dlpack: this {type(source).__name__} gives no writable CPU memory through DLPack. It may be "
            "read-only, on another device, in need of detach(), or a capsule that has been used already."
        ) from None
    if (code, bits) not in _DTYPES:
        raise BufferError(f"from_dlpack: unsupported element type: DLPack code {code} with {bits} bits")
    element = _DTYPES[code, bits]
    if 0 in shape:
        return np.empty(shape, element.numpy)
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": tuple(shape),
        "strides": tuple(step * element.itemsize for step in steps),
        "typestr": f"=u{element.itemsize}",
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner)).view(element.numpy)


@public(method=False)
def from_dlpack(ext_tensor: Any, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor on the memory of another library's array, or of a DLPack capsule."""
    kind, index = _device_of(ext_tensor)
    if kind in DLPACK_CUDA:
        shared = _imported_on_gpu(ext_tensor, index)
        if copy is False and devices.resolve(device, shared.device) is not shared.device:
            raise ValueError(f"from_dlpack: copy=False, but the array is on {shared.device} and not on {device}")
        return shared.to(device=device, copy=bool(copy))
    array = ext_tensor if isinstance(ext_tensor, np.ndarray) else _imported(ext_tensor)
    if copy:
        return tensor(array, device=devices.resolve(device))
    if copy is False and not array.flags.writeable:
        raise BufferError("from_dlpack: copy=False, but the array is read-only, and a tensor cannot share such memory")
    return share_array("from_dlpack", array).to(device=device)


def _has_buffer(value: Any) -> bool:
    try:
        memoryview(value)
    except TypeError:
        return False
    return True


@public(method=False)
def asarray(
    obj: Any,
    *,
    dtype: dtypes.dtype | None = None,
    device: Any = None,
    copy: bool | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    """A tensor from a tensor, an array, a DLPack source, a storage, a buffer or Python data; shared if it can be."""
    if isinstance(obj, Tensor):
        source, shares = obj, True
    elif isinstance(obj, np.ndarray | np.generic):
        source, shares = as_tensor(obj, device=devices.CPU), isinstance(obj, np.ndarray) and can_share(obj)
    elif hasattr(obj, "__dlpack__") or type(obj).__name__ == "PyCapsule":
        source, shares = from_dlpack(obj), True
    elif is_storage(obj):
        source, shares = TypedStorage(wrap_storage=obj.untyped(), dtype=dtype or obj.dtype)._flat(), True
    elif _has_buffer(obj):
        source, shares = frombuffer(obj, dtype=dtype or dtypes.get_default_dtype()), not memoryview(obj).readonly
    else:
        source, shares = tensor(obj, dtype=dtype, device=device), False
    result = source.to(device=device, dtype=dtype, copy=bool(copy) and shares)
    if copy is False and not (shares and result is source):
        raise ValueError(f"asarray: copy=False, but this {type(obj).__name__} cannot be converted without a copy")
    if requires_grad is None or requires_grad == result.requires_grad:
        return result
    return result.requires_grad_() if requires_grad else result.detach()
