"""The backward pass. It runs on the calling thread, and only submits ops, so it runs ahead of the VM."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from braidflow._native import Handle, is_disposable
from braidflow.core.meta import TensorMeta
from braidflow.runtime import sites
from braidflow.tensor.history import edge_to
from braidflow.tensor.nodes import AccumulateGrad, Anomalies, Edge, Gradients, Node, accumulate, distributed
from braidflow.tensor.state import state

if TYPE_CHECKING:
    from braidflow.tensor.tensor import Tensor

# What is called after a leaf's node has stored a gradient. Unlike a hook, it is no part of a compiled function.
watchers: weakref.WeakKeyDictionary[Node, Callable[[], None]] = weakref.WeakKeyDictionary()


class _Running(threading.local):
    endings: list[Callable[[bool], None]] | None = None


_running = _Running()


def at_end(callback: Callable[[bool], None]) -> None:
    """Calls back, with whether it succeeded, when the outermost backward pass on this thread ends."""
    assert _running.endings is not None
    _running.endings.append(callback)


class Root(Node):
    __slots__ = ("seeds",)

    def __init__(self, edges: Sequence[Edge], seeds: Sequence[Tensor]) -> None:
        super().__init__(edges, ())
        self.seeds = seeds

    def backward(self, grads: Gradients, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        return self.seeds

    def leaves(self) -> list[Tensor]:
        found = [node.variable for node in _count_users(self) if isinstance(node, AccumulateGrad)]
        return [leaf for leaf in found if leaf is not None]


def as_list(tensors: Any) -> list[Any]:
    return (
        [tensors] if isinstance(tensors, Handle) else list(tensors.values() if isinstance(tensors, dict) else tensors)
    )


def _check_type(what: str, value: Any) -> Tensor:
    if not isinstance(value, Handle):
        raise TypeError(f"backward: {what} must be a Tensor, but got {type(value).__name__}")
    return value  # type: ignore[return-value]


def _root(outputs: Any, given: Any) -> Root:
    outputs = as_list(outputs)
    given = [None] * len(outputs) if given is None else as_list(given)
    if len(given) != len(outputs):
        raise RuntimeError(f"backward: got {len(outputs)} tensors and {len(given)} gradients")
    edges, seeds = [], []
    for index, (output, seed) in enumerate(zip(outputs, given)):
        _check_type("an output", output)
        edge = edge_to(output)
        if edge is None:
            raise RuntimeError(f"element {index} of tensors does not require grad and does not have a grad_fn")
        if seed is None and output.numel() != 1:
            raise RuntimeError(
                f"grad can be implicitly created only for scalar outputs, but the shape is {list(output.shape)}; "
                "reduce it with .sum() or .mean(), or pass a gradient"
            )
        if seed is None and output.is_complex():
            raise RuntimeError(
                f"grad can be implicitly created only for real scalar outputs but got {output.dtype}; "
                "take .real or .abs(), or pass a gradient"
            )
        if seed is not None and _check_type("a gradient", seed).shape != output.shape:
            raise RuntimeError(
                f"Mismatch in shape: grad_output[{index}] has a shape of {list(seed.shape)} and output[{index}] "
                f"has a shape of {list(output.shape)}"
            )
        edges.append(edge)
        # A one that is computed from the output inherits its error, so backward does not find the same one again.
        seeds.append(output.detach().pow(0) if seed is None else seed)
    return Root(edges, seeds)


def _count_users(root: Node) -> dict[Node, int]:
    users = {root: 0}
    stack = [root]
    while stack:
        for edge in stack.pop().edges:
            if edge is None:
                continue
            if edge[0] in users:
                users[edge[0]] += 1
            else:
                users[edge[0]] = 1
                stack.append(edge[0])
    return users


def _leading_to(targets: set[Node], nodes: Sequence[Node]) -> set[Node]:
    """An edge always points at a leaf or an older node, so one pass from the oldest settles every node."""
    wanted = set(targets)
    for node in sorted(nodes, key=lambda node: node.sequence):
        if any(edge is not None and edge[0] in wanted for edge in node.edges):
            wanted.add(node)
    return wanted


def _conformed(node: Node, grad: Tensor, meta: TensorMeta) -> Tensor:
    if grad.shape != meta.shape:
        extra = grad.ndim - meta.ndim
        if extra < 0 or any(size not in (1, own) for size, own in zip(meta.shape, grad.shape[extra:])):
            raise RuntimeError(
                f"Function {node.name()} returned an invalid gradient: got {list(grad.shape)} but expected a shape "
                f"compatible with {list(meta.shape)}"
            )
        grad = grad.sum_to_size(meta.shape)
    return (grad.real if grad.is_complex() and not meta.dtype.is_complex else grad).to(meta.dtype)


def _in_place_of(grad: Tensor, replacement: Tensor) -> Tensor:
    """Ops choose their own SBPs, so a hook's result is cut like the gradient again."""
    given, meta = replacement._layout.meta, grad._layout.meta
    if given is meta:
        return replacement
    if grad.is_local or (given.shape, given.dtype, replacement.device) != (meta.shape, meta.dtype, grad.device):
        raise RuntimeError(f"a hook has changed the gradient from {meta} to {given}")
    return replacement.to_global(sbp=grad.sbp)


