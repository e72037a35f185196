"""Ops whose tensors lie on different devices: copies, and a number that is held by a CPU tensor."""

from __future__ import annotations

import ctypes
import os
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from braidflow._native import Handle
from braidflow.backends.common.program import device_of
from braidflow.core.devices import CPU, device
from braidflow.core.errors import CpuFallbackWarning
from braidflow.core.meta import Layout, common_device, preserved_layout
from braidflow.core.op import REGISTRY, Op
from braidflow.runtime import debugging, host, sites
from braidflow.tensor import execution, memory
from braidflow.tensor.state import state

# The CPU storages whose memory a GPU can read by itself.
pinned_storages: weakref.WeakSet[Any] = weakref.WeakSet()


def is_needed(described: Sequence[Any], outputs: Sequence[Layout]) -> bool:
    layouts = [each for each in (*described, *outputs) if type(each) is Layout]
    place = device_of(layouts)
    return place is not CPU and any(each.meta.device is not place for each in layouts)


def on(layout: Layout, place: device) -> Layout:
    return Layout(layout.meta.on(place), layout.strides, layout.physical)


def _copy(source: Any, layout: Layout) -> Any:
    return execution.execute(REGISTRY["copy"], (source,), (layout,))


def uploaded(tensor: Any, place: device) -> Any:
    """The bytes that a CPU tensor spans, in the same layout on an accelerator."""
    result, size = memory.allocate(on(tensor._layout, place), "to"), tensor._layout.span * tensor.itemsize
    tensor._storage.wait(False)
    if size:
        source = tensor._storage.bytes()[tensor._offset * tensor.itemsize :][:size]
        result._storage.write(source, state.non_blocking and tensor._storage in pinned_storages)
    return result


def downloaded(tensor: Any, waits: bool = True) -> Any:
    """If it does not wait, a host instruction fills the result, and whatever reads that waits for it."""
    # A paused VM would hold back the kernel that closes the gaps.
    if tensor._layout.span > tensor.numel() and not debugging.is_paused():
        tensor = _copy(tensor, preserved_layout(tensor._layout))
    result = memory.allocate(on(tensor._layout, CPU), "to")
    storage, offset = result._storage, tensor._offset * tensor.itemsize
    if waits or not tensor.numel():
        storage.wait(True)
        if tensor.numel():
            tensor._storage.read(storage.bytes(), offset)
        return result
    arrived, address, size = tensor._storage.read_later(offset, storage.nbytes), storage.address, storage.nbytes
    host.submit("download", lambda: ctypes.memmove(address, arrived().ctypes.data, size), created=[storage])
    return result


def _transferred(source: Any, layout: Layout) -> Any:
    """Converting and rearranging is left to the CPU, which has every type and needs no kernel from a driver."""
    own = source if source._layout.meta.device is CPU else downloaded(source, not state.non_blocking)
    if own._layout is not on(layout, CPU):
        own = _copy(own, on(layout, CPU))
    return own if layout.meta.device is CPU else uploaded(own, layout.meta.device)


def _gathered(op: Op, inputs: Sequence[Any], others: Sequence[Layout]) -> tuple[Any, ...]:
    tensors = [each._layout for each in inputs if isinstance(each, Handle)]
    place = common_device(op.name, *(each.meta for each in (*tensors, *others)))
    return tuple(
        _copy(each, preserved_layout(each._layout, None, place))
        if isinstance(each, Handle) and each._layout.meta.device is not place
        else each
        for each in inputs
    )


def run(op: Op, inputs: Sequence[Any], attributes: tuple[Any, ...], outputs: Sequence[Layout]) -> Any:
    if op.name == "copy":
        return _transferred(inputs[0], attributes[0])
    if op.communication:
        return execution.execute(op, (_copy(inputs[0], preserved_layout(inputs[0]._layout, None, CPU)),), attributes)
    _check_written(op, [inputs[at] for at in (op.updates(len(inputs), *attributes) if op.updates else ())], inputs)
    return execution.execute(op, _gathered(op, inputs, outputs), attributes)


def run_into(op: Op, destination: Any, inputs: Sequence[Any], attributes: tuple[Any, ...]) -> tuple[()]:
    if op.name in ("copy", "assign"):
        source = inputs[-1]
        moved = _copy(source, preserved_layout(source._layout, destination.dtype, destination._layout.meta.device))
        execution.execute_into(REGISTRY["copy"], destination, (moved,), (destination._layout,))
    else:
        _check_written(op, [destination], inputs)
        execution.execute_into(op, destination, _gathered(op, inputs, [destination._layout]), attributes)
    return ()


def _check_written(op: Op, written: Sequence[Any], inputs: Sequence[Any]) -> None:
    if any(each._layout.meta.device is CPU for each in written):
        place = device_of([getattr(each, "_layout", None) for each in inputs])
        raise RuntimeError(f"{op.name}: Expected all tensors to be on the same device, but found cpu and {place}")


def report_fallback(op: str, place: device) -> None:
    """At the user's line, so that Python shows it once for each."""
    if state.cpu_ops is not None:
        state.cpu_ops.add(op)
    file, line = sites.call_site()
    message = f"{op} has no kernel on {place}, so it ran on the CPU"
    warnings.warn_explicit(message, CpuFallbackWarning, file, line, os.path.basename(file), _reported)


_reported: dict[Any, Any] = {}
