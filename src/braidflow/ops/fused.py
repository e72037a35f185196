"""Elementwise functions written once, as formulas that serve both kernels and tensors.

A formula takes a library and then its operands. With the kernel library it is one kernel; with `braidflow` itself
it is the op's decomposition, which autograd can differentiate.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from braidflow.core.op import Op, Rule
from braidflow.kernel import math, transcendental
from braidflow.ops import namespace
from braidflow.ops.families import Promotion, elementwise, floating, require_tensor
from braidflow.tensor import Tensor, apply, apply_into

_KERNEL_LIBRARY = SimpleNamespace(
    where=math.select,
    abs=math.absolute,
    clamp_min=math.maximum,
    clamp_max=math.minimum,
    **{name: getattr(transcendental, name) for name in ("exp", "expm1", "log1p", "erf", "tanh", "sigmoid")},
)


def fused(name: str, inputs: Sequence[str], formula: Rule, gradient: Any, promotion: Promotion, **options: Any) -> Op:
    expression, decomposition = partial(formula, _KERNEL_LIBRARY), partial(formula, namespace)
    return elementwise(name, inputs, expression, gradient, None, promotion, decomposition=decomposition, **options)


def derivative(name: str, formula: Rule, numbers: Sequence[str] = ()) -> Callable[..., Tensor]:
    """The backward pass of an op as one kernel: `formula(library, grad, saved tensor, *numbers)`."""
    inputs = ["incoming", "saved", *numbers]
    op = fused(f"{name}_backward", inputs, formula, None, floating, linear=[["incoming"]], weak=numbers)
    return lambda *operands: apply(op, operands)


def activation(
    name: str, formula: Rule, gradient: Rule, numbers: Sequence[str] = (), promotion: Promotion = floating
) -> Callable[..., Tensor]:
    """`formula(library, input, *numbers)` as a function of the input and the numbers, which can work in place."""
    op = fused(name, ["input", *numbers], formula, [gradient], promotion, weak=numbers)

    def function(*inputs: Any, inplace: bool = False) -> Tensor:
        input = require_tensor(name, inputs[0])
        return apply_into(op, input, inputs) if inplace else apply(op, inputs)

    return function
