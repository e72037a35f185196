"""What all calls that communicate share: their checks, their host instruction and their handle."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np

from braidflow._native import Storage
from braidflow.core import world
from braidflow.core.errors import TraceError
from braidflow.distributed import groups
from braidflow.runtime import communicator, threads
from braidflow.tensor import Tensor, memory
from braidflow.tensor.staging import Staging
from braidflow.tensor.state import state

Arrays = list[np.ndarray]


class Work:
    """A call under way. Ops on its CPU tensors wait for it by themselves; `wait` also blocks the caller.

    An accelerator's tensors have their results after `wait`, or once `is_completed` is true.
    """

    def __init__(self, outputs: Sequence[Tensor] = (), staging: Staging | None = None) -> None:
        self._outputs, self._staging = list(outputs), staging or Staging()
        # The instruction creates it, so the VM can wait for it and leaves the error on it.
        self._token = Storage.allocate(1, "a collective", None)
        self._is_done: Callable[[], bool] = lambda: False

    def is_completed(self) -> bool:
        if is_done := self._is_done():
            self._deliver()
        return is_done

    def _deliver(self) -> None:
        _undelivered.pop(self, None)
        self._staging.deliver()

    def wait(self, timeout: timedelta | None = None) -> bool:
        deadline = time.monotonic() + timeout.total_seconds() if timeout else None
        while deadline is not None and not self.is_completed():
            if time.monotonic() > deadline:
                raise RuntimeError(f"wait: the operation has not completed after {timeout}")
            time.sleep(1e-3)
        self._deliver()
        self._token.wait(False)
        return True

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs


# The collectives whose results have yet to reach an accelerator, oldest first.
_undelivered: dict[Work, None] = {}


def deliver(tensors: Sequence[Tensor] | None = None) -> None:
    """Completes the earlier collectives that write these tensors, or else all, so that calls take effect in order."""
    storages = {each._storage for each in tensors or ()}
    for handle in list(_undelivered):
        if tensors is None or not storages.isdisjoint(handle._staging.awaited):
            handle._deliver()


threads.device_waits.insert(0, deliver)
os.register_at_fork(after_in_child=_undelivered.clear)


def returned(handle: Work, async_op: bool) -> Any:
    """An accelerator's queue cannot wait for the host's, so without a handle the caller does."""
    if async_op:
        return handle
    if handle in _undelivered:
        deliver()
    return None


def entered(name: str, group: Any) -> groups.ProcessGroup | None:
    """The call's group, or None if this rank has no part in it."""
    if state.tracer is not None:
        raise TraceError(f"{name} cannot be part of a graph: call it outside, or use global tensors and to_global")
    if (found := groups.resolve(group)) is None:
        warnings.warn(f"Running {name} on global rank {world.rank()} which does not belong to the group", stacklevel=3)
    return found


def check_tensors(name: str, *tensors: Any) -> None:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: expected a tensor, but got {type(tensor).__name__}")
        if tensor.is_global:
            raise RuntimeError(f"{name} takes local tensors; use to_global(sbp=...) on a global one, or to_local()")
        if tensor.is_sparse:
            raise RuntimeError(f"{name} does not take a sparse tensor; use to_dense(), or send its indices and values")
        if tensor.is_meta:
            raise RuntimeError(f"{name}: a meta tensor holds no values")
        if tensor.dtype is not tensors[0].dtype:
            raise ValueError(f"{name}: tensors must have one dtype, but got {tensors[0].dtype} and {tensor.dtype}")


def described(tensor: Tensor) -> str:
    return f"shape={tuple(tensor.shape)}, dtype={tensor.dtype}"


def start(
    name: str,
    group: groups.ProcessGroup,
    signature: str,
    work: Callable[[communicator.Channel, Arrays, Arrays], None],
    inputs: Sequence[Tensor] = (),
    outputs: Sequence[Tensor] = (),
) -> Work:
    """Queues a collective. `work` gets contiguous arrays for the inputs, and others to fill for the outputs."""
    deliver([*inputs, *outputs])
    handle = Work(outputs, staging := Staging())
    sent, written = set(map(id, inputs)), {id(each): each for each in outputs}
    stand_ins = {key: staging.target(each, key in sent) for key, each in written.items()}
    inputs = [stand_ins[id(each)] if id(each) in stand_ins else staging.source(each) for each in inputs]
    outputs = [stand_ins[id(each)] for each in outputs]
    sources, targets = ([memory.later_array(each) for each in tensors] for tensors in (inputs, outputs))

    def run(channel: communicator.Channel) -> None:
        places = [target() for target in targets]
        results = [place if place.flags.c_contiguous else np.empty(place.shape, place.dtype) for place in places]
        work(channel, [np.asarray(source(), order="C") for source in sources], results)
        for place, result in zip(places, results):
            if result is not place:
                place[...] = result

    updated = [each._storage for each in outputs]
    read = [each._storage for each in inputs if each._storage not in updated]
    handle._is_done = communicator.submit(
        name, group.ranks, signature, run, read, updated, [handle._token], timeout=group.timeout
    )
    if staging.awaited:
        _undelivered[handle] = None
    return handle
