"""The autograd graph's nodes."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from braidflow._native import call_site, is_disposable
from braidflow.core.meta import Layout, TensorMeta, preserved_layout
from braidflow.core.sbp import broadcast, partial_sum
from braidflow.core.strides import equivalent, is_dense
from braidflow.tensor import memory, sparse
from braidflow.tensor.state import state

if TYPE_CHECKING:
    from braidflow.tensor.tensor import Tensor

# A node and which of its outputs.
Edge = tuple["Node", int]
Gradients = list[Any]

_sequence = itertools.count()


class Anomalies:
    """Anomaly detection's switches, which all threads share."""

    enabled = False
    check_nan = True


class RemovableHandle:
    """Returned by every `register_*_hook`: `remove()`, or leaving it as a context manager, ends the hook."""

    _ids = itertools.count()

    def __init__(self, *tables: dict[int, Any]) -> None:
        self.id = next(self._ids)
        self._tables = tables

    def remove(self) -> None:
        for table in self._tables:
            table.pop(self.id, None)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Hooks:
    """What users attached to a node, by kind, in the order in which the kinds run."""

    def __init__(self) -> None:
        self.tensor: dict[int, tuple[int, Callable[..., Any]]] = {}
        self.retained: dict[int, weakref.ref[Tensor]] = {}
        self.before: dict[int, Callable[..., Any]] = {}
        self.after: dict[int, Callable[..., Any]] = {}
        self.accumulated: dict[int, Callable[..., Any]] = {}


def add_hook(table: dict[int, Any], entry: Any) -> RemovableHandle:
    handle = RemovableHandle(table)
    table[handle.id] = entry
    return handle


