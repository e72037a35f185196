"""Turns mixed precision on and off. Which op runs in which type is in `tensor.autocast`."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

from braidflow.backends.cuda import presence
from braidflow.core import dtypes
from braidflow.core.devices import ACCELERATORS, alternatives, device
from braidflow.tensor.autocast import DeviceTypes, call_in, cast
from braidflow.tensor.state import state

__all__ = [
    "autocast",
    "autocast_decrement_nesting",
    "autocast_increment_nesting",
    "clear_autocast_cache",
    "get_autocast_cpu_dtype",
    "get_autocast_dtype",
    "get_autocast_gpu_dtype",
    "is_autocast_cache_enabled",
    "is_autocast_cpu_enabled",
    "is_autocast_enabled",
    "set_autocast_cache_enabled",
    "set_autocast_cpu_dtype",
    "set_autocast_cpu_enabled",
    "set_autocast_dtype",
    "set_autocast_enabled",
    "set_autocast_gpu_dtype",
]

_DEFAULT_TYPES = {"cpu": dtypes.bfloat16, "xla": dtypes.bfloat16, "hpu": dtypes.bfloat16} | dict.fromkeys(
    [*ACCELERATORS, "mps", "xpu"], dtypes.float16
)


class _Settings(threading.local):
    """What is only reported back. Ops read `state.autocast`, which has a device's type while its autocast is on."""

    def __init__(self) -> None:
        self.types = dict(_DEFAULT_TYPES)
        self.enabled: dict[str, bool] = {}
        self.caches = True
        self.nesting = 0
        # What each open `autocast` will restore. They are here so that threads can share a decorated function.
        self.outer: list[tuple[Any, ...]] = []


_settings = _Settings()


def _kind(device_type: str) -> str:
    if not isinstance(device_type, str):
        raise TypeError(f"autocast: device_type must be a string such as 'cpu', but got {device_type!r}")
    return device(device_type).type


def _supported(device_type: str) -> str:
    kind = _kind(device_type)
    if kind not in _DEFAULT_TYPES:
        raise RuntimeError(
            f"autocast: unsupported device_type {device_type!r}; use {alternatives(DeviceTypes._fields)}"
        )
    return kind


def _active(kind: str) -> dtypes.dtype | None:
    return getattr(state.autocast, kind, None)


def _activate(kind: str, dtype: dtypes.dtype | None) -> None:
    types = (state.autocast or DeviceTypes())._replace(**{kind: dtype})
    state.autocast = types if any(types) else None


def is_autocast_available(device_type: str) -> bool:
    return _kind(device_type) in _DEFAULT_TYPES


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """As in PyTorch, the default asks about CUDA: pass "cpu"."""
    kind = _supported(device_type)
    return _active(kind) is not None if kind in DeviceTypes._fields else _settings.enabled.get(kind, False)


def set_autocast_enabled(device_type: str | bool, enabled: bool | None = None) -> None:
    """A flag alone is CUDA's."""
    if isinstance(device_type, bool):
        return set_autocast_enabled("cuda", device_type)
    if not isinstance(enabled, bool):
        raise TypeError(f"set_autocast_enabled: enabled must be True or False, but got {enabled!r}")
    kind = _supported(device_type)
    if kind in DeviceTypes._fields:
        _activate(kind, get_autocast_dtype(kind) if enabled else None)
    else:
        _settings.enabled[kind] = enabled


def get_autocast_dtype(device_type: str) -> dtypes.dtype:
    kind = _supported(device_type)
    return _active(kind) or _settings.types[kind]


def set_autocast_dtype(device_type: str, dtype: dtypes.dtype) -> None:
    if not isinstance(dtype, dtypes.dtype):
        raise TypeError(f"autocast: dtype must be a dtype such as braidflow.bfloat16, but got {dtype!r}")
    kind = _supported(device_type)
    _settings.types[kind] = dtype
    if _active(kind) is not None:
        _activate(kind, dtype)


is_autocast_cpu_enabled = functools.partial(is_autocast_enabled, "cpu")
set_autocast_cpu_enabled = functools.partial(set_autocast_enabled, "cpu")
get_autocast_cpu_dtype = functools.partial(get_autocast_dtype, "cpu")
set_autocast_cpu_dtype = functools.partial(set_autocast_dtype, "cpu")
get_autocast_gpu_dtype = functools.partial(get_autocast_dtype, "cuda")
set_autocast_gpu_dtype = functools.partial(set_autocast_dtype, "cuda")


