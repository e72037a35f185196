"""Written by tools/write_stubs.py."""

import builtins
from collections.abc import Sequence
from typing import Any

import numpy as np

from braidflow._native import Handle
from braidflow.core import dtypes
from braidflow.tensor.tensor import Tensor


__all__ = [
]
