"""The base class of every layer and network."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from braidflow.backends.cuda import presence
from braidflow.core import dtypes
from braidflow.core.sbp import broadcast
from braidflow.nn.modules.graph_module import GraphModule
from braidflow.nn.modules.hooks import EVERY_MODULE, CallHooks, Hook, call_with_hooks, options_from_pytorch, register
from braidflow.nn.modules.state import _EXTRA_STATE_KEY_SUFFIX, ModuleState, _IncompatibleKeys  # noqa: F401
from braidflow.nn.modules.tree import REGISTRATION_HOOKS
from braidflow.ops.copying import parse_destination
from braidflow.ops.creation import empty_like
from braidflow.tensor import Tensor
from braidflow.tensor.grad_mode import no_grad
from braidflow.tensor.nodes import RemovableHandle
from braidflow.tensor.state import state

__all__ = ["Module"]

Self = TypeVar("Self", bound="Module")

_global_hooks = EVERY_MODULE._hook_options
register_module_forward_pre_hook = EVERY_MODULE.register_forward_pre_hook
register_module_forward_hook = EVERY_MODULE.register_forward_hook
register_module_full_backward_pre_hook = EVERY_MODULE.register_full_backward_pre_hook
register_module_full_backward_hook = EVERY_MODULE.register_full_backward_hook


def register_module_parameter_registration_hook(hook: Hook) -> RemovableHandle:
    """`hook(module, name, parameter)` sees every new parameter of any module, and may return a replacement."""
    return register(REGISTRATION_HOOKS["_parameters"], hook)


def register_module_buffer_registration_hook(hook: Hook) -> RemovableHandle:
    return register(REGISTRATION_HOOKS["_buffers"], hook)


def register_module_module_registration_hook(hook: Hook) -> RemovableHandle:
    return register(REGISTRATION_HOOKS["_modules"], hook)


def _real_as(dtype: dtypes.dtype, tensor: Tensor) -> Tensor:
    """Unlike `Module.to`, it leaves complex tensors their imaginary parts."""
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


class Module(ModuleState, CallHooks):
    """Subclass it, assign parameters and other modules to attributes in `__init__`, and define `forward`."""

    training: bool
    # Set by a subclass whose further base classes need their `__init__` called.
    call_super_init = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if (arguments or keywords) and not self.call_super_init:
            raise TypeError(f"{type(self).__name__}: Module.__init__() takes no arguments")
        ModuleState.__init__(self)
        CallHooks.__init__(self)
        self.training = True
        if self.call_super_init:
            super(CallHooks, self).__init__(*arguments, **keywords)

    def _missing_forward(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError(f'Module [{type(self).__name__}] is missing the required "forward" function')

    # An attribute, so that type checkers let subclasses choose their own signature.
    forward: Callable[..., Any] = _missing_forward

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if state.tracer is not None:
            with state.tracer.calling(self, arguments):
                return call_with_hooks(self, *state.tracer.staged(self, (arguments, keywords)))
        if self._hook_options or _global_hooks:
            return call_with_hooks(self, arguments, keywords)
        return self.forward(*arguments, **keywords)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_hook_options" not in state:
            self._hook_options = options_from_pytorch(state)

    def compile(self, **options: Any) -> None:
        """Compiles this module's `forward` in place, so its state dict keeps its keys. See `braidflow.compile`."""
        compile = importlib.import_module("braidflow.compiler").compile
        vars(self)["forward"] = functools.partial(compile(type(self).forward, **options), self)

    def apply(self: Self, fn: Callable[[Module], Any]) -> Self:
        """Calls `fn` on every module of the tree, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self: Self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be True or False, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self: Self) -> Self:
        return self.train(False)

    def requires_grad_(self: Self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.detach_().zero_()

    def _apply(self: Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Converts every tensor. Parameters stay the same objects, so optimizers and tied weights still hold."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        with no_grad():
            for parameter in self._parameters.values():
                for tensor in () if parameter is None else (parameter, parameter.grad):
                    if tensor is not None and (converted := fn(tensor)) is not tensor:
                        tensor.data = converted
        self._buffers.update({name: fn(buffer) for name, buffer in self._buffers.items() if buffer is not None})
        return self

    def to(self: Self, *arguments: Any, **keywords: Any) -> Self:
        """As `Tensor.to`, in place. A dtype affects floating-point tensors, a memory format 4-D and 5-D ones."""
        if arguments and arguments[0] is GraphModule:
            return GraphModule(self)  # type: ignore[return-value]
        device, dtype, copy, memory_format = parse_destination(*arguments, **keywords)
        if copy:
            raise RuntimeError("Module.to() works in place and does not accept copy; use copy.deepcopy(module)")
        if dtype is not None and not dtype.is_differentiable:
            raise TypeError(f"Module.to() only accepts floating point dtypes, but got {dtype}")
        return self._apply(
            lambda tensor: tensor.to(
                device=device,
                dtype=dtype if tensor.dtype.is_differentiable else None,
                memory_format=memory_format if tensor.ndim in (4, 5) else None,
            )
        )

    def to_global(self: Self, placement: Any = None, sbp: Any = None) -> Self:
        """As `Tensor.to_global`, in place. A split leaves the tensors that lack its dimension broadcast."""
        self._refuse_sparse_gradients("to_global")
        given = sbp if sbp is None or isinstance(sbp, list | tuple) else [sbp]

        def convert(tensor: Tensor) -> Tensor:
            fitting = given and [
                broadcast if getattr(each, "dim", None) not in (None, *range(tensor.ndim)) else each for each in given
            ]
            return tensor.to_global(placement, fitting)

        return self._apply(convert)

    def to_local(self: Self) -> Self:
        self._refuse_sparse_gradients("to_local")
        return self._apply(lambda tensor: tensor.to_local())

    def _refuse_sparse_gradients(self, action: str) -> None:
        """Before any parameter has moved."""
        for name, parameter in self.named_parameters():
            if parameter.grad is not None and parameter.grad.is_sparse:
                raise NotImplementedError(f"{action}: {name} has a sparse gradient; call zero_grad() first")

    def to_empty(self: Self, *, device: Any, recurse: bool = True) -> Self:
        """Gives every tensor new memory on `device`, with undefined values."""
        return self._apply(lambda tensor: empty_like(tensor, device=device), recurse)

    def cpu(self: Self) -> Self:
        return self.to("cpu")

    def cuda(self: Self, device: Any = None) -> Self:
        return self.to(presence.context_of(device).device)

    def float(self: Self) -> Self:
        return self._apply(functools.partial(_real_as, dtypes.float32))

    def double(self: Self) -> Self:
        return self._apply(functools.partial(_real_as, dtypes.float64))

    def half(self: Self) -> Self:
        return self._apply(functools.partial(_real_as, dtypes.float16))

    def bfloat16(self: Self) -> Self:
        return self._apply(functools.partial(_real_as, dtypes.bfloat16))

    def type(self: Self, dst_type: Any) -> Self:
        """Converts every tensor, integer ones too."""
        return self._apply(lambda tensor: tensor.type(dst_type))

    def share_memory(self: Self) -> Self:
        return self._apply(lambda tensor: tensor.share_memory_())

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        """Override it to show the layer's settings when it is printed."""
        return ""

    def _child_reprs(self) -> list[tuple[str, str]]:
        return [(name, repr(child)) for name, child in self._modules.items()]

    def __repr__(self) -> str:
        settings = self.extra_repr()
        children = [f"({name}): {text}" for name, text in self._child_reprs()]
        if children or "\n" in settings:
            body = "\n".join([settings, *children] if settings else children)
            settings = "\n  " + body.replace("\n", "\n  ") + "\n"
        return f"{self._get_name()}({settings})"