def is_autocast_cache_enabled() -> bool:
    return _settings.caches


def set_autocast_cache_enabled(enabled: bool) -> None:
    """A speed hint with no effect: a weight is cast at each use, so its cast is never out of date."""
    _settings.caches = bool(enabled)


def clear_autocast_cache() -> None:
    """No cast is kept, so there is nothing to clear."""


def autocast_increment_nesting() -> int:
    _settings.nesting += 1
    return _settings.nesting


def autocast_decrement_nesting() -> int:
    _settings.nesting -= 1
    return _settings.nesting


class autocast:
    """A context manager or decorator. Within it, products and convolutions run in `dtype`, and losses in float32."""

    def __init__(
        self,
        device_type: str,
        dtype: dtypes.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if not isinstance(device_type, str):
            raise ValueError(f"autocast: device_type must be a string such as 'cpu', but got {device_type!r}")
        self.device = _supported(device_type)
        self.fast_dtype = get_autocast_dtype(self.device) if dtype is None else dtype
        if not isinstance(self.fast_dtype, dtypes.dtype) or not isinstance(enabled, bool):
            raise TypeError(f"autocast: expected a dtype and True or False, but got {dtype=} and {enabled=}")
        if enabled and self.device == "cuda" and not presence.is_available():
            warnings.warn("CUDA is not available. Disabling autocast; device_type='cpu' has it.", stacklevel=2)
            enabled = False
        elif enabled and self.fast_dtype not in (dtypes.bfloat16, dtypes.float16):
            warnings.warn(f"autocast supports bfloat16 and float16, not {dtype}. Disabling autocast.", stacklevel=2)
            enabled = False
        self._enabled = enabled
        self._cache_enabled = _settings.caches if cache_enabled is None else cache_enabled

    def __enter__(self) -> autocast:
        _settings.outer.append((state.autocast, dict(_settings.types), dict(_settings.enabled), _settings.caches))
        set_autocast_dtype(self.device, self.fast_dtype)
        set_autocast_enabled(self.device, self._enabled)
        set_autocast_cache_enabled(self._cache_enabled)
        autocast_increment_nesting()
        return self

    def __exit__(self, *exception: object) -> None:
        autocast_decrement_nesting()
        state.autocast, _settings.types, _settings.enabled, _settings.caches = _settings.outer.pop()

    def __call__(self, func: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(func):
            raise TypeError(f"autocast decorates a callable, but got {type(func).__name__}; use `with autocast(...):`")

        @functools.wraps(func)
        def call(*arguments: Any, **keywords: Any) -> Any:
            with self:
                return func(*arguments, **keywords)

        return call


def _cast_within(value: Any, types: DeviceTypes) -> Any:
    if isinstance(value, dict):
        return {key: _cast_within(each, types) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_cast_within(each, types) for each in value)
    return cast(value, types)


def _check_device_type(name: str, device_type: Any) -> None:
    if not isinstance(device_type, str):
        raise ValueError(f"{name}: device_type must be a string such as 'cpu', but got {device_type!r}")


def custom_fwd(fwd: Any = None, *, device_type: str, cast_inputs: dtypes.dtype | None = None) -> Any:
    """Decorates a Function's `forward`. With `cast_inputs`, it gets tensors of that type and runs without autocast."""
    _check_device_type("custom_fwd", device_type)
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *arguments: Any, **keywords: Any) -> Any:
        enabled = is_autocast_enabled(device_type)
        ctx._dtype, ctx._fwd_used_autocast = get_autocast_dtype(device_type), enabled and cast_inputs is None
        if cast_inputs is None or _active(_kind(device_type)) is None:
            return fwd(ctx, *arguments, **keywords)
        types = DeviceTypes(**{_kind(device_type): cast_inputs})
        return call_in(None, fwd, ctx, *_cast_within(arguments, types), **_cast_within(keywords, types))

    return forward


def custom_bwd(bwd: Any = None, *, device_type: str) -> Any:
    """Decorates a Function's `backward`, which then runs with the autocast that its `custom_fwd` had."""
    _check_device_type("custom_bwd", device_type)
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *grads: Any) -> Any:
        if not hasattr(ctx, "_fwd_used_autocast"):
            raise AttributeError("custom_bwd: decorate the Function's forward with custom_fwd too")
        with autocast(device_type, ctx._dtype, ctx._fwd_used_autocast):
            return bwd(ctx, *grads)

    return backward
