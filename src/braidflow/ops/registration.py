"""Publishes a function as `braidflow.<name>` and as a Tensor method, with its in-place and `out=` forms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

from braidflow.core import dtypes
from braidflow.core.frames import overlaps_itself
from braidflow.core.meta import contiguous_layout
from braidflow.core.placement import distribution
from braidflow.ops import functional_namespace, namespace
from braidflow.tensor import Tensor, memory
from braidflow.tensor.autocast import call_in
from braidflow.tensor.dispatch import is_recording
from braidflow.tensor.methods import TensorMethods

F = TypeVar("F", bound=Callable[..., Any])
# The function's name, a destination, the result that goes there, and the arguments.
OutCheck = Callable[[str, Tensor, Tensor, Sequence[Any]], None]


def export(name: str, value: Any, module: Any = namespace) -> None:
    """Adds any object to the `braidflow` namespace, or to `functional_namespace`."""
    if name in module.__all__:
        raise ValueError(f"{name} is exported twice")
    setattr(module, name, value)
    module.__all__.append(name)


def functional(function: F) -> F:
    """A function of `braidflow.nn.functional`."""
    export(function.__name__, function, functional_namespace)
    return function


def attach(name: str, value: Any) -> None:
    """Adds a method or a property to Tensor."""
    if name in vars(TensorMethods) or name in vars(Tensor):
        raise ValueError(f"Tensor.{name} is defined twice")
    setattr(TensorMethods, name, value)


def method(function: F) -> F:
    """A Tensor method with no function of the same name."""
    attach(function.__name__, function)
    return function


@overload
def public(function: F, /) -> F: ...
@overload
def public(
    *, method: bool = True, out: bool | Sequence[OutCheck] = False, inplace: bool = False, aliases: Sequence[str] = ()
) -> Callable[[F], F]: ...
def public(
    function: Any = None,
    /,
    *,
    method: bool = True,
    out: bool | Sequence[OutCheck] = False,
    inplace: bool = False,
    aliases: Sequence[str] = (),
) -> Any:
    """`out` and `inplace` derive those forms by computing the result and copying it. `out` may list checks."""

    def register(function: F) -> F:
        is_factory = "device" in (function.__kwdefaults__ or ())
        placed = _with_placement(function) if is_factory else function
        exported = with_out(placed, () if isinstance(out, bool) else out, is_factory) if out else placed
        for name in (function.__name__, *aliases):
            export(name, exported)
            if method:
                attach(name, function)
            if inplace:
                attach(name + "_", _in_place(function))
        return function

    return register if function is None else register(function)


def prepare_out(name: str, out: Tensor, shape: Sequence[int], inputs: Sequence[Any]) -> Tensor:
    """Gives `out` the result's shape."""
    if is_recording(out, *inputs):
        raise RuntimeError(
            f"{name}(): functions with out=... arguments don't support automatic differentiation, "
            "but one of the arguments requires grad."
        )
    if out.shape != shape:
        same_size = out.numel() == contiguous_layout(tuple(shape), out.dtype).meta.numel and out.is_contiguous()
        layout = contiguous_layout(tuple(shape), out.dtype, out.device)
        memory.rebind(out, out.view(shape) if same_size else memory.allocate(layout, name))
    return out


def _check_cast(name: str, result: Tensor, destination: Tensor) -> None:
    if not dtypes.can_cast(result.dtype, destination.dtype):
        raise RuntimeError(f"{name}: result type {result.dtype} can't be cast to the output type {destination.dtype}")


def _with_placement(function: Callable[..., Any]) -> Callable[..., Any]:
    """A factory that takes a device takes a placement and an SBP too."""

    @functools.wraps(function)
    def call(*arguments: Any, placement: Any = None, sbp: Any = None, **keywords: Any) -> Any:
        if placement is None and sbp is None:
            return function(*arguments, **keywords)
        if keywords.pop("device", None) is not None:
            raise TypeError(f"{function.__name__}() takes either a device, or a placement and an sbp")
        where, wanted = distribution(function.__name__, placement, sbp), keywords.pop("requires_grad", False)
        # Not every factory can make its result in pieces, and one that copies a tensor keeps that one's SBP.
        result = function(*arguments, device=where, **keywords).to_global(where.placement, where.sbp)
        return result.requires_grad_() if wanted else result

    return call


def exact_type(name: str, out: Tensor, result: Tensor, arguments: Sequence[Any]) -> None:
    if out.dtype is not result.dtype:
        raise RuntimeError(f"{name}: Expected out tensor to have dtype {result.dtype}, but got {out.dtype} instead")


def _overlap(first: Tensor, second: Tensor, count: int) -> bool:
    """With `count` elements in the second. As in PyTorch, tensors with gaps are given the benefit of the doubt."""
    if first._storage is None or first._storage is not second._storage:
        return first is second
    starts = [each._offset * each.itemsize for each in (first, second)]
    ends = [starts[0] + first.nbytes, starts[1] + count * second.itemsize]
    return first is second or (first.is_contiguous() and second.is_contiguous() and max(starts) < min(ends))


def apart(name: str, out: Tensor, result: Tensor, arguments: Sequence[Any]) -> None:
    if overlaps_itself(out._layout):
        raise RuntimeError(f"{name}: unsupported operation: elements of out share one memory location; clone() it")
    for each in arguments if result.numel() else ():
        if isinstance(each, tuple | list):
            apart(name, out, result, each)
        elif isinstance(each, Tensor) and _overlap(each, out, result.numel()):
            raise RuntimeError(f"{name}: unsupported operation: out shares memory with an input; clone() the input")


def _leaves_type_to(out: Tensor, arguments: Sequence[Any], keywords: dict[str, Any]) -> bool:
    """Whether a factory computes in its destination's type. Not all can in a complex one."""
    has_own = keywords.get("dtype") is not None or any(
        isinstance(each, Tensor) for each in (*arguments, *keywords.values())
    )
    return not has_own and not out.is_complex()


def with_out(
    function: Callable[..., Any], checks: Sequence[OutCheck] = (), is_factory: bool = False
) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, out: Any = None, **keywords: Any) -> Any:
        if out is None:
            return function(*arguments, **keywords)
        if is_factory and _leaves_type_to(out, arguments, keywords):
            keywords["dtype"] = out.dtype
        # A destination fixes the type, so this form and the in-place one are left alone by autocast.
        result = call_in(None, function, *arguments, **keywords)
        pairs = zip(out, result, strict=True) if isinstance(result, tuple) else [(out, result)]
        for destination, value in pairs:
            for check in checks:
                check(function.__name__, destination, value, [*arguments, *keywords.values()])
            _check_cast(function.__name__, value, destination)
            prepare_out(function.__name__, destination, value.shape, [value]).copy_(value)
        return tuple(out) if isinstance(result, tuple) else out

    call.takes_out = True  # type: ignore[attr-defined]
    return call


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__name__ + "_"

    @functools.wraps(function)
    def call(self: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        # The gradient may need the value that is about to be overwritten.
        source = self.clone() if is_recording(self, *arguments, *keywords.values()) else self
        result = call_in(None, function, source, *(source if each is self else each for each in arguments), **keywords)
        _check_cast(name, result, self)
        if result.shape != self.shape:
            raise RuntimeError(
                f"{name}: the result has shape {list(result.shape)}, not the tensor's {list(self.shape)}"
            )
        return self.copy_(result)

    call.__name__ = name
    return call
