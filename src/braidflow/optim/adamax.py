"""Adam with the infinity norm."""

from __future__ import annotations

from braidflow.kernel import Value
from braidflow.kernel.math import absolute, maximum
from braidflow.optim.fused import Coefficients, FusedOptimizer, State, average
from braidflow.optim.optimizer import Group, ParamsT
from braidflow.tensor import Tensor


class Adamax(FusedOptimizer):
    """Adam that divides by a decaying maximum of the gradient's magnitude."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            capturable=capturable,
        )

    def _buffer_names(self, group: Group) -> tuple[str, ...]:
        return "exp_avg", "exp_inf"

    def _coefficients(self, group: Group, step: float) -> Coefficients:
        beta1, beta2 = map(float, group["betas"])
        rate = float(group["lr"]) / (1 - beta1**step)
        return {"rate": rate, "eps": float(group["eps"]), "beta1": beta1, "weight": 1 - beta1, "beta2": beta2}

    @staticmethod
    def _formula(
        parameter: Value,
        gradient: Value,
        buffers: State,
        rate: Value,
        eps: Value,
        beta1: Value,
        weight: Value,
        beta2: Value,
    ) -> Value:
        mean = average(buffers, "exp_avg", gradient, beta1, weight)
        buffers["exp_inf"] = maximum(buffers["exp_inf"] * beta2, absolute(gradient) + eps)
        return parameter - rate * mean / buffers["exp_inf"]
