"""Building a module without paying for its initial values."""

from __future__ import annotations

from typing import Any, TypeVar

from braidflow.nn.modules.module import Module

Built = TypeVar("Built", bound=Module)


def skip_init(module_cls: type[Built], *arguments: Any, device: Any = None, **keywords: Any) -> Built:
    """A module whose tensors hold undefined values. Its class must accept `device`."""
    return module_cls(*arguments, device="meta", **keywords).to_empty(device=device or "cpu")
