"""Mixed precision, the first step of dispatch. A public function names its policy with one of these decorators.

The casts are ordinary ops, so they are differentiated and traced. The function's body runs with autocast off.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from braidflow._native import Handle
from braidflow.core import dtypes
from braidflow.core.devices import ACCELERATORS
from braidflow.tensor.state import Scope, state

F = TypeVar("F", bound=Callable[..., Any])

_ELIGIBLE = frozenset([dtypes.float32, dtypes.bfloat16, dtypes.float16])
_KINDS = ("cpu", *ACCELERATORS)


class DeviceTypes(collections.namedtuple("DeviceTypes", _KINDS, defaults=[None] * len(_KINDS))):  # type: ignore[misc]
    """The type that each kind of device's tensors are cast to. None leaves them as they are."""

    __slots__ = ()
    cpu: dtypes.dtype | None


def everywhere(dtype: dtypes.dtype) -> DeviceTypes:
    return DeviceTypes(*[dtype] * len(_KINDS))


def where_enabled(dtype: dtypes.dtype) -> DeviceTypes:
    """This type on the devices whose autocast is on."""
    active: tuple[Any, ...] = state.autocast or ()
    return DeviceTypes(*[narrow and dtype for narrow in active])


def casting_to(types: DeviceTypes | None) -> Scope:
    """Autocast with these narrow types, or none."""
    return Scope("autocast", types)


def is_eligible(value: Any) -> bool:
    """Whoever chose float64 meant it, and meta tensors have no autocast."""
    return isinstance(value, Handle) and value._layout.meta.dtype in _ELIGIBLE and value._storage is not None


def cast(value: Any, types: DeviceTypes) -> Any:
    dtype = getattr(types, value._layout.meta.device.type, types.cpu) if is_eligible(value) else None
    if dtype is None:
        return value
    # A graph's stand-in for a parameter may have another SBP, which the result must follow.
    return (value if state.tracer is None or value.dtype is dtype else state.tracer.stand_in(value)).to(dtype)


def call_in(types: DeviceTypes | None, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Calls the function with autocast off and its eligible arguments cast. None leaves them as they are."""
    outer, state.autocast = state.autocast, None
    try:
        if types is None:
            return function(*arguments, **keywords)
        return function(
            *[cast(each, types) for each in arguments], **{name: cast(each, types) for name, each in keywords.items()}
        )
    finally:
        state.autocast = outer


def _policy(choose: Callable[..., DeviceTypes | None]) -> Callable[[F], F]:
    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if state.autocast is None:
                return function(*arguments, **keywords)
            return call_in(choose(*arguments, *keywords.values()), function, *arguments, **keywords)

        return call

    return decorate


def _widest(*values: Any) -> DeviceTypes | None:
    found = [each.dtype for each in values if is_eligible(each)]
    return where_enabled(functools.reduce(dtypes.promote_types, found)) if found else None


def lower_precision(function: F) -> F:
    """Runs in the narrow type."""
    return _policy(lambda *values: state.autocast)(function)


def full_precision(function: F) -> F:
    """Runs in float32."""
    return _policy(lambda *values: where_enabled(dtypes.float32))(function)


def widest_precision(function: F) -> F:
    """Runs in the widest type among its arguments."""
    return _policy(_widest)(function)


def own_precision(function: F) -> F:
    """Runs in its arguments' types, although it is made of functions that autocast would change."""
    return _policy(lambda *values: None)(function)
