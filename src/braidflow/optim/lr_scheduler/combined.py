"""Schedules made of other schedules."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any

from braidflow.optim.lr_scheduler.base import LRScheduler
from braidflow.optim.lr_scheduler.plateau import ReduceLROnPlateau
from braidflow.optim.optimizer import Optimizer, StateDict

__all__ = ["ChainedScheduler", "SequentialLR"]


class _Combined(LRScheduler):
    _unsaved = ("_schedulers",)

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None) -> None:
        name = type(self).__name__
        if not schedulers:
            raise ValueError(f"{name} needs at least one scheduler")
        for index, part in enumerate(schedulers):
            if not hasattr(part, "optimizer"):
                raise TypeError(f"{name}: item {index} is a {type(part).__name__}, not a scheduler")
            if isinstance(part, ReduceLROnPlateau):
                raise ValueError(f"{name} cannot step a ReduceLROnPlateau, which needs a metric")
            if part.optimizer is not (optimizer or schedulers[0].optimizer):
                raise ValueError(f"{name}: scheduler {index} belongs to another optimizer")
        self.optimizer, self._schedulers = schedulers[0].optimizer, list(schedulers)
        self._last_lr = self._values_of("lr")

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"_schedulers": [part.state_dict() for part in self._schedulers]}

    def load_state_dict(self, state_dict: StateDict) -> None:
        super().load_state_dict(state_dict)
        for part, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            part.load_state_dict(state)

    def _rewind(self) -> None:
        """Takes back the step that each part took when it was made."""
        self._set_rates(self._values_of("initial_lr"))
        for part in self._schedulers:
            if isinstance(part, _Combined):
                part._rewind()
            else:
                part.last_epoch -= 1


class SequentialLR(_Combined):
    """One scheduler after another. At each milestone the next starts, from its own epoch 0."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        super().__init__(schedulers, optimizer)
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(f"{len(schedulers)} schedulers need {len(schedulers) - 1} milestones, not {milestones}")
        self._milestones, self.last_epoch = milestones, last_epoch + 1
        self._rewind()
        self._schedulers[0]._initial_step()
        self._last_lr = self._values_of("lr")

    def step(self) -> None:  # type: ignore[override]
        self.last_epoch += 1
        current = self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in self._milestones:
            current._move_to(0)
        else:
            current.step()
        self._last_lr = self._values_of("lr")

    def _move_to(self, epoch: Any) -> None:
        # Only an enclosing sequence calls this, to start it.
        self.last_epoch = epoch
        self._schedulers[0]._move_to(epoch)
        self._last_lr = self._values_of("lr")


class ChainedScheduler(_Combined):
    """Several schedulers at once: each step runs them all, in order."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        super().__init__(schedulers, optimizer)

    def step(self) -> None:  # type: ignore[override]
        for part in self._schedulers:
            part.step()
        self._last_lr = self._values_of("lr")

    def _move_to(self, epoch: Any) -> None:
        # Only an enclosing sequence calls this, to start it. The later parts then build on the first one's rate.
        self._schedulers[0]._move_to(epoch)
        for part in self._schedulers[1:]:
            part._initial_step()
        self._last_lr = self._values_of("lr")
