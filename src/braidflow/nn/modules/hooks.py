"""Hooks around a module's call: their registration, for one module or for all, and the call that runs them."""

from __future__ import annotations

import functools
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from braidflow.nn.modules.backward_hooks import BackwardWatch
from braidflow.tensor.nodes import RemovableHandle

Hook = Callable[..., Any]
HookTable = OrderedDict[int, Hook]


def register(
    table: HookTable, hook: Hook, prepend: bool = False, options: dict[int, set[str]] | None = None, **flags: bool
) -> RemovableHandle:
    """Adds the hook to `table`, and the names of the flags that are set to `options`."""
    options = {} if options is None else options
    handle = RemovableHandle(table, options)
    # An unpickled module brings the ids of another process.
    while handle.id in table or handle.id in options:
        handle = RemovableHandle(table, options)
    table[handle.id] = hook
    table.move_to_end(handle.id, last=not prepend)
    options[handle.id] = {name for name, value in flags.items() if value}
    return handle


class CallHooks:
    """The hooks of one call site: a module, or `EVERY_MODULE`."""

    def __init__(self) -> None:
        self._forward_pre_hooks: HookTable = OrderedDict()
        self._forward_hooks: HookTable = OrderedDict()
        self._backward_pre_hooks: HookTable = OrderedDict()
        self._backward_hooks: HookTable = OrderedDict()
        # Has an entry for every hook above, so one test tells whether a call can skip them all.
        self._hook_options: dict[int, set[str]] = {}

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args)` may return new arguments; `hook(module, args, kwargs)` may return the new pair."""
        return register(self._forward_pre_hooks, hook, prepend, self._hook_options, with_kwargs=with_kwargs)

    def register_forward_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """`hook(module, args, [kwargs,] output)` may return a new output. `always_call` runs it after an error too."""
        return register(
            self._forward_hooks, hook, prepend, self._hook_options, with_kwargs=with_kwargs, always_call=always_call
        )

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_output)` may return the gradients to use instead."""
        return register(self._backward_pre_hooks, hook, prepend, self._hook_options)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_input, grad_output)` may return a new `grad_input`, one for each positional argument."""
        return register(self._backward_hooks, hook, prepend, self._hook_options)

    def register_backward_hook(self, hook: Hook) -> RemovableHandle:
        """The older form of `register_full_backward_hook`: its `grad_input` is that of the module's last op."""
        return self.register_forward_hook(functools.partial(_hook_last_op, hook))


def _hook_last_op(hook: Hook, module: Any, arguments: Any, output: Any) -> None:
    first = output[0] if isinstance(output, tuple | list) else output
    if getattr(first, "grad_fn", None) is not None:
        first.grad_fn.register_hook(functools.partial(hook, module))


EVERY_MODULE = CallHooks()


def options_from_pytorch(state: dict[str, Any]) -> dict[int, set[str]]:
    """`_hook_options` for a module that PyTorch pickled, which has a table for each flag instead."""
    flags = {
        "_forward_pre_hooks_with_kwargs": "with_kwargs",
        "_forward_hooks_with_kwargs": "with_kwargs",
        "_forward_hooks_always_called": "always_call",
    }
    keys = [key for table in vars(EVERY_MODULE) for key in state.get(table, ())]
    return {key: {flag for table, flag in flags.items() if key in state.get(table, ())} for key in keys}


def _listed(module: CallHooks, table: str) -> list[tuple[Hook, set[str]]]:
    return [
        (hook, owner._hook_options.get(key, set()))
        for owner in (EVERY_MODULE, module)
        for key, hook in getattr(owner, table).items()
    ]


def _run_pre_hook(module: Any, hook: Hook, flags: set[str], args: Any, kwargs: Any) -> tuple[Any, Any]:
    result = hook(module, args, kwargs) if "with_kwargs" in flags else hook(module, args)
    if result is None:
        return args, kwargs
    if "with_kwargs" not in flags:
        return (result if isinstance(result, tuple) else (result,)), kwargs
    if not isinstance(result, tuple) or len(result) != 2:
        raise RuntimeError(f"a forward pre-hook with kwargs must return None or (args, kwargs), but got {result!r}")
    return result


def call_with_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    output = None
    remaining = None

    def run_next(queue: list[tuple[Hook, set[str]]]) -> Any:
        hook, flags = queue.pop(0)
        result = hook(module, args, kwargs, output) if "with_kwargs" in flags else hook(module, args, output)
        return output if result is None else result

    try:
        for hook, flags in _listed(module, "_forward_pre_hooks"):
            args, kwargs = _run_pre_hook(module, hook, flags, args, kwargs)
        backward = [
            [hook for hook, _ in _listed(module, table)] for table in ("_backward_pre_hooks", "_backward_hooks")
        ]
        watch = BackwardWatch(module, *backward) if any(backward) else None
        args = watch.watch_inputs(args) if watch else args
        output = module.forward(*args, **kwargs)
        remaining = _listed(module, "_forward_hooks")
        while remaining:
            output = run_next(remaining)
        return watch.watch_output(output) if watch else output
    except Exception:
        remaining = _listed(module, "_forward_hooks") if remaining is None else remaining
        remaining = [entry for entry in remaining if "always_call" in entry[1]]
        while remaining:
            try:
                output = run_next(remaining)
            except Exception as error:
                warnings.warn(f"an always_call hook failed while handling another error: {error}", stacklevel=3)
        raise
