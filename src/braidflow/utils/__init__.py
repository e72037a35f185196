"""Data loading and other utilities."""

from braidflow.utils import checkpoint, data, dlpack

__all__ = ["checkpoint", "data", "dlpack"]
