"""What is known of a tensor without its data. Both records are immutable and interned: compare them with `is`."""

from __future__ import annotations

import functools
import math
import numbers
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from braidflow.core import dtypes
from braidflow.core import strides as stride_rules
from braidflow.core.devices import CPU, device, resolve
from braidflow.core.dtypes import dtype
from braidflow.core.shapes import MOST_DIMENSIONS, Shape, Size

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
intern_lock = threading.RLock()


def _intern(key: tuple[Any, ...], record: Any) -> Any:
    with intern_lock:
        return _interned.setdefault(key, record)


class TensorMeta:
    """Shape, dtype and device. A Python number among an op's inputs has one too, with `is_number` set."""

    __slots__ = ("shape", "dtype", "device", "is_number", "ndim", "numel", "__weakref__")
    shape: Size
    dtype: dtypes.dtype
    device: device
    is_number: bool
    ndim: int
    numel: int

    def __new__(cls, shape: Sequence[int], dtype: dtypes.dtype, device: Any = CPU, is_number: bool = False) -> Any:
        key = (tuple(shape), dtype, device, is_number)
        self = _interned.get(key)
        if self is not None:
            return self
        if type(dtype) is dtypes.NamedOnly:
            dtype.refuse()
        _check_shape(key[0], dtype)
        self = object.__new__(cls)
        self.shape, self.dtype, self.device, self.is_number = Size(shape), dtype, device, is_number
        self.ndim, self.numel = len(shape), math.prod(shape)
        return _intern(key, self)

    def like(self, shape: Sequence[int] | None = None, dtype: dtypes.dtype | None = None) -> TensorMeta:
        """Of a global tensor, another shape is broadcast."""
        if shape is None:
            return TensorMeta(self.shape, dtype or self.dtype, self.device)
        place: Any = self.device
        return TensorMeta(
            shape, dtype or self.dtype, place if place.sbp is None or shape == self.shape else place.whole
        )

    def on(self, place: Any) -> TensorMeta:
        return TensorMeta(self.shape, self.dtype, place)

    def __repr__(self) -> str:
        place = f"device={self.device}" if self.device.sbp is None else self.device
        return f"shape={tuple(self.shape)}, dtype={self.dtype.name}, {place}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _meta, (tuple(self.shape), self.dtype, self.device, self.is_number)


def _meta(shape: Shape, element: dtype, place: device, is_number: bool) -> TensorMeta:
    return TensorMeta(shape, element, resolve(place), is_number)


def overflows(shape: Sequence[int], element: dtype) -> bool:
    """Whether its strides in bytes would pass 64 bits. Those of an empty tensor can too."""
    return math.prod(size or 1 for size in shape) * element.itemsize >= 2**63


def _check_shape(shape: Shape, element: dtype) -> None:
    if len(shape) > MOST_DIMENSIONS:
        raise RuntimeError(f"a tensor has at most {MOST_DIMENSIONS} dimensions, but this one would have {len(shape)}")
    for size in shape:
        if size < 0:
            raise RuntimeError(f"Trying to create tensor with negative dimension {size}: {list(shape)}")
    if overflows(shape, element):
        raise RuntimeError(f"Storage size calculation overflowed with sizes={list(shape)}")


class Layout:
    """A meta with its strides: the logical ones, which are PyTorch's, and the physical ones, which kernels use."""

    __slots__ = ("meta", "strides", "physical", "private", "contiguous", "span", "__weakref__")
    meta: TensorMeta
    strides: Shape
    physical: Shape
    private: bool
    contiguous: bool
    span: int

    def __new__(cls, meta: TensorMeta, strides: Shape | None = None, physical: Shape | None = None) -> Any:
        if strides is None:
            strides = stride_rules.dense(meta.shape)
        if physical is None or stride_rules.equivalent(meta.shape, strides, physical):
            physical = strides
        key = (meta, strides, physical)
        self = _interned.get(key)
        if self is not None:
            return self
        self = object.__new__(cls)
        self.meta, self.strides, self.physical, self.private = meta, strides, physical, physical != strides
        self.contiguous = stride_rules.equivalent(meta.shape, strides, stride_rules.dense(meta.shape))
        self.span = stride_rules.span(meta.shape, physical)
        return _intern(key, self)

    def __repr__(self) -> str:
        return f"{self.meta}, strides={self.strides}" + (f", physical={self.physical}" if self.private else "")

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.meta, self.strides, self.physical)


