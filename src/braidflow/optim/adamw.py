"""Adam with decoupled weight decay."""

from __future__ import annotations

from typing import Any

from braidflow.optim.adam import Adam
from braidflow.optim.optimizer import ParamsT
from braidflow.tensor import Tensor


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameters directly, and stays out of the moment estimates."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A checkpoint of plain Adam must not turn this optimizer into one.
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
