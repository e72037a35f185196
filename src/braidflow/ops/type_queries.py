"""Questions about tensors and dtypes, and the default dtype."""

from __future__ import annotations

from typing import Any

from braidflow.core import dtypes
from braidflow.core.op import forget_plans
from braidflow.ops.families import require_tensor
from braidflow.ops.registration import export, public
from braidflow.tensor import Tensor


@public(method=False)
def is_tensor(obj: Any) -> bool:
    return isinstance(obj, Tensor)


@public(method=False)
def numel(input: Tensor) -> int:
    return require_tensor("numel", input).numel()


@public(method=False)
def is_floating_point(input: Tensor) -> bool:
    return require_tensor("is_floating_point", input).is_floating_point()


@public(method=False)
def is_complex(input: Tensor) -> bool:
    return require_tensor("is_complex", input).is_complex()


@public
def is_same_size(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape


@public(method=False)
def set_default_dtype(d: dtypes.dtype) -> None:
    """Sets the type of Python floats, and of factories that are given none."""
    dtypes.replace_default(d)
    # Plans hold result types that were inferred under the old default.
    forget_plans()


class _Limits:
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)


class finfo(_Limits):
    """The limits of a floating-point dtype."""

    def __init__(self, type: Any = None) -> None:
        dtype = dtypes.get_default_dtype() if type is None else dtypes.checked(type).to_real()
        if not dtype.is_floating_point:
            raise TypeError(f"finfo() requires a floating point type; use iinfo for {dtype}")
        limits = dtypes.float_limits(dtype)
        self.dtype, self.bits = dtype.name, 8 * dtype.itemsize
        self.min, self.max, self.eps = float(limits.min), float(limits.max), float(limits.eps)
        self.tiny = self.smallest_normal = float(limits.smallest_normal)
        self.resolution = 10.0 ** -int(limits.precision)

    def __repr__(self) -> str:
        names = ("resolution", "min", "max", "eps", "smallest_normal", "tiny")
        return f"finfo({', '.join(f'{name}={getattr(self, name):g}' for name in names)}, dtype={self.dtype})"


class iinfo(_Limits):
    """The limits of an integer dtype."""

    def __init__(self, type: Any) -> None:
        dtype = dtypes.checked(type)
        if dtype.category is not dtypes.Category.INTEGER:
            raise TypeError(f"iinfo() requires an integer type, not {dtype}; use finfo for floating point types")
        self.dtype, self.bits = dtype.name, 8 * dtype.itemsize
        self.min, self.max = map(int, dtypes.value_range(dtype))

    def __repr__(self) -> str:
        return f"iinfo(min={self.min:g}, max={self.max:g}, dtype={self.dtype})"


export("finfo", finfo)
export("iinfo", iinfo)
