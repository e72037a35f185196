"""Control over what the graph keeps for the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from braidflow.tensor import Tensor, memory
from braidflow.tensor.engine import as_list
from braidflow.tensor.nodes import Node
from braidflow.tensor.saved import Packing
from braidflow.tensor.state import state

__all__ = ["Node", "increment_version", "save_on_cpu", "saved_tensors_hooks"]


class saved_tensors_hooks:
    """Inside the block, the graph keeps `pack_hook(tensor)`, and gets the tensor back from `unpack_hook`."""

    def __init__(self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]) -> None:
        self._packing = Packing(pack_hook, unpack_hook)
        self._previous: list[Packing | None] = []

    def __enter__(self) -> None:
        self._previous.append(state.packing)
        state.packing = self._packing

    def __exit__(self, *exception: object) -> None:
        state.packing = self._previous.pop()


class save_on_cpu(saved_tensors_hooks):
    """Keeps saved tensors in the CPU's memory until the backward pass needs them."""

    def __init__(self, pin_memory: bool = False, device_type: str = "cuda") -> None:
        super().__init__(lambda tensor: (tensor.cpu(), tensor.device), lambda packed: packed[0].to(packed[1]))


def increment_version(tensor: Tensor | Iterable[Tensor]) -> None:
    """Tells autograd of an in-place change that it could not see, such as one made through NumPy."""
    for each in as_list(tensor):
        memory.version_counter(each)[0] += 1
