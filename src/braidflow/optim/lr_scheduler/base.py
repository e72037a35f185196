"""The base of all learning-rate schedulers."""

from __future__ import annotations

import types
import warnings
from collections.abc import Iterable
from typing import Any

from braidflow.optim.optimizer import Optimizer, StateDict
from braidflow.tensor import Tensor

__all__ = ["LRScheduler", "_LRScheduler"]


class LRScheduler:
    """Sets each parameter group's `lr` when it is made, and at each `step()`. A subclass defines `get_lr`.

    To resume, make the scheduler first and then load its state and the optimizer's. `last_epoch` is another way, for
    an optimizer that is loaded already.
    """

    _is_initial = _get_lr_called_within_step = False
    # Attributes that stay out of the state dict as they are.
    _unsaved: tuple[str, ...] = ()

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer = checked_optimizer(optimizer)
        for index, group in enumerate(optimizer.param_groups):
            if last_epoch == -1:
                group.setdefault("initial_lr", snapshot(group["lr"]))
            elif "initial_lr" not in group:
                raise KeyError(
                    f"param_groups[{index}] has no 'initial_lr' to resume from at last_epoch={last_epoch}; "
                    "load the optimizer's state first"
                )
        self.base_lrs = self._values_of("initial_lr")
        self.last_epoch = last_epoch
        self._initial_step()

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        try:
            self.step()
        finally:
            self._is_initial = False

    def get_lr(self) -> list[Any]:
        """Each group's rate at `last_epoch`. It is `step`'s to call; others want `get_last_lr`."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr()")

    def get_last_lr(self) -> list[Any]:
        return self._last_lr

    def step(self, epoch: Any = None) -> None:
        """Moves on by one epoch, or jumps to the given one. Call it after the optimizer's step."""
        if self._step_count == 1 and not self.optimizer._has_stepped:
            warnings.warn(
                "lr_scheduler.step() was called before optimizer.step(), so the schedule's first rate is never used",
                stacklevel=2,
            )
        self._step_count += 1
        self._move_to(epoch)

    def _move_to(self, epoch: Any) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        # A schedule that builds on the current rate needs its closed form for a jump.
        rates = self.get_lr if epoch is None else getattr(self, "_get_closed_form_lr", self.get_lr)
        self._get_lr_called_within_step = True
        try:
            self._set_rates(rates())
        finally:
            self._get_lr_called_within_step = False

    def _set_rates(self, rates: Iterable[Any]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(float(rate))
            else:
                group["lr"] = rate
        self._last_lr = self._values_of("lr")

    def _values_of(self, option: str) -> list[Any]:
        return [snapshot(group[option]) for group in self.optimizer.param_groups]

    def state_dict(self) -> StateDict:
        return {name: value for name, value in vars(self).items() if name not in ("optimizer", *self._unsaved)}

    def load_state_dict(self, state_dict: StateDict) -> None:
        vars(self).update({name: value for name, value in state_dict.items() if name not in self._unsaved})


_LRScheduler = LRScheduler


def checked_optimizer(optimizer: Any) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"a scheduler needs an Optimizer, but got {type(optimizer).__name__}")
    return optimizer


def snapshot(rate: Any) -> Any:
    """A rate that is a tensor changes in place."""
    return rate.clone() if isinstance(rate, Tensor) else rate


def per_group(optimizer: Optimizer, name: str, value: Any) -> list[Any]:
    """An argument that is either one value for all parameter groups, or a list of one for each."""
    count = len(checked_optimizer(optimizer).param_groups)
    values = value if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} values, but the optimizer has {count} parameter groups")
    return list(map(snapshot, values))


def check_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but got {value!r}")


def state_of(function: Any) -> StateDict | None:
    """The attributes of a callable object. Plain functions have no state to save."""
    if isinstance(function, types.FunctionType) or not hasattr(function, "__dict__"):
        return None
    return dict(vars(function))
