"""Trades time for memory: a function's working values are dropped, and computed again in the backward pass."""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from braidflow.autograd.function import Function
from braidflow.autograd.graph import saved_tensors_hooks
from braidflow.ops.generator import get_rng_state, set_rng_state
from braidflow.tensor import Tensor, engine, history
from braidflow.tensor.autocast import DeviceTypes, casting_to
from braidflow.tensor.grad_mode import enable_grad
from braidflow.tensor.saved import Saved
from braidflow.tensor.state import state

__all__ = ["CheckpointError", "checkpoint", "checkpoint_sequential"]

Context = AbstractContextManager[Any]


class CheckpointError(RuntimeError):
    """The function did something else when it ran again."""


@contextlib.contextmanager
def _second_run(random_state: Tensor | None, narrow: DeviceTypes | None) -> Iterator[None]:
    """Records gradients, with the first run's autocast and random numbers, and without disturbing later draws."""
    with enable_grad(), casting_to(narrow), contextlib.ExitStack() as stack:
        if random_state is not None:
            stack.callback(set_rng_state, get_rng_state())
            set_rng_state(random_state)
        yield


class CheckpointFunction(Function):
    """The reentrant form: the first run records nothing, and the second has a backward pass of its own."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], preserve_rng_state: bool, *arguments: Any) -> Any:
        ctx.function, ctx.random_state = function, get_rng_state() if preserve_rng_state else None
        ctx.narrow = state.autocast
        ctx.others = [None if isinstance(each, Tensor) else each for each in arguments]
        ctx.save_for_backward(*[each if isinstance(each, Tensor) else None for each in arguments])
        return function(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if state.partial_backward:
            raise RuntimeError(
                "checkpoint: use_reentrant=True works with neither autograd.grad() nor backward(inputs=...); "
                "pass use_reentrant=False"
            )
        leaves = [
            each if each is None else each.detach().requires_grad_(each.requires_grad) for each in ctx.saved_tensors
        ]
        with _second_run(ctx.random_state, ctx.narrow):
            result = ctx.function(*[other if leaf is None else leaf for leaf, other in zip(leaves, ctx.others)])
        pairs = [pair for pair in zip(result if isinstance(result, tuple) else [result], grads) if _is_live(pair[0])]
        if not pairs:
            raise RuntimeError("checkpoint: none of the function's outputs requires grad, so it needs no checkpoint")
        outputs, seeds = zip(*pairs)
        engine.backward(outputs, seeds)
        return None, None, *[leaf if leaf is None else leaf.grad for leaf in leaves]


def _is_live(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class _Complete(BaseException):
    """Ends the second run once it has made every saved tensor. The function's own handlers must not catch it."""


class _Gap:
    """What the graph holds instead of a saved tensor. The second run fills it, until its one use."""

    __slots__ = ("meta", "saved", "__weakref__")

    def __init__(self, tensor: Tensor) -> None:
        self.meta = tensor._layout.meta
        self.saved: Saved | None = None


class _Region:
    """The non-reentrant form: the first run records its graph as usual, with gaps for the saved tensors."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        random_state: Tensor | None,
        context: Context,
        early_stop: bool,
    ) -> None:
        self.function, self.random_state, self.context, self.early_stop = function, random_state, context, early_stop
        self.narrow = state.autocast
        # Through the hooks in force, so that an enclosing checkpoint drops these too.
        self.arguments = [
            (Saved(each, state.packing) if isinstance(each, Tensor) else each, history.edge_to(each))
            for each in arguments
        ]
        self.gaps: list[weakref.ref[_Gap]] = []

    def pack(self, tensor: Tensor) -> _Gap:
        gap = _Gap(tensor)
        self.gaps.append(weakref.ref(gap))
        return gap

    def unpack(self, gap: _Gap) -> Tensor:
        if gap.saved is None:
            self._run_again()
        saved, gap.saved = gap.saved, None
        if saved is None:
            raise CheckpointError("checkpoint: the function saved fewer tensors when it ran again")
        return saved.load("checkpoint", None)

    def _run_again(self) -> None:
        remaining = self.gaps[::-1]

        def fill(tensor: Tensor) -> Tensor:
            if not remaining:
                raise CheckpointError("checkpoint: the function saved more tensors when it ran again")
            gap, tensor = remaining.pop()(), tensor.detach()
            if gap is not None:
                if gap.meta is not tensor._layout.meta:
                    raise CheckpointError(
                        f"checkpoint: the function saved a tensor with {gap.meta}, but one with "
                        f"{tensor._layout.meta} when it ran again; it must do the same both times"
                    )
                gap.saved = Saved(tensor, None)
            if self.early_stop and not remaining:
                raise _Complete
            return tensor

        arguments = [each.load("checkpoint", edge) if type(each) is Saved else each for each, edge in self.arguments]
        hooks = saved_tensors_hooks(fill, lambda tensor: tensor)
        with _second_run(self.random_state, self.narrow), self.context, hooks, contextlib.suppress(_Complete):
            self.function(*arguments)


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: Callable[[], tuple[Context, Context]] | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, keeping only its arguments for the backward pass. Prefer `use_reentrant=False`.

    `context_fn` gives a context manager for each of the two runs. Shapes and dtypes are always compared between them.
    """
    if debug or determinism_check not in ("default", "none"):
        raise ValueError("checkpoint: debug must be False, and determinism_check either 'default' or 'none'")
    if use_reentrant is None:
        warnings.warn("checkpoint: pass use_reentrant explicitly. It is taken as True; False is better.", stacklevel=2)
    if state.tracer is not None and context_fn is None:
        # The compiler repeats the ops themselves, so the function need not run again.
        with state.tracer.recomputed():
            return function(*args, **kwargs)
    if state.tracer is not None and preserve_rng_state:
        state.tracer.refuse("gives checkpoint a context_fn", "leave it out, or pass preserve_rng_state=False")
    if use_reentrant or use_reentrant is None:
        if kwargs or context_fn is not None:
            raise ValueError("checkpoint: keyword arguments and context_fn need use_reentrant=False")
        if state.grad_enabled and not any(map(_is_live, args)):
            warnings.warn(
                "checkpoint: None of the inputs have requires_grad=True. Gradients will be None", stacklevel=2
            )
        return CheckpointFunction.apply(function, preserve_rng_state, *args)
    first, second = context_fn() if context_fn else (contextlib.nullcontext(), contextlib.nullcontext())
    with contextlib.ExitStack() as stack:
        if state.grad_enabled:
            random_state = get_rng_state() if preserve_rng_state else None
            region = _Region(functools.partial(function, **kwargs), args, random_state, second, early_stop)
            stack.enter_context(saved_tensors_hooks(region.pack, region.unpack))
        stack.enter_context(first)
        return function(*args, **kwargs)


def _run_in_turn(functions: Sequence[Callable[[Any], Any]], value: Any) -> Any:
    for function in functions:
        value = function(value)
    return value


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Runs the functions in turn, in `segments` groups, each a checkpoint except the last."""
    steps = list(functions)
    if not 1 <= segments <= len(steps):
        raise ValueError(f"checkpoint_sequential: segments must be from 1 to {len(steps)}, but got {segments}")
    size = len(steps) // segments
    last = size * (segments - 1)
    for start in range(0, last, size):
        segment = functools.partial(_run_in_turn, steps[start : start + size])
        input = checkpoint(segment, input, use_reentrant=use_reentrant, preserve_rng_state=preserve_rng_state)
    return _run_in_turn(steps[last:], input)
