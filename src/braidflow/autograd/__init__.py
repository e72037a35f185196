"""Automatic differentiation."""

from braidflow.tensor.engine import backward, grad
from braidflow.tensor.grad_mode import *
