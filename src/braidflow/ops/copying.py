"""Copies, conversions and fills."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from braidflow.backends.cuda import presence
from braidflow.core import devices, dtypes, shapes, strides
from braidflow.core.meta import Layout, TensorMeta, preserved_layout
from braidflow.core.op import Op
from braidflow.core.placement import Distribution
from braidflow.core.strides import memory_format as MemoryFormat
from braidflow.ops.families import meta_of
from braidflow.ops.labels import broadcast_labels
from braidflow.ops.registration import attach, method, public
from braidflow.tensor import Tensor, apply, apply_into, crossings, pinning
from braidflow.tensor.dispatch import is_recording
from braidflow.tensor.execution import execute
from braidflow.tensor.pieces import Piece
from braidflow.tensor.state import Scope


def _check_source(source: TensorMeta, target: TensorMeta) -> TensorMeta:
    if source.device.type == "meta" and target.device.type != "meta":
        raise NotImplementedError("Cannot copy out of meta tensor; no data! Use to_empty() to give it storage")
    if shapes.broadcast("copy_", target.shape, source.shape) != target.shape:
        raise RuntimeError(f"copy_: shape {list(source.shape)} cannot be broadcast to {list(target.shape)}")
    return target


def _copy_gradient(grad: Tensor, source_meta: TensorMeta) -> Tensor:
    return (
        grad
        if grad.device is source_meta.device or source_meta.device.sbp is not None
        else to(grad, source_meta.device)
    )


def _copy_piece(piece: Piece, source: Any, *attributes: Any) -> Tensor:
    """What boxing has just made needs no second copy; the caller copies what still belongs to an input."""
    is_done = isinstance(source, Tensor) and source._layout.meta is piece.layouts[0].meta
    return source if is_done else execute(COPY, (source,), (piece.layouts[0],))


# The source, broadcast and converted, in exactly the given layout. A number as the source makes it a fill.
COPY = Op(
    "copy",
    ["source"],
    ["layout"],
    infer=lambda source, layout: _check_source(source, layout.meta),
    strides=lambda result, source, layout: layout.strides,
    gradient=[_copy_gradient],
    linear=[["source"]],
    piece=_copy_piece,
    reference=lambda source, layout: source,
)
# What autograd records for an overwrite: the old value's gradient is zero.
ASSIGN = Op(
    "assign",
    ["input", "source"],
    infer=lambda input, source: _check_source(source, input),
    gradient=[lambda grad: grad.new_zeros(grad.shape), _copy_gradient],
    labels=broadcast_labels,
    linear=[["input", "source"]],
    expression=lambda old, source: source,
    reference=lambda old, source: np.broadcast_to(source, old.shape),
)


def _place_like(own: Any, wanted: Any) -> devices.device:
    """A global tensor keeps its ranks and its SBP, whether it is given a device type or its own `device`."""
    place = devices.resolve(wanted, own)
    if own.sbp is None or place is own:
        return place
    if place.sbp is None:
        return Distribution(own.placement.of_type(place.type), own.sbp)
    return own if wanted is own.whole else place


def layout_like(
    input: Tensor, dtype: Any = None, device: Any = None, memory_format: MemoryFormat | None = None
) -> Layout:
    """The layout of a new tensor with this one's shape."""
    element = input.dtype if dtype is None else dtypes.checked(dtype)
    place = _place_like(input._layout.meta.device, device)
    if memory_format is None or memory_format is MemoryFormat.preserve_format:
        return preserved_layout(input._layout, element, place)
    return _formatted_layout(input.shape, element, place, memory_format)


@functools.lru_cache(maxsize=1024)
def _formatted_layout(shape: tuple[int, ...], element: dtypes.dtype, place: Any, memory_format: MemoryFormat) -> Layout:
    return Layout(TensorMeta(shape, element, place), strides.for_format(shape, memory_format))


