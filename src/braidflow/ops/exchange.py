"""Tensors to and from Python values and NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from braidflow._native import Storage, new_tensor
from braidflow.core import dtypes, strides
from braidflow.core.meta import Layout, TensorMeta
from braidflow.ops.creation import new_layout
from braidflow.ops.registration import method, public
from braidflow.tensor import Tensor, layouts, memory


@public(method=False)
def tensor(
    data: Any,
    *,
    dtype: dtypes.dtype | None = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A copy of the data."""
    array = np.asarray(data)
    if dtype is None:
        from_python = array.dtype == np.float64 and not isinstance(data, np.ndarray | np.generic)
        dtype = dtypes.get_default_dtype() if from_python else dtypes.from_numpy(array.dtype)
    return memory.from_array(array, new_layout(array.shape, dtype, device)).requires_grad_(requires_grad)


@public(method=False)
def from_numpy(array: np.ndarray) -> Tensor:
    """A tensor on the array's own memory."""
    meta = TensorMeta(array.shape, dtypes.from_numpy(array.dtype))
    steps = tuple(stride // array.itemsize for stride in array.strides)
    size = strides.span(array.shape, steps) * array.itemsize
    return new_tensor(Storage.borrow(array.ctypes.data, size, array), Layout(meta, steps))


@method
def numpy(self: Tensor, *, force: bool = False) -> np.ndarray:
    """An array on the tensor's own memory."""
    if self.requires_grad and not force:
        raise RuntimeError("Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead.")
    layouts.restore(self)
    return memory.array_view(self, write=True)


@method
def tolist(self: Tensor) -> Any:
    return memory.array_view(self).tolist()


@method
def item(self: Tensor) -> Any:
    if self.numel() != 1:
        raise RuntimeError(f"a Tensor with {self.numel()} elements cannot be converted to Scalar")
    return memory.array_view(self).item()
