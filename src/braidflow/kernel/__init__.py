"""The kernel language: running a kernel's Python function emits typed IR, which a target turns into code."""

from braidflow.kernel.builder import Builder
from braidflow.kernel.compiler import Kernel, kernel
from braidflow.kernel.values import Pointer, Value, Variable

__all__ = ["Builder", "Kernel", "Pointer", "Value", "Variable", "kernel"]
