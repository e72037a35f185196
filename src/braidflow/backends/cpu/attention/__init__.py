"""Attention by blocks of queries and keys, so that the matrix of scores never exists."""

from braidflow.backends.cpu.attention import launch

__all__ = ["launch"]
