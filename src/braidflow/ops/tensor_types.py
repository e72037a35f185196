"""The older constructors: `Tensor(...)`, `FloatTensor(...)` and its kin, and `Tensor.new`."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from braidflow.core import devices, dtypes
from braidflow.core.shapes import Size
from braidflow.ops import namespace
from braidflow.ops.creation import empty
from braidflow.ops.exchange import as_tensor
from braidflow.ops.registration import attach, export, method
from braidflow.ops.storages import is_storage
from braidflow.tensor import Tensor


def _construct(name: str, dtype: dtypes.dtype, device: Any, arguments: tuple[Any, ...]) -> Tensor:
    """Integers or a Size give a shape; any other sequence gives the values; a tensor or a storage is shared."""
    first = arguments[0] if arguments else 0
    if len(arguments) > 1 or isinstance(first, Size | numbers.Integral):
        return empty(*(arguments or (0,)), dtype=dtype, device=device)
    if isinstance(first, Tensor):
        if first.dtype is not dtype:
            raise TypeError(f"{name}: expected a tensor of {dtype}, but got {first.dtype}; convert it with to()")
        return first.as_subclass(Tensor)
    if is_storage(first):
        return empty(0, dtype=dtype, device=device).set_(first)
    if not hasattr(first, "__len__") or (isinstance(first, np.ndarray) and not first.ndim):
        raise TypeError(f"{name}: data must be a sequence (got {type(first).__name__}); use braidflow.tensor()")
    return as_tensor(first, dtype, device)


@method
def __new__(cls: Any, *arguments: Any, device: Any = None) -> Any:
    given = arguments[0] if arguments else None
    dtype = given.dtype if isinstance(given, Tensor) else dtypes.get_default_dtype()
    return Tensor._adopt(cls, _construct("Tensor", dtype, devices.resolve(device), arguments))


@method
def new(self: Tensor, *arguments: Any, device: Any = None) -> Tensor:
    return _construct("new", self.dtype, devices.resolve(device, self.device), arguments)


class _TensorType(type):
    """A class that stands for the tensors of one dtype on the CPU, or on CUDA. What it makes are plain tensors."""

    dtype: dtypes.dtype
    is_cuda = is_sparse = False
    _kind = "cpu"

    def __call__(cls, *arguments: Any, device: Any = None) -> Tensor:
        return _construct(cls.__name__, cls.dtype, devices.resolve(cls._kind if device is None else device), arguments)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and instance.dtype is cls.dtype and instance.device.type == cls._kind


_NAMES: dict[dtypes.dtype, str] = {}


def _tensor_type(name: str, dtype: dtypes.dtype) -> Any:
    _NAMES[dtype] = name
    export(name, result := _TensorType(name, (), {"dtype": dtype}))
    return result


BoolTensor = _tensor_type("BoolTensor", dtypes.bool)
ByteTensor = _tensor_type("ByteTensor", dtypes.uint8)
CharTensor = _tensor_type("CharTensor", dtypes.int8)
ShortTensor = _tensor_type("ShortTensor", dtypes.int16)
IntTensor = _tensor_type("IntTensor", dtypes.int32)
LongTensor = _tensor_type("LongTensor", dtypes.int64)
HalfTensor = _tensor_type("HalfTensor", dtypes.float16)
BFloat16Tensor = _tensor_type("BFloat16Tensor", dtypes.bfloat16)
FloatTensor = _tensor_type("FloatTensor", dtypes.float32)
DoubleTensor = _tensor_type("DoubleTensor", dtypes.float64)
_CLASSLESS = {dtypes.complex64: "ComplexFloatTensor", dtypes.complex128: "ComplexDoubleTensor"}
_BY_NAME = {name: dtype for dtype, name in _NAMES.items()}
CUDA_TYPES = {
    name: _TensorType(name, (), {"dtype": dtype, "is_cuda": True, "_kind": "cuda", "__module__": "braidflow.cuda"})
    for name, dtype in _BY_NAME.items()
}


def _type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """Converts to a dtype, a tensor class or such a class's name. Without one, gives the name of this tensor's."""
    if dtype is None:
        name = _NAMES.get(self.dtype) or _CLASSLESS.get(self.dtype, f"UInt{8 * self.itemsize}Tensor")
        return f"braidflow.{'' if self.is_cpu else self.device.type + '.'}{name}"
    if isinstance(dtype, str):
        package, _, name = dtype.rpartition(".")
        if package.removesuffix(".cuda") not in ("braidflow", "torch") or name not in _BY_NAME:
            raise ValueError(f"type: invalid type {dtype!r}; expected a name such as 'braidflow.FloatTensor'")
        dtype = CUDA_TYPES[name] if package.endswith(".cuda") else getattr(namespace, name)
    if isinstance(dtype, _TensorType):
        return self.to(None if self.is_cuda and dtype.is_cuda else dtype._kind, dtype.dtype, non_blocking=non_blocking)
    return self.to(dtypes.get_default_dtype() if dtype is Tensor else dtypes.checked(dtype))


attach("type", _type)
