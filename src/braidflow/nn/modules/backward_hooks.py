"""Shows a module's backward hooks the gradients that enter and leave one of its calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from braidflow.autograd.function import Function
from braidflow.tensor import Tensor
from braidflow.tensor.grad_mode import is_grad_enabled

Values = tuple[Any, ...]


class _ModuleBoundary(Function):
    """The identity. Its backward sees the gradients of all its tensors together."""

    @staticmethod
    def forward(ctx: Any, on_gradients: Callable[[Values], Values], zeros: bool, *tensors: Tensor) -> Values:
        ctx.on_gradients = on_gradients
        ctx.set_materialize_grads(zeros)
        ctx.mark_non_differentiable(*(tensor for tensor in tensors if not tensor.requires_grad))
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Values:
        return None, None, *ctx.on_gradients(grads)


def _placed(values: Values, positions: Sequence[int], replacements: Values) -> Values:
    by_position = dict(zip(positions, replacements))
    return tuple(by_position.get(position, value) for position, value in enumerate(values))


def _watched(values: Values, on_gradients: Callable[[Values], Values], zeros: bool) -> Values | None:
    """The values, behind a boundary, or None if none needs a gradient.

    The callback gets an entry for each value. A tensor that no gradient reached has None, or with `zeros`, zeros.
    """
    count = len(values)
    positions = [position for position, value in enumerate(values) if isinstance(value, Tensor)]
    if not is_grad_enabled() or not any(values[position].requires_grad for position in positions):
        return None

    def on_present(grads: Values) -> Values:
        results = on_gradients(_placed((None,) * count, positions, grads))
        return tuple(results[position] for position in positions)

    return _placed(values, positions, _ModuleBoundary.apply(on_present, zeros, *(values[each] for each in positions)))


class BackwardWatch:
    def __init__(self, module: Any, pre_hooks: Sequence[Any], hooks: Sequence[Any]) -> None:
        self.module, self.pre_hooks, self.hooks = module, pre_hooks, hooks
        self.input_count, self.inputs_watched = 0, False
        self.grad_output: Values | None = None

    def watch_inputs(self, arguments: Values) -> Values:
        watched = _watched(arguments, self._on_input_gradients, zeros=True) if self.hooks else None
        self.input_count, self.inputs_watched = len(arguments), watched is not None
        return watched or arguments

    def watch_output(self, output: Any) -> Any:
        watched = _watched(output if isinstance(output, tuple) else (output,), self._on_output_gradients, zeros=False)
        if watched is None:
            return output
        return getattr(output, "_make", type(output))(watched) if isinstance(output, tuple) else watched[0]

    def _through(self, hooks: Sequence[Any], grads: Values, *others: Values) -> Values:
        for hook in hooks:
            result = hook(self.module, grads, *others)
            if result is not None and len(result) != len(grads):
                raise RuntimeError(f"a backward hook returned {len(result)} gradients, but {len(grads)} were expected")
            grads = grads if result is None else tuple(result)
        return grads

    def _on_output_gradients(self, grads: Values) -> Values:
        grads = self._through(self.pre_hooks, grads)
        if self.inputs_watched:
            self.grad_output = grads
        elif any(each is not None for each in self._through(self.hooks, (None,) * self.input_count, grads)):
            raise RuntimeError("a backward hook returned a gradient, but none of the module's inputs requires one")
        return grads

    def _on_input_gradients(self, grads: Values) -> Values:
        grad_output, self.grad_output = self.grad_output, None
        # In a double backward, gradients can reach the inputs without passing the outputs.
        return grads if grad_output is None else self._through(self.hooks, grads, grad_output)