def _run_tensor_hooks(node: Node, grads: Gradients, stores: bool) -> None:
    assert node.hooks is not None
    node.check_watched([*(index for index, _ in node.hooks.tensor.values()), *node.hooks.retained], grads)
    for index, hook in list(node.hooks.tensor.values()):
        replacement = None if grads[index] is None else hook(grads[index])
        if replacement is not None:
            grads[index] = _in_place_of(grads[index], _check_type("a hook's result", replacement))
    for index, reference in node.hooks.retained.items() if stores else ():
        tensor, grad = reference(), grads[index]
        if tensor is not None and grad is not None:
            accumulate(tensor, [grad], 0)


def _call(node: Node, grads: Gradients, needs: Sequence[bool]) -> list[Any]:
    hooks = node.hooks
    if hooks is None:
        return list(node.backward(grads, needs))
    for hook in list(hooks.before.values()):
        grads[:] = hook(tuple(grads)) or grads
    held = tuple(grads) if hooks.after else ()
    results = node.backward(grads, needs)
    for hook in list(hooks.after.values()):
        results = hook(tuple(results), held) or results
    return list(results)


def _call_at_forward_line(node: Node, grads: Gradients, needs: Sequence[bool]) -> list[Any]:
    """The line of `backward()` would be the same for every op, and so locate none."""
    site = node.forward_site
    return sites.caller_at(site)(_call, node, grads, needs) if site else _call(node, grads, needs)


def _call_watchfully(node: Node, grads: Gradients, needs: Sequence[bool]) -> list[Any]:
    if state.tracer is not None and Anomalies.check_nan:
        state.tracer.refuse("reads each gradient for detect_anomaly()", "find a NaN with flow.odb.stop_on_nan()")
    try:
        results = _call_at_forward_line(node, grads, needs)
        for index, result in enumerate(results if Anomalies.check_nan and type(node) is not Root else ()):
            if result is not None and not result.is_meta and result.isnan().sum().item():
                raise RuntimeError(f"Function '{node.name()}' returned nan values in its {index}th output.")
    except Exception:
        site = node.forward_site
        line = sites.resolve(site) if site else "a line that ran before anomaly detection was on"
        warnings.warn(f"Error detected in {node.name()}, whose forward call was at {line}", stacklevel=2)
        raise
    return results


def _deliver(node: Node, results: list[Any], position: int, arrived: Gradients, index: int, meta: TensorMeta) -> None:
    if results[position]._layout.meta is not meta:
        results[position] = _conformed(node, results[position], meta)
    if arrived[index] is None:
        arrived[index] = results[position]
    elif not state.grad_enabled and is_disposable(arrived, index) and _is_whole(arrived[index]):
        arrived[index].add_(results[position])
    else:
        arrived[index] = arrived[index] + results[position]


def _is_whole(tensor: Tensor) -> bool:
    return tensor._layout.span == tensor._layout.meta.numel and 0 not in tensor._layout.physical


