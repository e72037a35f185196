"""Turns samples into batches of tensors."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np

from braidflow.core import dtypes
from braidflow.ops.creation import empty
from braidflow.ops.exchange import as_tensor, tensor
from braidflow.ops.joining import stack
from braidflow.tensor import Tensor, memory

__all__ = ["default_collate", "default_convert"]

# NumPy's kinds for text and for Python objects.
_NOT_NUMBERS = "SUOT"


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks the samples' tensors, arrays and numbers on a new first dimension, inside their dicts and sequences."""
    first = batch[0]
    if isinstance(first, Tensor):
        return stack(list(batch))
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, np.ndarray) and first.dtype.kind not in _NOT_NUMBERS:
        return _stack_arrays(batch)
    if isinstance(first, np.number | np.bool_ | int):
        return tensor(batch)
    if isinstance(first, float):
        return tensor(batch, dtype=dtypes.float64)
    if isinstance(first, Mapping):
        return _mapping_like(first, {key: default_collate([sample[key] for sample in batch]) for key in first})
    if isinstance(first, Sequence):
        if len(lengths := set(map(len, batch))) > 1:
            raise RuntimeError(
                f"default_collate: each element in list of batch should be of equal size, but got {sorted(lengths)}; "
                "pad them, or pass a collate_fn"
            )
        return _sequence_like(first, [default_collate(field) for field in zip(*batch)])
    found = f"an array of {first.dtype}" if isinstance(first, np.ndarray) else type(first)
    raise TypeError(
        f"default_collate: batch must contain tensors, numpy arrays, numbers, dicts or lists; found {found}"
    )


def default_convert(data: Any) -> Any:
    """Turns NumPy's arrays and scalars into tensors, inside dicts and sequences. All else stays as it is."""
    if isinstance(data, np.ndarray | np.generic):
        return data if data.dtype.kind in _NOT_NUMBERS else as_tensor(data)
    if isinstance(data, Mapping):
        return _mapping_like(data, {key: default_convert(value) for key, value in data.items()})
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return _sequence_like(data, [default_convert(value) for value in data])
    return data


def pin_batch(data: Any) -> Any:
    """Pins the CPU's tensors, and whatever else has a `pin_memory` method, inside dicts and sequences."""
    if hasattr(data, "pin_memory"):
        return data if isinstance(data, Tensor) and not data.is_cpu else data.pin_memory()
    if isinstance(data, Mapping):
        return _mapping_like(data, {key: pin_batch(value) for key, value in data.items()})
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return _sequence_like(data, [pin_batch(value) for value in data])
    return data


def _stack_arrays(arrays: Sequence[Any]) -> Tensor:
    first = arrays[0]
    if not all(
        isinstance(each, np.ndarray) and (each.shape, each.dtype) == (first.shape, first.dtype) for each in arrays
    ):
        return stack([tensor(each) for each in arrays])
    # Straight into the result's memory: one copy, and no wait for queued work.
    result = empty(len(arrays), *first.shape, dtype=dtypes.from_numpy(first.dtype.newbyteorder("=")), device="cpu")
    np.stack(arrays, out=memory.array_view(result, write=True))
    return result


def _mapping_like(model: Any, entries: dict[Any, Any]) -> Any:
    """The entries in the model's own class, if that can hold them."""
    try:
        if not isinstance(model, MutableMapping):
            return type(model)(entries)
        # A copy keeps attributes, such as a defaultdict's factory.
        result = copy.copy(model)
        result.update(entries)
        return result
    except TypeError:
        return entries


def _sequence_like(model: Any, items: list[Any]) -> Any:
    """The items in the model's own class, if that can hold them. A plain tuple becomes a list."""
    if isinstance(model, tuple):
        return type(model)(*items) if hasattr(model, "_fields") else items
    try:
        if not isinstance(model, MutableSequence):
            return type(model)(items)
        result = copy.copy(model)
        for position, item in enumerate(items):
            result[position] = item
        return result
    except TypeError:
        return items
