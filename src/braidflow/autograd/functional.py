"""Derivatives of whole functions. Inputs and outputs are each a tensor or a tuple of them, and results follow suit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from braidflow.tensor import Tensor, engine
from braidflow.tensor.grad_mode import enable_grad

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]

Tensors = tuple[Tensor, ...]


def _as_tuple(name: str, what: str, value: Any) -> Tensors:
    values = value if isinstance(value, tuple) else (value,)
    for each in values:
        if not isinstance(each, Tensor):
            raise TypeError(f"{name}: the {what} must be a Tensor or a tuple of Tensors, but got {type(each).__name__}")
    return values


def _like(model: Any, values: Sequence[Any]) -> Any:
    return tuple(values) if isinstance(model, tuple) else values[0]


class _Call:
    """One recorded call of the user's function, on inputs of its own."""

    def __init__(self, name: str, func: Callable[..., Any], inputs: Any, create_graph: bool, strict: bool) -> None:
        self.name, self.create_graph, self.strict = name, create_graph, strict
        # A view tells an input apart from other uses of the same tensor.
        self.inputs = tuple(
            each.view(each.shape) if create_graph and each.requires_grad else each.detach().requires_grad_()
            for each in _as_tuple(name, "inputs", inputs)
        )
        self.result = func(*self.inputs)
        self.outputs = _as_tuple(name, "function's outputs", self.result)

    def pull_back(self, outputs: Tensors, inputs: Tensors, seeds: Tensors, create_graph: bool) -> Tensors:
        """Gradients, with zeros where the outputs do not depend on an input."""
        pairs = [(output, seed) for output, seed in zip(outputs, seeds) if output.requires_grad]
        grads: Sequence[Any] = [None] * len(inputs)
        if pairs:
            live, weights = zip(*pairs)
            grads = engine.grad(live, inputs, weights, True, create_graph, allow_unused=True)
        if self.strict and (len(pairs) < len(outputs) or any(grad is None for grad in grads)):
            raise RuntimeError(f"{self.name}: an output is independent of an input, which strict=True does not allow")
        return tuple(each.new_zeros(each.shape) if grad is None else grad for each, grad in zip(inputs, grads))

    def push_forward(self, outputs: Tensors, directions: Tensors) -> Tensors:
        """The pull-back is linear in its seeds, so differentiating it by them gives its transpose."""
        seeds = tuple(each.new_zeros(each.shape, requires_grad=True) for each in outputs)
        return self.pull_back(self.pull_back(outputs, self.inputs, seeds, True), seeds, directions, self.create_graph)

    def gradient(self) -> Tensors:
        if isinstance(self.result, tuple) or self.result.numel() != 1:
            raise RuntimeError(f"{self.name}: the function must return a single Tensor with a single element")
        return self.pull_back(self.outputs, self.inputs, (self.result.new_ones(self.result.shape),), True)

    def blocks(self, output: Tensor) -> Tensors:
        """The output's Jacobian for each input, one backward pass a row."""
        blocks = [each.new_zeros((output.numel(), *each.shape)) for each in self.inputs]
        for row in range(output.numel()):
            seed = output.new_zeros(output.shape)
            seed.view(-1).select(0, row).fill_(1)
            for block, grad in zip(blocks, self.pull_back((output,), self.inputs, (seed,), self.create_graph)):
                block.select(0, row).copy_(grad)
        return tuple(block.view((*output.shape, *each.shape)) for block, each in zip(blocks, self.inputs))

    def vectors(self, given: Any, models: Tensors) -> Tensors:
        if given is None:
            if len(models) != 1 or models[0].numel() != 1:
                raise RuntimeError(f"{self.name}: v can be left out only where it would have a single element")
            return (models[0].new_ones(models[0].shape),)
        vectors = _as_tuple(self.name, "v", given)
        actual, wanted = ([list(each.shape) for each in group] for group in (vectors, models))
        if actual != wanted:
            raise RuntimeError(f"{self.name}: v has the shapes {actual}, but should have {wanted}")
        return vectors

    def answer(self, model: Any, products: Tensors) -> tuple[Any, Any]:
        outputs, products = (
            tuple(each if self.create_graph else each.detach() for each in group) for group in (self.outputs, products)
        )
        return _like(self.result, outputs), _like(model, products)


@enable_grad()
def vjp(func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """The function's outputs, and `v` times its Jacobian."""
    call = _Call("vjp", func, inputs, create_graph, strict)
    return call.answer(inputs, call.pull_back(call.outputs, call.inputs, call.vectors(v, call.outputs), create_graph))


@enable_grad()
def jvp(func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """The function's outputs, and its Jacobian times `v`."""
    call = _Call("jvp", func, inputs, create_graph, strict)
    return call.answer(call.result, call.push_forward(call.outputs, call.vectors(v, call.inputs)))


@enable_grad()
def vhp(func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """The scalar function's output, and `v` times its Hessian."""
    call = _Call("vhp", func, inputs, create_graph, strict)
    return call.answer(inputs, call.pull_back(call.gradient(), call.inputs, call.vectors(v, call.inputs), create_graph))


@enable_grad()
def hvp(func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """The scalar function's output, and its Hessian times `v`."""
    call = _Call("hvp", func, inputs, create_graph, strict)
    return call.answer(inputs, call.push_forward(call.gradient(), call.vectors(v, call.inputs)))


def _check_strategy(name: str, strategy: str) -> None:
    if strategy != "reverse-mode":
        raise NotImplementedError(f"{name}: the only strategy is 'reverse-mode', but got {strategy!r}")


@enable_grad()
def jacobian(
    func: Callable[..., Any],
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """`result[i][j]` has output i's shape followed by input j's. `vectorize` is a speed hint, and changes nothing."""
    _check_strategy("jacobian", strategy)
    call = _Call("jacobian", func, inputs, create_graph, strict)
    return _like(call.result, [_like(inputs, call.blocks(output)) for output in call.outputs])


@enable_grad()
def hessian(
    func: Callable[..., Any],
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """`result[i][j]` has input i's shape followed by input j's. `vectorize` is a speed hint, and changes nothing."""
    _check_strategy("hessian", outer_jacobian_strategy)
    call = _Call("hessian", func, inputs, create_graph, strict)
    return _like(inputs, [_like(inputs, call.blocks(grad)) for grad in call.gradient()])
