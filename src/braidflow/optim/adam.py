"""Adam, and the moment estimates that its variants share."""

from __future__ import annotations

import math

from braidflow.kernel import Value
from braidflow.kernel.math import fma, maximum, sqrt
from braidflow.optim.fused import Coefficients, FusedOptimizer, State, average
from braidflow.optim.optimizer import Group, ParamsT
from braidflow.tensor import Tensor


def moment_coefficients(group: Group) -> Coefficients:
    beta1, beta2 = map(float, group["betas"])
    return {"beta1": beta1, "weight1": 1 - beta1, "beta2": beta2, "weight2": 1 - beta2}


def bias_corrections(group: Group, step: float) -> list[float]:
    """The total weight that each moving average has gathered after this many steps."""
    return [1 - float(beta) ** step for beta in group["betas"]]


def moments(
    gradient: Value, buffers: State, beta1: Value, weight1: Value, beta2: Value, weight2: Value
) -> tuple[Value, Value]:
    """Advances the averages of the gradient and of its square."""
    mean = average(buffers, "exp_avg", gradient, beta1, weight1)
    # Scaling first keeps the square of a large gradient finite.
    return mean, average(buffers, "exp_avg_sq", gradient, beta2, weight2 * gradient)


class Adam(FusedOptimizer):
    """Steps along the gradient's moving average, divided by its moving root mean square."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def _buffer_names(self, group: Group) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if group["amsgrad"] else ("exp_avg", "exp_avg_sq")

    def _coefficients(self, group: Group, step: float) -> Coefficients:
        first, second = bias_corrections(group, step)
        own = {"rate": float(group["lr"]) / first, "scale": 1 / math.sqrt(second), "eps": float(group["eps"])}
        return own | moment_coefficients(group)

    @staticmethod
    def _formula(
        parameter: Value, gradient: Value, buffers: State, rate: Value, scale: Value, eps: Value, **betas: Value
    ) -> Value:
        mean, square = moments(gradient, buffers, **betas)
        if "max_exp_avg_sq" in buffers:
            square = buffers["max_exp_avg_sq"] = maximum(buffers["max_exp_avg_sq"], square)
        return parameter - rate * mean / fma(sqrt(square), scale, eps)
