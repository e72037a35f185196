"""The tensor, its one dispatch path, views and autograd."""

from braidflow.tensor.dispatch import apply, apply_into
from braidflow.tensor.tensor import Tensor

__all__ = ["Tensor", "apply", "apply_into"]
