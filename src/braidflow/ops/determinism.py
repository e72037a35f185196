"""PyTorch's switch for deterministic algorithms. Our own kernels always are, so it concerns cuDNN alone."""

from __future__ import annotations

from braidflow.backends import cudnn
from braidflow.ops.registration import public

_warn_only = False


@public(method=False)
def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Unlike PyTorch's, it does not make `empty` fill its result."""
    global _warn_only
    if not isinstance(mode, bool) or not isinstance(warn_only, bool):
        raise TypeError(f"use_deterministic_algorithms: expected bools, but got {mode=} and {warn_only=}")
    cudnn.all_deterministic, _warn_only = mode, warn_only


@public(method=False)
def are_deterministic_algorithms_enabled() -> bool:
    return cudnn.all_deterministic


@public(method=False)
def is_deterministic_algorithms_warn_only_enabled() -> bool:
    return _warn_only
