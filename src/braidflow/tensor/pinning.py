"""CPU tensors in page-locked memory, which a GPU copies while the program goes on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from braidflow._native import Storage, new_tensor
from braidflow.backends.drivers import BACKENDS, Backend
from braidflow.core.devices import CPU, resolve
from braidflow.core.meta import Layout
from braidflow.tensor import crossings
from braidflow.tensor.state import state

if TYPE_CHECKING:
    from braidflow.tensor.tensor import Tensor


def backend() -> Backend | None:
    """The one whose devices read pinned memory, if this machine has any."""
    return next((each for each in BACKENDS.values() if each.pins_memory and each.is_available()), None)


def can_pin(layout: Layout) -> bool:
    """Without a GPU, and inside a graph, pinning is a hint that is not taken."""
    if (own := BACKENDS.get(layout.meta.device.type)) and own.pins_memory:
        raise RuntimeError(f"pin_memory: only CPU tensors can be pinned, but this is on {layout.meta.device}")
    return type(layout) is Layout and layout.meta.device is CPU and state.tracer is None and backend() is not None


def allocate(layout: Layout) -> Tensor:
    """A pinned tensor with undefined values, if `can_pin`."""
    size, chosen = layout.span * layout.meta.dtype.itemsize, backend()
    assert chosen is not None
    array = chosen.driver(resolve(chosen.name)).pinned_array(size or 1)
    storage = Storage.borrow(array.ctypes.data, size, array)
    crossings.pinned_storages.add(storage)
    return new_tensor(storage, Layout(layout.meta, layout.strides))
