"""Element types, and how PyTorch promotes them."""

from __future__ import annotations

import builtins
import enum
from typing import Any

import ml_dtypes
import numpy as np


class Category(enum.IntEnum):
    BOOL = 0
    INTEGER = 1
    FLOAT = 2


BY_NAME: dict[str, dtype] = {}
_BY_NUMPY: dict[np.dtype, dtype] = {}


class dtype:
    """The type of a tensor's elements. There is one object for each, so compare with `is` or `==`."""

    __slots__ = ("name", "numpy", "itemsize", "category", "is_floating_point", "is_signed")
    is_complex = False

    def __init__(self, scalar_type: Any, category: Category) -> None:
        self.numpy: np.dtype = np.dtype(scalar_type)
        self.name: str = self.numpy.name
        self.itemsize: int = self.numpy.itemsize
        self.category = category
        self.is_floating_point = category is Category.FLOAT
        self.is_signed = self.numpy.kind not in "bu"
        BY_NAME[self.name] = _BY_NUMPY[self.numpy] = self

    def __repr__(self) -> str:
        return f"braidflow.{self.name}"

    def __reduce__(self) -> str:
        return self.name


bool = dtype(np.bool_, Category.BOOL)
uint8 = dtype(np.uint8, Category.INTEGER)
uint16 = dtype(np.uint16, Category.INTEGER)
uint32 = dtype(np.uint32, Category.INTEGER)
uint64 = dtype(np.uint64, Category.INTEGER)
int8 = dtype(np.int8, Category.INTEGER)
int16 = dtype(np.int16, Category.INTEGER)
int32 = dtype(np.int32, Category.INTEGER)
int64 = dtype(np.int64, Category.INTEGER)
float16 = dtype(np.float16, Category.FLOAT)
bfloat16 = dtype(ml_dtypes.bfloat16, Category.FLOAT)
float32 = dtype(np.float32, Category.FLOAT)
float64 = dtype(np.float64, Category.FLOAT)

_default = float32


def get_default_dtype() -> dtype:
    return _default


def replace_default(new: dtype) -> None:
    global _default
    if not isinstance(new, dtype) or not new.is_floating_point:
        raise TypeError(f"set_default_dtype: only floating-point types can be the default, but got {new}")
    _default = new


def from_numpy(numpy_dtype: np.dtype) -> dtype:
    if numpy_dtype not in _BY_NUMPY:
        raise TypeError(f"can't convert an array of type {numpy_dtype}; the supported types are {', '.join(BY_NAME)}")
    return _BY_NUMPY[numpy_dtype]


def checked(value: Any) -> dtype:
    """A `dtype=` argument as a dtype; Python's number types stand for the widest of their kind."""
    if isinstance(value, dtype):
        return value
    for python_type, widest in ((builtins.bool, bool), (int, int64), (float, float64)):
        if value is python_type:
            return widest
    raise TypeError(f"dtype must be a braidflow.dtype such as braidflow.float32, not {value!r}")


def promote_types(first: dtype, second: dtype) -> dtype:
    """The smallest type that holds both."""
    if first is second:
        return first
    if first.category is not second.category:
        return first if first.category > second.category else second
    if first.is_floating_point:
        return float64 if float64 in (first, second) else float32
    if {first, second} & {uint16, uint32, uint64}:
        raise RuntimeError(f"promotion of {first} with {second} is not supported; convert one with .to() first")
    return _BY_NUMPY[np.promote_types(first.numpy, second.numpy)]


def can_cast(from_: dtype, to: dtype) -> builtins.bool:
    return from_.category <= to.category


def arithmetic_type(stored: dtype) -> dtype:
    """The 16-bit floats are for storage: arithmetic on them runs in float32."""
    return float32 if stored in (float16, bfloat16) else stored


def value_range(of: dtype) -> tuple[Any, Any]:
    """The lowest and the highest value, infinities included."""
    if of.is_floating_point:
        return -np.inf, np.inf
    return (False, True) if of is bool else (np.iinfo(of.numpy).min, np.iinfo(of.numpy).max)
