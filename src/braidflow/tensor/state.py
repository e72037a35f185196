"""What each thread decides for itself."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from braidflow.graph.tracer import Tracer
    from braidflow.tensor.autocast import DeviceTypes
    from braidflow.tensor.saved import Packing


class _State(threading.local):
    grad_enabled = True
    # The hooks that tensors saved for the backward pass go through.
    packing: Packing | None = None
    # The running backward pass is limited to the inputs that its caller named.
    partial_backward = False
    # While it is set, ops are recorded and not run.
    tracer: Tracer | None = None
    # The narrow types of mixed precision, while that is on for some device.
    autocast: DeviceTypes | None = None
    # The copy between devices that is under way was asked for with `non_blocking=True`.
    non_blocking = False
    # It gains the name of each op that an accelerator leaves to the CPU.
    cpu_ops: set[str] | None = None


state = _State()


class Scope:
    """Sets one field of the state for a `with` block.

    A generator would not do: if Ctrl-C abandoned it, it would put back a stale value whenever it was collected.
    """

    def __init__(self, field: str, value: object) -> None:
        self._field, self._value = field, value

    def __enter__(self) -> None:
        self._outer = getattr(state, self._field)
        setattr(state, self._field, self._value)

    def __exit__(self, *exception: object) -> None:
        setattr(state, self._field, self._outer)


def traced_by(tracer: Tracer | None) -> Scope:
    return Scope("tracer", tracer)
