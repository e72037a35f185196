"""Adam with Nesterov momentum."""

from __future__ import annotations

from braidflow.kernel import Value
from braidflow.kernel.math import fma, sqrt
from braidflow.optim.adam import bias_corrections, moment_coefficients, moments
from braidflow.optim.fused import Coefficients, FusedOptimizer, State
from braidflow.optim.optimizer import Group, ParamsT
from braidflow.tensor import Tensor


def _momentum(group: Group, step: float) -> float:
    """It warms up from half of beta1 to the whole."""
    return float(group["betas"][0]) * (1 - 0.96 ** (step * group["momentum_decay"]) / 2)


class NAdam(FusedOptimizer):
    """Adam that mixes the current gradient with the next step's momentum."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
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
            momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
        )

    def _buffer_names(self, group: Group) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def _advance(self, parameter: Tensor, state: State, group: Group) -> tuple[float, float]:
        step = super()._advance(parameter, state, group)
        product = self._host_scalar(parameter, state, "mu_product", 1.0)
        product[0] *= _momentum(group, step)
        return step, product[0]

    def _coefficients(self, group: Group, progress: tuple[float, float]) -> Coefficients:
        step, product = progress
        lr, upcoming = float(group["lr"]), _momentum(group, step + 1)
        return moment_coefficients(group) | {
            "gradient_rate": lr * (1 - _momentum(group, step)) / (1 - product),
            "mean_rate": lr * upcoming / (1 - product * upcoming),
            "scale": bias_corrections(group, step)[1] ** -0.5,
            "eps": float(group["eps"]),
        }

    @staticmethod
    def _formula(
        parameter: Value,
        gradient: Value,
        buffers: State,
        gradient_rate: Value,
        mean_rate: Value,
        scale: Value,
        eps: Value,
        **betas: Value,
    ) -> Value:
        mean, square = moments(gradient, buffers, **betas)
        return parameter - fma(gradient, gradient_rate, mean * mean_rate) / fma(sqrt(square), scale, eps)
