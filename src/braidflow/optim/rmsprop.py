"""RMSprop."""

from __future__ import annotations

from braidflow.kernel import Value
from braidflow.kernel.math import fma, sqrt
from braidflow.optim.fused import Coefficients, FusedOptimizer, State, average
from braidflow.optim.optimizer import Group, ParamsT
from braidflow.tensor import Tensor


class RMSprop(FusedOptimizer):
    """Divides the gradient by its moving root mean square, or by its standard deviation when `centered`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            alpha=alpha,
            eps=eps,
            centered=centered,
            weight_decay=weight_decay,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
        )

    def _buffer_names(self, group: Group) -> tuple[str, ...]:
        wanted = {"square_avg": True, "momentum_buffer": group["momentum"] > 0, "grad_avg": group["centered"]}
        return tuple(name for name, used in wanted.items() if used)

    def _coefficients(self, group: Group, step: float) -> Coefficients:
        return {name: float(group[name]) for name in ("lr", "alpha", "eps", "momentum")} | {
            "weight": 1 - group["alpha"]
        }

    @staticmethod
    def _formula(
        parameter: Value,
        gradient: Value,
        buffers: State,
        lr: Value,
        alpha: Value,
        weight: Value,
        eps: Value,
        momentum: Value,
    ) -> Value:
        square = average(buffers, "square_avg", gradient, alpha, weight * gradient)
        if "grad_avg" in buffers:
            mean = average(buffers, "grad_avg", gradient, alpha, weight)
            square = square - mean * mean
        direction = gradient / (sqrt(square) + eps)
        if "momentum_buffer" in buffers:
            direction = buffers["momentum_buffer"] = fma(buffers["momentum_buffer"], momentum, direction)
        return fma(direction, -lr, parameter)
