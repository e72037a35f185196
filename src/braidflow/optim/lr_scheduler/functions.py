"""Schedules given by the user's own functions of the epoch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from braidflow.optim.lr_scheduler.base import LRScheduler, per_group, state_of
from braidflow.optim.optimizer import Optimizer, StateDict

__all__ = ["LambdaLR", "MultiplicativeLR"]

Factor = Callable[[int], float]


class _FunctionScheduler(LRScheduler):
    _unsaved = ("lr_lambdas",)

    def __init__(self, optimizer: Optimizer, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1) -> None:
        self.lr_lambdas = per_group(optimizer, "lr_lambda", lr_lambda)
        for function in self.lr_lambdas:
            if not callable(function):
                raise TypeError(f"lr_lambda must be a function of the epoch, but got {type(function).__name__}")
        super().__init__(optimizer, last_epoch)

    def _scaled(self, rates: list[Any]) -> list[Any]:
        return [rate * function(self.last_epoch) for rate, function in zip(rates, self.lr_lambdas)]

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"lr_lambdas": list(map(state_of, self.lr_lambdas))}

    def load_state_dict(self, state_dict: StateDict) -> None:
        super().load_state_dict(state_dict)
        for function, state in zip(self.lr_lambdas, state_dict["lr_lambdas"]):
            if state:
                vars(function).update(state)


class LambdaLR(_FunctionScheduler):
    """The initial rate times `lr_lambda(epoch)`."""

    def get_lr(self) -> list[Any]:
        return self._scaled(self.base_lrs)


class MultiplicativeLR(_FunctionScheduler):
    """Each step multiplies the rate by `lr_lambda(epoch)`."""

    def get_lr(self) -> list[Any]:
        return self._values_of("lr") if self._is_initial else self._scaled(self._values_of("lr"))
