"""Activation functions."""

from __future__ import annotations

import numpy as np

from braidflow.core.op import Op
from braidflow.kernel import math
from braidflow.ops.families import elementwise, numeric, unary
from braidflow.tensor import apply

RELU_BACKWARD: Op = elementwise(
    "relu_backward",
    ["incoming", "activation"],
    lambda incoming, activation: math.select(activation <= 0, 0, incoming),
    [lambda grad, activation: apply(RELU_BACKWARD, (grad, activation)), lambda grad: grad.new_zeros(grad.shape)],
    lambda incoming, activation: np.where(activation <= 0, 0, incoming),
    linear=[["incoming"]],
)
relu = unary(
    "relu",
    lambda x: math.select(x < 0, 0, x),
    lambda grad, result: apply(RELU_BACKWARD, (grad, result)),
    lambda x: np.where(x < 0, 0, x),
    numeric,
)
