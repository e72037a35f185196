"""`tensor[key]` and `tensor[key] = value`.

Integers and slices make a view first, and index tensors then apply to that view. So, unlike in NumPy, an integer
never separates two index tensors.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from braidflow.core import dtypes
from braidflow.core.addressing import Addressing
from braidflow.core.meta import number_meta
from braidflow.ops import namespace
from braidflow.ops.mask_selection import nonzero
from braidflow.ops.registration import attach, method, public
from braidflow.ops.selection import INDEX_TYPES, read, written
from braidflow.ops.views import SELECT, SLICE, UNSQUEEZE, VIEW
from braidflow.tensor import Tensor, apply, memory
from braidflow.tensor.state import state

# Index tensors and masks, by the first dimension that each applies to.
Indices = dict[int, Tensor]

_MASK_TYPES = (dtypes.bool, dtypes.uint8)
# PyTorch reads a list shorter than this as a tuple, if it holds more than numbers.
_LONGEST_LEGACY_KEY = 32


def _selected(input: Tensor, dim: int, index: int, given_dim: int) -> Tensor:
    size = input._layout.meta.shape[dim]
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for dimension {given_dim} with size {size}")
    return apply(SELECT, (input, index % size), (dim,))


def _sliced(input: Tensor, dim: int, key: slice) -> Tensor:
    size = input._layout.meta.shape[dim]
    start, stop, step = key.indices(size)
    if step < 0:
        raise ValueError(f"step must be greater than zero, but got {step}; use flip() to reverse a dimension")
    length = (stop - start + step - 1) // step if stop > start else 0
    if state.tracer is not None:
        state.tracer.slicing(key)
    return apply(SLICE, (input, start), (dim, length, step if step <= size else size or 1))


def _index_tensor(item: Any, input: Tensor) -> Tensor:
    if not isinstance(item, Tensor):
        array = np.asarray(item)
        if not isinstance(item, np.ndarray) and (array.dtype.kind == "f" or array.dtype == np.uint8):
            array = array.astype(np.int64)
        if array.dtype.kind not in "biu":
            raise IndexError(f"arrays and lists used as indices must hold integers or bools, not {array.dtype}")
        array = array if array.dtype in (np.bool_, np.uint8) else array.astype(np.int64, copy=False)
        item = namespace.tensor(array, device=input.device) if input.is_global else memory.from_array(array)
    if item.dtype not in INDEX_TYPES and item.dtype not in _MASK_TYPES:
        raise IndexError(f"tensors used as indices must be long, int, byte or bool tensors, not {item.dtype}")
    return item


def _normalized(item: Any, input: Tensor) -> Any:
    """One entry of a key as None, Ellipsis, a slice, an int or a tensor."""
    if item is None or item is Ellipsis or type(item) in (int, slice):
        return item
    if isinstance(item, Tensor):
        is_integer = item.dtype.category is dtypes.Category.INTEGER and item.dtype is not dtypes.uint8
        return item.item() if is_integer and not item.ndim and not item.is_meta else _index_tensor(item, input)
    if isinstance(item, bool | np.bool_ | np.ndarray | list | tuple | range):
        return _index_tensor(item, input)
    try:
        return operator.index(item)
    except TypeError:
        raise IndexError(
            "only integers, slices (`:`), ellipsis (`...`), None and integer or bool tensors, arrays and lists are "
            f"valid indices (got {type(item).__name__})"
        ) from None


def _entries(key: Any, input: Tensor) -> list[Any]:
    if isinstance(key, list) and len(key) < _LONGEST_LEGACY_KEY:
        if any(each is None or each is ... or isinstance(each, Tensor | Sequence | slice | np.ndarray) for each in key):
            key = tuple(key)
    return [_normalized(item, input) for item in (key if isinstance(key, tuple) else (key,))]


def _covered(item: Any) -> int:
    """How many of the tensor's dimensions an entry uses up."""
    if isinstance(item, Tensor):
        return item.ndim if item.dtype in _MASK_TYPES else 1
    return 0 if item is None or item is Ellipsis else 1


def _located(input: Tensor, key: Any) -> tuple[Tensor, Indices]:
    """The view that the key's basic entries give, and the index tensors that remain to be applied to it."""
    entries = _entries(key, input)
    spare = input.ndim - sum(map(_covered, entries))
    if spare < 0:
        raise IndexError(f"too many indices for tensor of dimension {input.ndim}: got {input.ndim - spare}")
    view, dim = input, 0
    indices: Indices = {}
    for position, item in enumerate(entries):
        if type(item) is int:
            view = _selected(view, dim, item, position)
        elif type(item) is slice:
            if item.start is not None or item.stop is not None or item.step is not None:
                view = _sliced(view, dim, item)
            dim += 1
        elif item is Ellipsis:
            dim, spare = dim + spare, 0
        elif item is None:
            view, dim = apply(UNSQUEEZE, (view,), (dim,)), dim + 1
        else:
            if not _covered(item):
                view, item = view.unsqueeze(dim), item.unsqueeze(0)
            indices[dim] = item
            dim += _covered(item)
    return view, indices