def _sweep(root: Node, targets: Sequence[Edge] | None, retain_graph: bool, stores: bool) -> dict[Edge, Tensor]:
    """Runs the nodes, newest first, each once all its users have. Returns the gradients that reach the targets."""
    users = _count_users(root)
    target_nodes = {node for node, _ in targets or ()}
    wanted = None if targets is None else _leading_to(target_nodes, list(users))
    call = _call_watchfully if Anomalies.enabled else _call if state.tracer is None else _call_at_forward_line
    captured: dict[Edge, Tensor] = {}
    pending: dict[Node, Gradients] = {}
    ready: list[tuple[float, int, Node]] = [(0, 0, root)]
    # Leaves tie, and every rank must take them in the same order.
    turns = itertools.count()
    while ready:
        node = heapq.heappop(ready)[2]
        grads = pending.pop(node, None)
        needs = [edge is not None and (wanted is None or edge[0] in wanted) for edge in node.edges]
        results: list[Any] = []
        if grads is not None or node is root:
            grads = grads or []
            if node.metas and node.metas[0].device.sbp is not None:
                grads = [
                    grad if grad is None else distributed(node, grad, meta) for grad, meta in zip(grads, node.metas)
                ]
            if node.hooks is not None:
                _run_tensor_hooks(node, grads, stores)
            if not stores and node in target_nodes:
                node.check_watched([index for target, index in targets or () if target is node], grads)
                captured.update({(node, index): grad for index, grad in enumerate(grads) if grad is not None})
            if any(needs) or (stores and type(node) is AccumulateGrad):
                results = call(node, grads, needs)
                if type(node) is AccumulateGrad and (watcher := watchers.get(node)) is not None:
                    watcher()
                if not retain_graph:
                    node.release()
        del grads
        for position, edge in enumerate(node.edges):
            if edge is None or not needs[position]:
                continue
            following, index = edge
            if results and results[position] is not None:
                if following not in pending:
                    pending[following] = [None] * len(following.metas)
                _deliver(node, results, position, pending[following], index, following.metas[index])
            users[following] -= 1
            if not users[following]:
                heapq.heappush(ready, (-following.sequence, next(turns), following))
        del results
    return captured


def _end(succeeded: bool) -> None:
    endings, _running.endings = _running.endings, None
    if endings:
        # Each one runs, in order, even if an earlier one raises.
        with contextlib.ExitStack() as stack:
            for callback in reversed(endings):
                stack.callback(callback, succeeded)


def _run(root: Root, inputs: Any, retain_graph: bool | None, create_graph: bool, stores: bool) -> list[Tensor | None]:
    targets: list[Any] = [edge_to(each) for each in inputs or ()]
    if inputs is not None and (not targets or None in targets):
        raise RuntimeError("One of the differentiated Tensors does not require grad, or `inputs` is empty")
    enabled, state.grad_enabled = state.grad_enabled, create_graph
    partial, state.partial_backward = state.partial_backward, inputs is not None
    # A gradient is computed in the types that its op ran in.
    narrow, state.autocast = state.autocast, None
    is_outermost, succeeded = _running.endings is None, False
    if is_outermost:
        _running.endings = []
    try:
        with contextlib.nullcontext() if state.tracer is None else state.tracer.differentiating(root, stores):
            captured = _sweep(root, targets or None, create_graph if retain_graph is None else retain_graph, stores)
        succeeded = True
    finally:
        state.grad_enabled, state.partial_backward, state.autocast = enabled, partial, narrow
        if is_outermost:
            _end(succeeded)
    return [captured.get(target) for target in targets]


def backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """Adds the gradients of `tensors` to the `.grad` of the leaves, or of `inputs` alone."""
    if state.tracer is not None:
        state.tracer.check_backward()
    inputs = None if inputs is None else as_list(inputs)
    for each in inputs or ():
        each.retain_grad()
    _run(_root(tensors, grad_tensors), inputs, retain_graph, create_graph, stores=True)


def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradients of `outputs` with respect to `inputs`. No `.grad` changes."""
    if is_grads_batched or not only_inputs:
        raise NotImplementedError("autograd.grad: is_grads_batched=True and only_inputs=False are not supported")
    if materialize_grads and allow_unused is False:
        raise ValueError("autograd.grad: materialize_grads=True needs allow_unused to be True or left out")
    inputs = as_list(inputs)
    grads = _run(_root(outputs, grad_outputs), inputs, retain_graph, create_graph, stores=False)
    for index, each in enumerate(inputs):
        if grads[index] is None and materialize_grads:
            grads[index] = each.new_zeros(each.shape, requires_grad=create_graph)
        elif grads[index] is None and not allow_unused:
            raise RuntimeError(
                f"The differentiated Tensor at index {index} appears to not have been used in the graph. "
                "Set allow_unused=True if this is the desired behavior."
            )
    return tuple(grads)