class Node:
    """Turns the gradients of an op's outputs into those of its inputs. Users meet it as `grad_fn`."""

    __slots__ = ("edges", "metas", "sequence", "hooks", "forward_site", "__weakref__")

    def __init__(self, edges: Sequence[Edge | None], metas: Sequence[TensorMeta]) -> None:
        self.edges = edges
        # Of the outputs: the gradients that arrive are summed and converted to match.
        self.metas = metas
        self.sequence: float = next(_sequence)
        self.hooks: Hooks | None = None
        self.forward_site = call_site() if Anomalies.enabled or state.tracer is not None else None

    def backward(self, grads: Gradients, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        """One gradient for each edge. An entry of `grads` is None when nothing reached that output."""
        raise NotImplementedError

    def check_watched(self, outputs: Sequence[int], grads: Gradients) -> None:
        """The user asks for the gradients of these outputs. It raises if `grads` has only a part of one."""

    def release(self) -> None:
        """Drops the saved tensors."""

    def name(self) -> str:
        return type(self).__name__

    def own_hooks(self) -> Hooks:
        if self.hooks is None:
            self.hooks = Hooks()
        return self.hooks

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        return tuple(edge or (None, 0) for edge in self.edges)

    def register_prehook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return add_hook(self.own_hooks().before, hook)

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return add_hook(self.own_hooks().after, hook)

    def __repr__(self) -> str:
        return f"<{self.name()} object at {id(self):#x}>"


class AccumulateGrad(Node):
    """A leaf's node. It refers to the leaf weakly, so that the two form no cycle."""

    __slots__ = ("_leaf",)

    def __init__(self, leaf: Tensor) -> None:
        super().__init__((), (leaf._layout.meta,))
        self._leaf = weakref.ref(leaf)
        # Leaves go first, so that their gradients are freed or stored at once.
        self.sequence = float("inf")

    @property
    def variable(self) -> Tensor | None:
        return self._leaf()

    def backward(self, grads: Gradients, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        leaf = self._leaf()
        if leaf is not None and leaf._requires_grad and grads[0] is not None:
            accumulate(leaf, grads, 0)
            for hook in list(self.hooks.accumulated.values()) if self.hooks else ():
                hook(leaf)
        return ()


class Alias(Node):
    """Makes a traced tensor, which stands for one with a history, no leaf."""

    __slots__ = ()

    def __init__(self, following: Node) -> None:
        super().__init__([(following, 0)], following.metas)

    def backward(self, grads: Gradients, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        return grads


def accumulate(tensor: Tensor, grads: Gradients, index: int) -> None:
    """Adds `grads[index]` to `tensor.grad`. The list is passed so that a gradient nobody else holds can be kept."""
    if grads[index].is_sparse or (tensor._grad is not None and tensor._grad.is_sparse):
        return _accumulate_sparse(tensor, grads[index])
    if state.tracer is not None and grads[index]._layout.meta is not tensor._layout.meta:
        # A graph adds up partial sums as they are, and reduces them once.
        tensor._grad = grads[index].clone() if tensor._grad is None else tensor._grad + grads[index]
        return
    if tensor._grad is None:
        first = _owned(grads, index, _grad_layout(tensor._layout, type(tensor._node) is AccumulateGrad))
        # Another thread's backward pass may have stored one meanwhile.
        if tensor._grad is None:
            tensor._grad = first
            return
    if state.grad_enabled:
        tensor._grad = tensor._grad + grads[index]
    else:
        tensor._grad.add_(grads[index])


def _accumulate_sparse(tensor: Tensor, gradient: Tensor) -> None:
    """The sum is dense if either term is."""
    if tensor._grad is None:
        tensor._grad = sparse.owned(gradient)
    elif state.grad_enabled or not gradient.is_sparse:
        tensor._grad = gradient + tensor._grad
    else:
        tensor._grad.add_(gradient)


def distributed(node: Node, grad: Tensor, meta: TensorMeta) -> Tensor:
    """A global gradient is cut like its tensor, so that the backward pass is as parallel as the forward one.

    Where the tensor is whole, a partial sum passes through views and copies, and is reduced as late as it can be.
    """
    if grad.is_sparse:
        return grad
    where: Any = meta.device
    op = getattr(node, "op", None)
    waits = op is not None and (op.geometry is not None or list(op.inputs) == ["source"])
    is_leaf = type(node) is AccumulateGrad
    wanted = where.sbp if is_leaf else where.without_partial().sbp
    if node.hooks is None and (waits or (is_leaf and state.tracer is not None)):
        own = grad._layout.meta.device.sbp
        wanted = [now if (now, each) == (partial_sum, broadcast) else each for now, each in zip(own, wanted)]
    return grad.to_global(where.placement, wanted)


@functools.lru_cache(maxsize=1024)
def _grad_layout(layout: Layout, is_leaf: bool) -> Layout:
    """A dense leaf's gradient is laid out like it, so that an update walks both in step. Others are contiguous."""
    like_leaf = is_leaf and is_dense(layout.meta.shape, layout.strides)
    return preserved_layout(layout) if like_leaf else Layout(layout.meta)


def _owned(grads: Gradients, index: int, layout: Layout) -> Tensor:
    if state.grad_enabled or not is_disposable(grads, index) or not _same_order(grads[index], layout):
        return memory.allocate(layout, "backward").copy_(grads[index])
    grad = grads[index]
    grad._layout, grad._storage.aliases = layout, None
    return grad


def _same_order(grad: Tensor, layout: Layout) -> bool:
    """Whether the gradient fills its storage just as `layout` would; it may then report that layout's strides."""
    own = grad._layout
    if grad._requires_grad or grad._storage.nbytes != layout.span * layout.meta.dtype.itemsize:
        return False
    return own is layout or equivalent(layout.meta.shape, own.physical, layout.physical)


def changed_in_place(user: str, tensor: Tensor, version: int) -> RuntimeError:
    return RuntimeError(
        f"{user}: one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: the tensor with {tensor._layout.meta} is at version {tensor._version}; expected version "
        f"{version} instead. Clone it first, or use the op's out-of-place form."
    )


def already_released(user: str) -> RuntimeError:
    return RuntimeError(
        f"{user}: Trying to backward through the graph a second time, but its saved tensors have been freed. "
        "Pass retain_graph=True to the first backward, or detach() what comes from an earlier step."
    )
