"""Activation functions."""

from __future__ import annotations

from typing import Any

from braidflow.nn import functional as F
from braidflow.nn import init
from braidflow.nn.modules.attention import MultiheadAttention as MultiheadAttention
from braidflow.nn.modules.function_layer import FunctionLayer, calls
from braidflow.nn.modules.module import Module
from braidflow.nn.parameter import empty_parameter
from braidflow.tensor import Tensor

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "RReLU",
    "ReLU",
    "ReLU6",
    "SELU",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softmax2d",
    "Softmin",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Tanh",
    "Tanhshrink",
    "Threshold",
]


@calls("relu")
class ReLU(FunctionLayer):
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.relu(input, self.inplace)


@calls("leaky_relu")
class LeakyReLU(FunctionLayer):
    negative_slope: float = 0.01
    inplace: bool = False


@calls("rrelu", passed=("lower", "upper", "training", "inplace"))
class RReLU(FunctionLayer):
    lower: float = 1 / 8
    upper: float = 1 / 3
    inplace: bool = False


@calls("threshold")
class Threshold(FunctionLayer):
    threshold: float
    value: float
    inplace: bool = False


@calls("hardtanh")
class Hardtanh(FunctionLayer):
    min_val: float = -1.0
    max_val: float = 1.0
    inplace: bool = False

    def _configure(self, **options: Any) -> None:
        super()._configure(**options)
        if self.min_val >= self.max_val:
            raise AssertionError(f"Hardtanh: max_val={self.max_val} must be greater than min_val={self.min_val}")


@calls("hardtanh", shown="{marker}")
class ReLU6(Hardtanh):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__(0.0, 6.0, inplace)


@calls("elu")
class ELU(FunctionLayer):
    alpha: float = 1.0
    inplace: bool = False


@calls("celu")
class CELU(FunctionLayer):
    alpha: float = 1.0
    inplace: bool = False


@calls("selu")
class SELU(FunctionLayer):
    inplace: bool = False


@calls("silu")
class SiLU(FunctionLayer):
    inplace: bool = False


@calls("mish")
class Mish(FunctionLayer):
    inplace: bool = False


@calls("hardsigmoid", shown="")
class Hardsigmoid(FunctionLayer):
    inplace: bool = False


@calls("hardswish", shown="")
class Hardswish(FunctionLayer):
    inplace: bool = False


@calls("gelu")
class GELU(FunctionLayer):
    approximate: str = "none"


@calls("glu")
class GLU(FunctionLayer):
    dim: int = -1


@calls("sigmoid")
class Sigmoid(FunctionLayer):
    """1 / (1 + exp(-x))."""


@calls("logsigmoid")
class LogSigmoid(FunctionLayer):
    """log(sigmoid(x))."""


@calls("tanh")
class Tanh(FunctionLayer):
    """The hyperbolic tangent."""


@calls("tanhshrink")
class Tanhshrink(FunctionLayer):
    """x - tanh(x)."""


@calls("softsign")
class Softsign(FunctionLayer):
    """x / (1 + |x|)."""


@calls("softplus")
class Softplus(FunctionLayer):
    beta: float = 1.0
    threshold: float = 20.0


@calls("hardshrink", shown="{lambd}")
class Hardshrink(FunctionLayer):
    lambd: float = 0.5


@calls("softshrink", shown="{lambd}")
class Softshrink(FunctionLayer):
    lambd: float = 0.5


@calls("softmax")
class Softmax(FunctionLayer):
    dim: int | None = None


@calls("softmin")
class Softmin(FunctionLayer):
    dim: int | None = None


@calls("log_softmax")
class LogSoftmax(FunctionLayer):
    dim: int | None = None


class Softmax2d(Module):
    """Softmax over the channels of (C, H, W) or (N, C, H, W)."""

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in (3, 4):
            raise ValueError(f"Softmax2d: expected 3D or 4D input (got shape {list(input.shape)})")
        return F.softmax(input, -3)


class PReLU(Module):
    """A leaky ReLU that learns its slope: one in all, or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: Any = None) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self.weight = empty_parameter(num_parameters, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}"
