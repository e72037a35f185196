"""A tensor kept for the backward pass, either as it is or as whatever the user's hooks turn it into."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from braidflow._native import Handle
from braidflow.tensor import memory
from braidflow.tensor.grad_mode import no_grad
from braidflow.tensor.nodes import Edge, changed_in_place

if TYPE_CHECKING:
    from braidflow.tensor.tensor import Tensor


class Packing(NamedTuple):
    pack: Callable[[Tensor], Any]
    unpack: Callable[[Any], Tensor]


class Saved:
    """The history is not kept here: for a node's own output it would form a cycle."""

    __slots__ = ("content", "version", "packing")

    def __init__(self, tensor: Tensor, packing: Packing | None) -> None:
        self.version, self.packing = memory.version_counter(tensor)[0], packing
        if packing is None:
            self.content = tensor
            return
        with no_grad():
            self.content = packing.pack(tensor)
        if tensor._version != self.version:
            raise RuntimeError("A saved tensor pack hook is modifying its input in place; make it work on a copy")

    def load(self, user: str, edge: Edge | None) -> Tensor:
        """The tensor, with `edge` as its history."""
        if self.packing is None:
            tensor = self.content
            if tensor._version != self.version:
                raise changed_in_place(user, tensor, self.version)
        else:
            tensor = self.packing.unpack(self.content)
            if not isinstance(tensor, Handle):
                raise TypeError(f"{user}: an unpack hook must return a Tensor, but got {type(tensor).__name__}")
        if edge == ((tensor._node, tensor._output_index) if tensor._requires_grad else None):
            return tensor
        tensor = memory.alias(tensor)
        if edge is not None:
            tensor._node, tensor._output_index, tensor._requires_grad = *edge, True
        return tensor
