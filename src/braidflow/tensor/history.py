"""Keeps the histories of views and their bases right when one of them is changed in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from braidflow._native import Handle
from braidflow.core import strides as stride_rules
from braidflow.core.meta import Layout
from braidflow.core.op import Op
from braidflow.tensor import dispatch, memory
from braidflow.tensor.nodes import AccumulateGrad, Edge, Gradients, Node
from braidflow.tensor.state import Scope, state

if TYPE_CHECKING:
    from braidflow.tensor.tensor import Tensor

# One view op on the way from a base: the op, its other inputs, its attributes, and which output (None: the only one).
Step = tuple[Op, tuple[Any, ...], tuple[Any, ...], int | None]
# Views that a loop takes of views would otherwise drag an ever longer list of steps behind them.
_MOST_STEPS = 64


def mark_view(view: Tensor, source: Tensor, step: Step) -> None:
    """`_derivation` holds the steps from the base, and the base's node and layout at that time.

    A view made without grad mode has none. The steps are empty if the history cannot be derived again: see `seal_view`.
    """
    base = source if source._base is None else source._base
    if not state.grad_enabled or (base is not source and source._derivation is None):
        view._base = base
        return
    steps: tuple[Step, ...] = (step,)
    if base is not source:
        earlier = _steps_to(source, base)
        steps = earlier and (*earlier, step)
    if len(steps) > _MOST_STEPS:
        steps = (dispatch.strided_step(view, base),)
    view._base, view._derivation = base, (steps, base._node, base._layout)


def _steps_to(view: Tensor, base: Tensor) -> tuple[Step, ...]:
    """The recorded steps no longer lead to the view once the base has been reshaped in place, as by `t_`."""
    steps, _, then = view._derivation
    now = base._layout
    if then is now or (then.meta is now.meta and then.strides == now.strides) or view._storage is not base._storage:
        return steps
    return steps and (dispatch.strided_step(view, base),)


def seal_view(view: Tensor) -> None:
    """For a view with a gradient of the user's own, which replaying its steps would bypass."""
    assert view._base is not None
    view._derivation = ((), view._base._node, view._base._layout)


def _sealed(what: str) -> RuntimeError:
    return RuntimeError(
        f"The output of a custom Function is a view (an input returned as it is counts as one), and {what}. "
        "That would bypass the Function's backward; clone() the output first."
    )


def replay(steps: Sequence[Step], tensor: Tensor) -> Tensor:
    for op, inputs, attributes, index in steps:
        result = dispatch.apply(op, (tensor, *inputs), attributes)
        tensor = result if index is None else result[index]
    return tensor


def refresh(view: Tensor) -> None:
    """Derives the view's history again if its base has a new one."""
    base = view._base
    if base is None or view._derivation is None or view._derivation[1] is base._node:
        return
    steps = _steps_to(view, base)
    if not steps:
        if base._node is None or type(base._node) is AccumulateGrad:
            return
        raise _sealed("its base or another view of its base has been modified inplace")
    with Scope("grad_enabled", True):
        fresh = replay(steps, base)
    replace_node(view, fresh._node, fresh._output_index)
    view._derivation = (steps, base._node, base._layout)


def edge_to(value: Any) -> Edge | None:
    if not isinstance(value, Handle):
        return None
    if state.tracer is not None:
        value = state.tracer.stand_in(value)
    if value._base is not None:
        refresh(value)
    return (value._node, value._output_index) if value._requires_grad else None


def replace_node(tensor: Tensor, node: Node | None, index: int = 0) -> None:
    """`retain_grad` follows the tensor to its new history; hooks stay with the value that they were put on."""
    old = tensor._node
    if old is not None and old.hooks is not None and node is not None and tensor._output_index in old.hooks.retained:
        node.own_hooks().retained[index] = old.hooks.retained.pop(tensor._output_index)
    tensor._node, tensor._output_index, tensor._requires_grad = node, index, node is not None


def check_writable(name: str, tensor: Tensor) -> None:
    """For an in-place op that autograd must record."""
    base = tensor if tensor._base is None else tensor._base
    if base._requires_grad and type(base._node) is AccumulateGrad:
        kind = "a leaf Variable" if base is tensor else "a view of a leaf Variable"
        raise RuntimeError(
            f"{name}: {kind} that requires grad is being used in an in-place operation. "
            "Use the out-of-place form, or change it under no_grad()."
        )
    if base is not tensor and tensor._derivation is None:
        raise RuntimeError(
            f"{name}: A view was created in no_grad mode and is being modified inplace with grad mode enabled. "
            "Put both the view and the change inside no_grad(), or neither."
        )
    if base is not tensor and not tensor._derivation[0]:
        raise _sealed(f"is being modified inplace by {name}")


def overwrite(tensor: Tensor, node: Node, index: int = 0) -> None:
    """Gives a tensor that was changed in place its new history, and its base too."""
    replace_node(tensor, node, index)
    base = tensor._base
    if base is not None:
        steps = _steps_to(tensor, base)
        replace_node(base, CopySlices(base, (node, index), steps))
        tensor._derivation = (steps, base._node, base._layout)


class CopySlices(Node):
    """A base, one of whose views was overwritten: the gradient inside the view goes to what was written there."""

    __slots__ = ("layout", "steps")

    def __init__(self, base: Tensor, written: Edge, steps: Sequence[Step]) -> None:
        super().__init__((edge_to(base), written), (base._layout.meta,))
        self.layout, self.steps = Layout(base._layout.meta, base._layout.strides), steps

    def backward(self, grads: Gradients, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        # The steps hold for the base's own strides.
        outside = memory.allocate(self.layout, "backward")
        if not stride_rules.is_dense(self.layout.meta.shape, self.layout.strides):
            outside.as_strided((self.layout.span,), (1,)).zero_()
        window = replay(self.steps, outside.copy_(grads[0]))
        inside = window.clone()
        window.zero_()
        return outside, inside