@public
def clone(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    return apply(COPY, (input,), (layout_like(input, memory_format=memory_format),))


@method
def contiguous(self: Tensor, memory_format: MemoryFormat = MemoryFormat.contiguous_format) -> Tensor:
    return self if self.is_contiguous(memory_format) else clone(self, memory_format=memory_format)


def parse_destination(*arguments: Any, **keywords: Any) -> tuple[Any, Any, bool, MemoryFormat | None]:
    """The device, dtype, `copy` and memory format that the arguments of a `.to()` call ask for."""
    if unknown := keywords.keys() - {"device", "dtype", "non_blocking", "copy", "memory_format"}:
        raise TypeError(f"to() got unexpected keyword arguments {sorted(unknown)}")
    device, dtype = keywords.get("device"), keywords.get("dtype")
    flags = []
    for each in arguments:
        if isinstance(each, Tensor):
            device, dtype = each.device, each.dtype
        elif isinstance(each, bool):
            flags.append(each)
        elif isinstance(each, dtypes.dtype | type):
            dtype = each
        elif each is not None:
            device = each
    return (
        None if device is None else devices.resolve(device),
        None if dtype is None else dtypes.checked(dtype),
        keywords.get("copy", flags[1:] == [True]),
        keywords.get("memory_format"),
    )


@method
def to(self: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    if not keywords and len(arguments) == 1 and arguments[0] is self.dtype:
        return self
    device, dtype, copy, memory_format = parse_destination(*arguments, **keywords)
    layout = layout_like(self, dtype, device, memory_format)
    if layout.meta is self._layout.meta and not copy and _has_format(self, memory_format):
        return self
    if device is not None and keywords.get("non_blocking", next((each for each in arguments if type(each) is bool), 0)):
        return _without_blocking(apply, COPY, (self,), (layout,))
    return apply(COPY, (self,), (layout,))


def _without_blocking(copy: Callable[..., Tensor], *arguments: Any) -> Tensor:
    with Scope("non_blocking", True):
        return copy(*arguments)


def _has_format(tensor: Tensor, wanted: MemoryFormat | None) -> bool:
    if wanted is None or wanted is MemoryFormat.preserve_format:
        return True
    return strides.looks_channels_last(tensor.shape, tensor.stride()) == (wanted is not MemoryFormat.contiguous_format)


def _conversion(dtype: dtypes.dtype) -> Callable[..., Tensor]:
    def convert(self: Tensor, memory_format: MemoryFormat | None = None) -> Tensor:
        return to(self, dtype) if memory_format is None else to(self, dtype, memory_format=memory_format)

    return convert


for _name, _dtype in {
    "bool": dtypes.bool,
    "byte": dtypes.uint8,
    "char": dtypes.int8,
    "short": dtypes.int16,
    "int": dtypes.int32,
    "long": dtypes.int64,
    "half": dtypes.float16,
    "bfloat16": dtypes.bfloat16,
    "float": dtypes.float32,
    "double": dtypes.float64,
    "cfloat": dtypes.complex64,
    "cdouble": dtypes.complex128,
}.items():
    attach(_name, _conversion(_dtype))


@method
def type_as(self: Tensor, other: Tensor) -> Tensor:
    return to(self, other)


@method
def cpu(self: Tensor, memory_format: MemoryFormat | None = None, *, non_blocking: bool = False) -> Tensor:
    return to(self, devices.CPU, non_blocking=non_blocking, memory_format=memory_format)


@method
def cuda(self: Tensor, device: Any = None, non_blocking: bool = False, memory_format: Any = None) -> Tensor:
    if device is not None and devices.resolve(device).type != "cuda":
        raise RuntimeError(f"cuda(): Invalid device, must be cuda device, but got {device}; use to()")
    return to(self, presence.place_of(device), non_blocking=non_blocking, memory_format=memory_format)


@method
def record_stream(self: Tensor, stream: Any) -> None:
    """A GPU's streams share one queue, so freed memory is never reused too early."""
    if not self.is_cuda:
        raise NotImplementedError(f"record_stream: only CUDA tensors have streams, but this is on {self.device}")


@method
def pin_memory(self: Tensor, device: Any = None) -> Tensor:
    """A copy that a GPU can read without the CPU's help. Where there is no GPU, it is an ordinary copy."""
    if not pinning.can_pin(self._layout):
        return clone(self)
    return self if is_pinned(self) else copy_(pinning.allocate(layout_like(self)), self)


@method
def is_pinned(self: Tensor, device: Any = None) -> bool:
    return self._storage in crossings.pinned_storages


@method
def get_device(self: Tensor) -> int:
    """The device's index, which neither `cpu` nor `meta` has."""
    return -1 if self.device.index is None else self.device.index


@method
def copy_(self: Tensor, src: Tensor | float, non_blocking: bool = False) -> Tensor:
    if non_blocking:
        return _without_blocking(copy_, self, src)
    if is_recording(self, src):
        return apply_into(ASSIGN, self, (self, src))
    if self._storage is None:
        _check_source(meta_of(src), self._layout.meta)
        return self
    return apply_into(COPY, self, (src,), (self._layout,))


def check_representable(name: str, value: Any, dtype: dtypes.dtype) -> None:
    """Refuses a fill value that the dtype cannot hold. As in PyTorch, unsigned types take negative integers."""
    if (type(value) is int and 0 <= value <= 1) or dtype is dtypes.bool or meta_of(value).dtype is dtypes.bool:
        return
    if dtype.is_complex or meta_of(value).dtype.is_complex:
        fits = dtype.is_complex or not value.imag
    elif dtype.is_floating_point:
        fits = dtype is not dtypes.float32 or not 3.4028235677973366e38 < abs(value) < np.inf
    else:
        lowest, highest = dtypes.value_range(dtype)
        fits = (lowest or -highest) <= value <= highest
    if not fits:
        raise RuntimeError(f"{name}: value {value} cannot be converted to type {dtype.name} without overflow")


@method
def fill_(self: Tensor, value: Tensor | float) -> Tensor:
    if not isinstance(value, Tensor):
        check_representable("fill_", value, self.dtype)
    elif value.ndim:
        raise RuntimeError(f"fill_ only supports 0-dimension value tensor but got shape {list(value.shape)}")
    target, steps = self, self._layout.strides
    # Writing one value many times to one place is harmless, so a fill accepts expanded tensors.
    for dim, size in enumerate(self.shape) if 0 in steps else ():
        if steps[dim] == 0 and size > 1:
            target = target.narrow(dim, 0, 1)
    copy_(target, value)
    return self


@method
def zero_(self: Tensor) -> Tensor:
    return fill_(self, 0)
