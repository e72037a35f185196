"""Tensors made from a shape and a fill value."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from braidflow.backends import drivers
from braidflow.core import devices, dtypes, shapes, strides
from braidflow.core.meta import Layout, contiguous_layout, result_type
from braidflow.core.placement import check_dims
from braidflow.core.shapes import Shape
from braidflow.core.strides import memory_format as MemoryFormat
from braidflow.ops import namespace
from braidflow.ops.copying import COPY, check_representable, layout_like
from braidflow.ops.families import meta_of
from braidflow.ops.registration import attach, method, public
from braidflow.ops.sparsity import check_strided
from braidflow.tensor import Tensor, apply, memory, pinning

# A copy of a number, under the names by which users know it in errors, odb and profiles.
_FILLS = {name: dataclasses.replace(COPY, name=name) for name in ("zeros", "ones", "full")}


def new_layout(size: Any, dtype: Any, device: Any, memory_format: MemoryFormat | None = None) -> Layout:
    """The layout that a factory's arguments describe."""
    shape = shapes.integers(size)
    element = dtypes.get_default_dtype() if dtype is None else dtypes.checked(dtype)
    return _checked_layout(shape, element, devices.resolve(device, devices.defaults.stack[-1]), memory_format)


@functools.lru_cache(maxsize=1024)
def _checked_layout(shape: Shape, element: dtypes.dtype, place: Any, memory_format: MemoryFormat | None) -> Layout:
    if any(abs(each) >= 2**63 for each in shape):
        raise TypeError(f"the sizes {list(shape)} do not fit in 64 bits")
    layout = contiguous_layout(shape, element, place)
    if place.sbp is not None:
        check_dims("a new tensor", place, len(shape))
    return layout if memory_format is None else Layout(layout.meta, strides.for_format(shape, memory_format))


def strided_layout(name: str, size: Any, stride: Any, dtype: Any, device: Any) -> Layout:
    """The layout with exactly these strides."""
    meta, steps = new_layout(size, dtype, device).meta, shapes.integers(stride)
    if len(steps) != meta.ndim or min(steps, default=0) < 0:
        raise RuntimeError(f"{name}: size {list(meta.shape)} needs {meta.ndim} strides >= 0, but got {list(steps)}")
    if max((strides.span(meta.shape, steps), *steps)) * meta.dtype.itemsize >= 2**63:
        raise RuntimeError(f"Storage size calculation overflowed with sizes={list(meta.shape)}, strides={list(steps)}")
    return Layout(meta, steps)


def filled(name: str, layout: Layout, value: Any, requires_grad: bool = False, pin_memory: bool = False) -> Tensor:
    """A new tensor that holds `value` everywhere, or undefined values for None."""
    if pin_memory and pinning.can_pin(layout):
        result = pinning.allocate(layout)
        if value is not None:
            result.fill_(value.item() if isinstance(value, Tensor) else value)
    elif value is None:
        result = memory.allocate(layout, name)
    else:
        value = value.item() if isinstance(value, Tensor) else value
        check_representable(name, value, layout.meta.dtype)
        result = apply(_FILLS.get(name) or _FILLS["full" if value else "zeros"], (value,), (layout,))
    return result.requires_grad_() if requires_grad else result


def defaults_from(tensor: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """The options of a `new_*` method: the tensor's dtype and device, unless others are given."""
    given = {name: value for name, value in options.items() if value is not None}
    return {"dtype": tensor.dtype, "device": None if "placement" in given else tensor.device} | given


def _factories(name: str, value: int | None) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    def sized(
        *sizes: Any,
        size: Sequence[int] | None = None,
        dtype: dtypes.dtype | None = None,
        layout: Any = None,
        device: Any = None,
        requires_grad: bool = False,
        pin_memory: bool = False,
        memory_format: MemoryFormat | None = None,
    ) -> Tensor:
        check_strided(name, layout)
        if size is None and not sizes:
            raise TypeError(f"{name}() needs a size; use () for a tensor without dimensions")
        return filled(
            name,
            new_layout(sizes if size is None else size, dtype, device, memory_format),
            value,
            requires_grad,
            pin_memory,
        )

    def like(
        input: Tensor,
        *,
        dtype: dtypes.dtype | None = None,
        layout: Any = None,
        device: Any = None,
        requires_grad: bool = False,
        pin_memory: bool = False,
        memory_format: MemoryFormat | None = None,
    ) -> Tensor:
        check_strided(name, layout)
        return filled(name, layout_like(input, dtype, device, memory_format), value, requires_grad, pin_memory)

    def new(self: Tensor, *sizes: Any, **options: Any) -> Tensor:
        return getattr(namespace, name)(*sizes, **defaults_from(self, options))

    sized.__name__, like.__name__ = name, f"{name}_like"
    attach(f"new_{name}", new)
    return public(method=False, out=True)(sized), public(method=False)(like)


empty, empty_like = _factories("empty", None)
zeros, zeros_like = _factories("zeros", 0)
ones, ones_like = _factories("ones", 1)


@public(method=False, out=True)
def full(
    size: Sequence[int],
    fill_value: Tensor | float,
    *,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    check_strided("full", layout)
    return filled(
        "full",
        new_layout(size, dtype or result_type(meta_of(fill_value)), device),
        fill_value,
        requires_grad,
        pin_memory,
    )


@public(method=False)
def full_like(
    input: Tensor,
    fill_value: Tensor | float,
    *,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    check_strided("full_like", layout)
    return filled("full_like", layout_like(input, dtype, device, memory_format), fill_value, requires_grad, pin_memory)


@method
def new_full(self: Tensor, size: Sequence[int], fill_value: Tensor | float, **options: Any) -> Tensor:
    return full(size, fill_value, **defaults_from(self, options))


@public(method=False)
def empty_strided(
    size: Sequence[int],
    stride: Sequence[int],
    *,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    check_strided("empty_strided", layout)
    return filled(
        "empty_strided", strided_layout("empty_strided", size, stride, dtype, device), None, requires_grad, pin_memory
    )


@method
def new_empty_strided(self: Tensor, size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    return empty_strided(size, stride, **defaults_from(self, options))


@public(method=False)
def scalar_tensor(s: float, *, dtype: dtypes.dtype | None = None, **options: Any) -> Tensor:
    return full((), s, dtype=dtype or dtypes.get_default_dtype(), **options)


@public(method=False)
def get_default_device() -> Any:
    return devices.defaults.stack[-1]


@public(method=False)
def set_default_device(device: Any) -> None:
    """Where this thread's factories put tensors when they are given no device."""
    place = devices.resolve(device)
    drivers.require(place)
    devices.defaults.stack[0] = place
