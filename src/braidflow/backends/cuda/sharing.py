"""GPU memory lent to other libraries and borrowed from them. CuPy orders their streams with its current one."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import cupy

from braidflow.backends.cuda.context import Buffer
from braidflow.backends.gpu.driver import DeviceStorage
from braidflow.core.meta import Layout


def capsule_of(storage: Any, layout: Layout, offset: int, stream: int | None, max_version: Any) -> Any:
    """A DLPack capsule. The consumer's `stream` waits for the work that is queued now."""
    context, element = storage.driver, layout.meta.dtype
    with context.stream:
        if layout.span:
            memory = cupy.cuda.UnownedMemory(storage.buffer.address, storage.nbytes, storage, context.index)
            start = cupy.cuda.MemoryPointer(memory, offset * element.itemsize)
            steps = tuple(step * element.itemsize for step in layout.strides)
            array = cupy.ndarray(tuple(layout.meta.shape), element.numpy, start, steps)
        else:
            array = cupy.empty(tuple(layout.meta.shape), element.numpy)
        return array.__dlpack__(stream=stream, max_version=max_version and tuple(max_version))


def array_of(context: Any, source: Any) -> Any:
    """A CuPy array on a DLPack source's memory, which work that is queued from now on may use."""
    with context.stream:
        if not hasattr(source, "__dlpack__"):
            # A bare capsule does not say which stream is writing to it.
            cupy.cuda.runtime.deviceSynchronize()
        return cupy.from_dlpack(source)


def borrowed(context: Any, array: Any, size: int) -> Any:
    storage = DeviceStorage(context, Buffer(array.data.ptr, loan := _Loan()), size)
    storage.pinned = True
    weakref.finalize(loan, _give_back, context, array).atexit = False
    return storage


class _Loan:
    """It lives as long as the buffer, which calls that odb holds back keep after the storage has gone."""


def _give_back(context: Any, array: Any) -> None:
    """The lender may reuse the memory at once, on a stream that does not wait for ours. A forked child cannot wait."""
    with contextlib.suppress(RuntimeError):
        context.activate()
        context.queue.synchronize()