class SparseLayout(Layout):
    """Of a row-sparse tensor. No plan for a dense tensor matches it."""

    __slots__ = ()

    def __new__(cls, meta: TensorMeta) -> Any:
        self, dense = object.__new__(cls), Layout(meta)
        for name in Layout.__slots__[:-1]:
            setattr(self, name, getattr(dense, name))
        return _intern((meta, cls), self)

    def __repr__(self) -> str:
        return f"{self.meta}, row-sparse"


@functools.lru_cache(maxsize=1024)
def contiguous_layout(shape: Shape, element: dtype, place: device = CPU) -> Layout:
    return Layout(TensorMeta(shape, element, place))


@functools.lru_cache(maxsize=1024)
def preserved_layout(layout: Layout, element: dtype | None = None, place: device | None = None) -> Layout:
    """The dense layout of a new tensor that is like this one: PyTorch's `preserve_format`."""
    shape = tuple(layout.meta.shape)
    meta = TensorMeta(shape, element or layout.meta.dtype, place or layout.meta.device)
    strides, physical = (
        each if stride_rules.is_dense(shape, each) else stride_rules.for_elementwise(shape, [(shape, each)])
        for each in (layout.strides, layout.physical)
    )
    return Layout(meta, strides, physical if meta.device is CPU or meta.device.is_accelerator else None)


_NUMBERS = (
    ((bool, np.bool_), TensorMeta((), dtypes.bool, CPU, True)),
    (numbers.Integral, TensorMeta((), dtypes.int64, CPU, True)),
    (numbers.Real, TensorMeta((), dtypes.float64, CPU, True)),
    (numbers.Complex, TensorMeta((), dtypes.complex128, CPU, True)),
)


def number_meta(value: object) -> TensorMeta | None:
    """None when the value is not a number."""
    return next((meta for kinds, meta in _NUMBERS if isinstance(value, kinds)), None)


def result_type(*metas: TensorMeta) -> dtype:
    """Tensors with dimensions outrank those without, and those outrank numbers, unless of a higher category."""
    ranks: list[dtype | None] = [None, None, None]
    for meta in metas:
        rank = 2 if meta.is_number else 0 if meta.ndim else 1
        own = dtypes.get_default_dtype() if meta.is_number and meta.dtype.is_floating_point else meta.dtype
        if meta.is_number and own.is_complex:
            own = dtypes.get_default_dtype().to_complex()
        ranks[rank] = dtypes.promote_types(ranks[rank] or own, own)
    result = max(filter(None, ranks), key=lambda each: each.category)
    if result.is_complex:
        # Floats that outrank a complex value keep their precision.
        return next(each for each in ranks if each is not None and each.is_differentiable).to_complex()
    return result


def _differ_only_in_type(placements: set[Any]) -> bool:
    """As between local tensors, a copy may go from one type of device to another."""
    return all(each and each.type != "meta" for each in placements) and (
        len({(each.shape, each.flat) for each in placements}) == 1
    )


def common_device(op: str, *metas: TensorMeta | None) -> device:
    """As in PyTorch, a CPU tensor without dimensions may join tensors elsewhere."""
    present = [meta for meta in metas if meta is not None]
    if all(meta.device is CPU for meta in present):
        return CPU
    tensors: list[Any] = [meta for meta in present if not meta.is_number]
    if any(meta.device.sbp is not None for meta in tensors):
        placements: set[Any] = {getattr(meta.device, "placement", None) for meta in tensors}
        if len(placements) > 1 and not (op in ("copy", "assign") and _differ_only_in_type(placements)):
            is_mixed = any(meta.device.sbp is None for meta in tensors)
            raise RuntimeError(
                f"{op}: {'local and global tensors cannot be mixed' if is_mixed else 'the placements differ'}: "
                f"{'; '.join(map(str, tensors[:8]))}. Convert them with to_global() or to_local()."
            )
        return tensors[0].device
    places = {meta.device: None for meta in tensors if meta.ndim or meta.device is not CPU}
    if len(places) > 1:
        found = " and ".join(sorted(map(str, places)))
        raise RuntimeError(f"{op}: Expected all tensors to be on the same device, but found {found}")
    return next(iter(places))
