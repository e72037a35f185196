"""Adadelta."""

from __future__ import annotations

from braidflow.kernel import Value
from braidflow.kernel.math import fma, sqrt
from braidflow.optim.fused import Coefficients, FusedOptimizer, State, average
from braidflow.optim.optimizer import Group, ParamsT
from braidflow.tensor import Tensor


class Adadelta(FusedOptimizer):
    """Scales the gradient by the ratio of two moving root mean squares: the updates' and its own."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        if rho > 1:
            raise ValueError(f"Adadelta: Invalid rho: {rho}; it must be at most 1")
        super().__init__(
            params,
            lr=lr,
            rho=rho,
            eps=eps,
            weight_decay=weight_decay,
            maximize=maximize,
            capturable=capturable,
            foreach=foreach,
            differentiable=differentiable,
        )

    def _buffer_names(self, group: Group) -> tuple[str, ...]:
        return "square_avg", "acc_delta"

    def _coefficients(self, group: Group, step: float) -> Coefficients:
        return {name: float(group[name]) for name in ("lr", "rho", "eps")} | {"weight": 1 - group["rho"]}

    @staticmethod
    def _formula(
        parameter: Value, gradient: Value, buffers: State, lr: Value, rho: Value, weight: Value, eps: Value
    ) -> Value:
        square = average(buffers, "square_avg", gradient, rho, weight * gradient)
        delta = sqrt(buffers["acc_delta"] + eps) / sqrt(square + eps) * gradient
        average(buffers, "acc_delta", delta, rho, weight * delta)
        return fma(delta, -lr, parameter)