def _check_mask(name: str, input: Tensor, dim: int, mask: Tensor) -> None:
    if mask.shape != input.shape[dim : dim + mask.ndim]:
        raise IndexError(
            f"{name}: The shape of the mask {list(mask.shape)} does not match the shape of the indexed tensor "
            f"{list(input.shape)} from dimension {dim}"
        )


def _follows(index: Tensor, input: Tensor) -> bool:
    """As in PyTorch, indices on the CPU serve a tensor on any device."""
    return input.is_meta or (input.device.is_accelerator and index.is_cpu and index.is_local)


def _addressed(name: str, input: Tensor, indices: Indices) -> tuple[list[Tensor], Addressing]:
    """Adjacent index tensors put their shape where they stand; scattered ones put it first."""
    by_dim: Indices = {}
    for dim, index in indices.items():
        if index.dtype in _MASK_TYPES:
            _check_mask(name, input, dim, index)
            by_dim.update(enumerate(nonzero(index, as_tuple=True), dim))
        else:
            by_dim[dim] = index
    dims = tuple(by_dim)
    position = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
    tensors = [index.to(input.device) if _follows(index, input) else index for index in by_dim.values()]
    return tensors, Addressing(name, dims, position, wraps=True, keeps_order=True)


@method
def __getitem__(self: Tensor, key: Any) -> Tensor:
    if type(key) is int and self._layout.meta.ndim:
        return _selected(self, 0, key, 0)
    if type(key) is slice and self._layout.meta.ndim:
        return _sliced(self, 0, key)
    view, indices = _located(self, key)
    if indices:
        return read(view, *_addressed("index", view, indices))
    return apply(VIEW, (self,), (tuple(self.shape),)) if view is self else view


def _put(input: Tensor, indices: Indices, values: Any, accumulate: bool, in_place: bool) -> Tensor:
    dim, mask = next(iter(indices.items()))
    is_fill = not accumulate and (not isinstance(values, Tensor) or values.numel() == 1)
    if in_place and is_fill and len(indices) == 1 and mask.dtype is dtypes.bool:
        # Filling needs no list of the marked places, so nothing waits for the mask.
        _check_mask("index_put", input, dim, mask)
        mask = mask.view(*mask.shape, *[1] * (input.ndim - dim - mask.ndim)).to(input.device)
        return input.masked_fill_(mask, values.reshape(()) if isinstance(values, Tensor) else values)
    action = "sum" if accumulate else "replace"
    return written(input, values, *_addressed("index_put", input, indices), action, in_place)


@method
def __setitem__(self: Tensor, key: Any, value: Tensor | float) -> None:
    if isinstance(value, Tensor):
        while value.ndim and value.shape[0] == 1:
            value = value.squeeze(0)
    elif number_meta(value) is None:
        raise TypeError(f"can't assign a {type(value).__name__} to a tensor; convert it with braidflow.tensor() first")
    view, indices = _located(self, key)
    if indices:
        _put(view, indices, value, accumulate=False, in_place=True)
    elif isinstance(value, Tensor) and value.ndim:
        view.copy_(value)
    else:
        view.fill_(value)


def _index_put(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool, in_place: bool
) -> Tensor:
    if not isinstance(indices, tuple | list) or not isinstance(values, Tensor):
        raise TypeError("index_put(): the indices must be a tuple of tensors, and the values a tensor")
    view, by_dim = _located(input, tuple(slice(None) if each is None else _ranked_index(each) for each in indices))
    if not by_dim:
        raise RuntimeError("index_put: at least one index must be provided")
    result = _put(view, by_dim, values, accumulate, in_place)
    return input if in_place else result if view is input else result.view(input.shape)


def _ranked_index(index: Tensor) -> Tensor:
    """Without a dimension, it would be taken for a Python integer."""
    return index.unsqueeze(0) if not index.ndim and index.dtype in INDEX_TYPES else index


@public
def index_put(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    return _index_put(input, indices, values, accumulate, in_place=False)


@public
def index_put_(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    return _index_put(input, indices, values, accumulate, in_place=True)


@method
def __contains__(self: Tensor, element: Tensor | float) -> bool:
    if not isinstance(element, Tensor) and number_meta(element) is None:
        raise RuntimeError(f"`in` takes a Tensor or a number, but got {type(element).__name__}")
    return (self == element).any().item()


attach("__reversed__", lambda self: self.flip(0) if self.ndim else self)
