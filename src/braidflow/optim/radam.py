"""Rectified Adam."""

from __future__ import annotations

import math

from braidflow.kernel import Value
from braidflow.kernel.math import select, sqrt
from braidflow.optim.adam import bias_corrections, moment_coefficients, moments
from braidflow.optim.fused import Coefficients, FusedOptimizer, State
from braidflow.optim.optimizer import Group, ParamsT
from braidflow.tensor import Tensor


class RAdam(FusedOptimizer):
    """Adam that uses plain momentum until the second moment rests on enough samples, and then phases it in."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            decoupled_weight_decay=decoupled_weight_decay,
            differentiable=differentiable,
        )

    def _buffer_names(self, group: Group) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def _coefficients(self, group: Group, step: float) -> Coefficients:
        first, second = bias_corrections(group, step)
        beta2, rate = float(group["betas"][1]), float(group["lr"]) / first
        # The length of the simple moving average that the exponential one resembles: in the limit, and now.
        longest = 2 / (1 - beta2) - 1
        length = longest - 2 * step * beta2**step / second
        adaptive = length > 5
        if adaptive:
            rate *= math.sqrt(second * _precision(length) / _precision(longest))
        return {"rate": rate, "adaptive": float(adaptive), "eps": float(group["eps"])} | moment_coefficients(group)

    @staticmethod
    def _formula(
        parameter: Value, gradient: Value, buffers: State, rate: Value, adaptive: Value, eps: Value, **betas: Value
    ) -> Value:
        mean, square = moments(gradient, buffers, **betas)
        return parameter - rate * select(adaptive > 0, mean / (sqrt(square) + eps), mean)


def _precision(length: float) -> float:
    """The inverse of the adaptive rate's variance, up to a constant."""
    return (length - 4) * (length - 2) / length
