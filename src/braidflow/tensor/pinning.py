"""CPU tensors in page-locked memory, which a GPU copies while the program goes on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from braidflow._native import Storage, new_tensor
from braidflow.backends.cuda import presence
from braidflow.core.devices import CPU
from braidflow.core.meta import Layout
from braidflow.tensor import crossings
from braidflow.tensor.state import state

if TYPE_CHECKING:
    from braidflow.tensor.tensor import Tensor


def can_pin(layout: Layout) -> bool:
    """Without a GPU, and inside a graph, pinning is a hint that is not taken."""
    if layout.meta.device.type == "cuda":
        raise RuntimeError(f"pin_memory: only CPU tensors can be pinned, but this is on {layout.meta.device}")
    return type(layout) is Layout and layout.meta.device is CPU and state.tracer is None and presence.is_available()


def allocate(layout: Layout) -> Tensor:
    """A pinned tensor with undefined values."""
    size = layout.span * layout.meta.dtype.itemsize
    array = presence.context_of().pinned_array(size or 1)
    storage = Storage.borrow(array.ctypes.data, size, array)
    crossings.pinned_storages.add(storage)
    return new_tensor(storage, Layout(layout.meta, layout.strides))
