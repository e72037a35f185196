"""Averages of a model's weights over training: equal (SWA) or exponential (EMA)."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

from braidflow.nn.modules.batchnorm import _BatchNorm
from braidflow.nn.modules.module import Module
from braidflow.ops import namespace as ops
from braidflow.optim.lr_scheduler.base import LRScheduler, check_choice, per_group
from braidflow.optim.lr_scheduler.decay import half_cosine
from braidflow.optim.optimizer import Optimizer
from braidflow.runtime import tracebacks
from braidflow.tensor import Tensor
from braidflow.tensor.grad_mode import no_grad

__all__ = [
    "SWALR", "AveragedModel", "get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn", "get_swa_multi_avg_fn",
    "update_bn",
]  # fmt: skip

Average = Callable[[Any, Any, Any], Any]


def get_swa_avg_fn() -> Average:
    return lambda average, current, count: average + (current - average) / (count + 1)


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    if not 0 <= decay <= 1:
        raise ValueError(f"Invalid decay value {decay}; it must be in [0, 1]")
    return lambda average, current, count: decay * average + (1 - decay) * current


def _for_lists(function: Average) -> Average:
    @no_grad()
    def update(averages: list[Tensor], currents: list[Tensor], count: Any) -> None:
        for average, current in zip(averages, currents, strict=True):
            average.copy_(function(average, current, count.to(average.device) if isinstance(count, Tensor) else count))

    return update


def get_swa_multi_avg_fn() -> Average:
    return _for_lists(get_swa_avg_fn())


def get_ema_multi_avg_fn(decay: float = 0.999) -> Average:
    return _for_lists(get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of `model` that holds the average. Buffers are averaged too with `use_buffers`, and otherwise copied."""

    def __init__(
        self,
        model: Module,
        device: Any = None,
        avg_fn: Average | None = None,
        multi_avg_fn: Average | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise AssertionError("AveragedModel: only one of avg_fn and multi_avg_fn should be provided")
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", ops.tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module(*arguments, **keywords)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        averages, currents = ([*each.parameters(), *each.buffers()] for each in (self.module, model))
        currents = [each.detach().to(average.device) for average, each in zip(averages, currents, strict=True)]
        averaged = len(averages if self.use_buffers else list(model.parameters())) if self.n_averaged else 0
        if averaged:
            update = self.multi_avg_fn or _for_lists(self.avg_fn or get_swa_avg_fn())
            update([each.detach() for each in averages[:averaged]], currents[:averaged], self.n_averaged)
        for average, current in zip(averages[averaged:], currents[averaged:]):
            average.copy_(current)
        self.n_averaged.add_(1)


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: Any = None) -> None:
    """Computes the batch norms' running statistics anew, in one pass over the data."""
    momenta = {each: each.momentum for each in model.modules() if isinstance(each, _BatchNorm)}
    if not momenta:
        return
    was_training = model.training
    for norm in momenta:
        norm.reset_running_stats()
        norm.momentum = None
    try:
        model.train()
        for batch in loader:
            input = batch[0] if isinstance(batch, (list, tuple)) else batch
            model(input if device is None else input.to(device))
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Moves each group's rate to `swa_lr` over `anneal_epochs`, and holds it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: Any,
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        rates = per_group(optimizer, "swa_lr", swa_lr)
        check_choice("anneal_strategy", anneal_strategy, ("cos", "linear"))
        if not isinstance(anneal_epochs, int) or anneal_epochs < 0:
            raise ValueError(f"SWALR: anneal_epochs must be an integer of at least 0, not {anneal_epochs!r}")
        for group, rate in zip(optimizer.param_groups, rates):
            group["swa_lr"] = rate
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def _remaining(self, epoch: int) -> float:
        """The share of the way to `swa_lr` that is left."""
        done = min(max(epoch / self.anneal_epochs, 0), 1) if self.anneal_epochs else 1
        return half_cosine(1, 0, done) if self._anneal_strategy == "cos" else 1 - done

    def get_lr(self) -> list[Any]:
        before, now = self._remaining(self._step_count - 2), self._remaining(self._step_count - 1)
        ratio = now / before if before else 0
        return [group["swa_lr"] + (group["lr"] - group["swa_lr"]) * ratio for group in self.optimizer.param_groups]


tracebacks.guard(globals())
