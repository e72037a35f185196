"""Data loading and other utilities."""

from braidflow.utils import checkpoint, data

__all__ = ["checkpoint", "data"]
