"""The end of a training step. Built-in optimizers join the plan; what needs Python runs after it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from braidflow.graph.ir import Computation, Value
from braidflow.graph.tracer import Tracer
from braidflow.nn.utils.clip_grad import clip_grad_norm_
from braidflow.ops import namespace as ops
from braidflow.optim import Optimizer
from braidflow.optim.fused import FusedOptimizer, Update
from braidflow.tensor import Tensor, engine
from braidflow.tensor.grad_mode import no_grad
from braidflow.tensor.state import traced_by


@contextlib.contextmanager
def scaled(root: engine.Root, scaler: Any, parts: int) -> Iterator[None]:
    """Surrounds a `backward()`. The loss scale is gone again by its end, so `build` sees true gradients."""
    if parts > 1:
        root.seeds = [seed / parts for seed in root.seeds]
    if scaler is None:
        yield
        return
    scale = scaler.scale_tensor()
    root.seeds = [seed * scale for seed in root.seeds]
    earlier = [(leaf, leaf._grad) for leaf in root.leaves()]
    for leaf, _ in earlier:
        leaf._grad = None
    yield
    inverse = scale.reciprocal()
    for leaf, before in earlier:
        if leaf._grad is not None:
            leaf._grad = leaf._grad * inverse
        if before is not None:
            leaf._grad = before if leaf._grad is None else before + leaf._grad


class Tail(NamedTuple):
    """What follows the backward pass, by the parameters' identities. Equal tails share a plan."""

    # Each is (parameters, greatest norm, its order).
    clips: tuple[tuple[tuple[int, ...], float, float], ...]
    # Each is (parameters, the constants of their update).
    updates: tuple[tuple[tuple[int, ...], Any], ...]
    # For each optimizer that steps after the plan, the parameters whose gradients it needs.
    handed_out: tuple[tuple[int, ...], ...]
    # A last output for each of them tells whether a gradient is not finite.
    checks: bool


def joins_plan(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, FusedOptimizer) and optimizer._is_plain_step()


def append_tail(
    computation: Computation, count: int, parameters: dict[int, Value], tail: Tail, updates: Sequence[Update]
) -> Computation:
    """The outputs after the first `count` are the gradients of `parameters`.

    The result's further inputs are each update's state and then its numbers. Its further outputs follow the tail.
    """
    tracer = Tracer("the optimizer")
    inputs, outputs = list(computation.inputs), list(computation.outputs[:count])
    with traced_by(tracer), no_grad():
        written: dict[Value, Tensor] = {}
        tensors: dict[int, Tensor] = {}
        for (key, value), gradient in zip(parameters.items(), computation.outputs[count:]):
            if value not in written:
                written[value] = tracer.tensor(computation.updates.get(value, value))
            tensors[key] = written[value].detach()
            tensors[key]._grad = tracer.tensor(gradient)
        flags = [_any_not_finite([tensors[key].grad for key in keys]) for keys in tail.handed_out if tail.checks]
        for keys, most, order in tail.clips:
            clip_grad_norm_([tensors[key] for key in keys], most, order)
        for update in updates:
            values = [[Value(each._layout) for each in row[1:]] for row in update.rows]
            written |= {value: tracer.tensor(value) for row in values for value in row}
            rows = [[tensors[id(row[0])], *(written[value] for value in own)] for row, own in zip(update.rows, values)]
            numbers = [tracer.number(0.0) for _ in update.numbers]
            Update(rows, numbers, update.constants).apply()
            inputs += [*(value for row in values for value in row), *(each.value for each in numbers)]
        outputs += [tracer.value(tensors[key].grad) for keys in tail.handed_out for key in keys]
        outputs += map(tracer.value, flags)
        stored = {**computation.updates, **{value: tracer.value(tensor) for value, tensor in written.items()}}
    nodes = [*computation.nodes, *(node._replace(backward=True) for node in tracer.nodes)]
    return Computation(inputs, nodes, outputs, {old: new for old, new in stored.items() if new is not old})


def _any_not_finite(gradients: Sequence[Tensor]) -> Tensor:
    # Zero times anything else is zero, so this sum cannot overflow.
    return ops.stack([ops.zeros(()), *((each * 0).sum().float() for each in gradients)]).sum().isnan()


def step_with(optimizer: Optimizer, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """The optimizer sees these gradients alone, and those of eager code stay as they were."""
    earlier = [(each, each._grad) for group in optimizer.param_groups for each in group["params"]]
    try:
        for parameter, _ in earlier:
            parameter._grad = None
        for parameter, gradient in zip(parameters, gradients):
            parameter._grad = gradient
        optimizer.step()
    finally:
        for parameter, gradient in earlier:
            parameter._grad = gradient
