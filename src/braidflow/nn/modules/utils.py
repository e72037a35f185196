"""Sizes that are given once for all dimensions, or once for each, and prefixes of state-dict keys."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

Sizes = int | Iterable[int]


def _ntuple(n: int) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(value) if isinstance(value, Iterable) else (value,) * n


_single, _pair, _triple, _quadruple = (_ntuple(n) for n in (1, 2, 3, 4))


def consume_prefix_in_state_dict_if_present(state_dict: dict[str, Any], prefix: str) -> None:
    """Removes `prefix` from the keys that have it, in place."""
    for key in [key for key in state_dict if key.startswith(prefix)]:
        state_dict[key.removeprefix(prefix)] = state_dict.pop(key)
    metadata = getattr(state_dict, "_metadata", {})
    for key in [key for key in metadata if key and (key + ".").startswith(prefix)]:
        metadata[key[len(prefix) :]] = metadata.pop(key)
