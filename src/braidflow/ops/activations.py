"""Activation functions."""

from __future__ import annotations

import numpy as np

from braidflow.core.op import Op
from braidflow.kernel import math, transcendental
from braidflow.ops import functional_namespace
from braidflow.ops.families import elementwise, numeric, unary
from braidflow.ops.registration import export, functional
from braidflow.tensor import Tensor, apply

RELU_BACKWARD: Op = elementwise(
    "relu_backward",
    ["incoming", "activation"],
    lambda incoming, activation: math.select(activation <= 0, 0, incoming),
    [lambda grad, activation: apply(RELU_BACKWARD, (grad, activation)), lambda grad: grad.new_zeros(grad.shape)],
    lambda incoming, activation: np.where(activation <= 0, 0, incoming),
    linear=[["incoming"]],
)
_relu = unary(
    "relu",
    lambda x: math.select(x < 0, 0, x),
    lambda grad, result: apply(RELU_BACKWARD, (grad, result)),
    lambda x: np.where(x < 0, 0, x),
    numeric,
)
sigmoid = unary(
    "sigmoid",
    lambda x: 1 / (1 + transcendental.exp(-x)),
    lambda grad, result: grad * (1 - result) * result,
    lambda x: 1 / (1 + np.exp(-x)),
)
tanh = unary("tanh", transcendental.tanh, lambda grad, result: grad * (1 - result * result), np.tanh)


@functional
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return input.relu_() if inplace else _relu(input)


for _function in (sigmoid, tanh):
    export(_function.__name__, _function, functional_namespace)
