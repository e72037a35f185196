"""Schedules that raise the rate again, and may move the momentum against it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from braidflow.optim.lr_scheduler.base import LRScheduler, check_choice, checked_optimizer, per_group, state_of
from braidflow.optim.lr_scheduler.decay import half_cosine
from braidflow.optim.optimizer import Optimizer, StateDict

__all__ = ["CosineAnnealingWarmRestarts", "CyclicLR", "OneCycleLR"]

PerGroup = float | Sequence[float]


def _check_count(name: str, value: Any) -> None:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a positive integer, but got {value!r}")


class CosineAnnealingWarmRestarts(LRScheduler):
    """Half cosines down to `eta_min`: the first takes `T_0` epochs, and each later one `T_mult` times as many."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        _check_count("T_0", T_0)
        _check_count("T_mult", T_mult)
        if not isinstance(eta_min, float | int):
            raise ValueError(f"eta_min must be a number, but got {eta_min!r}")
        self.T_0, self.T_i, self.T_mult, self.eta_min = T_0, T_0, T_mult, eta_min
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Any]:
        return [half_cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """`epoch` may have a fraction, to move the rate after every batch."""
        if epoch is None and self.last_epoch >= 0:
            epoch, self.T_cur = self.last_epoch + 1, self.T_cur + 1
            if self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur % self.T_i, self.T_i * self.T_mult
        else:
            epoch = epoch or 0
            if not 0 <= epoch < math.inf:
                raise ValueError(f"the epoch must be finite and at least 0, but got {epoch}")
            self.T_cur, self.T_i = epoch % self.T_0 if self.T_mult == 1 else epoch, self.T_0
            while self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        self._move_to(math.floor(epoch))


class _MomentumScheduler(LRScheduler):
    """For optimizers of Adam's kind, the momentum is the first beta."""

    def _prepare_momentum(self, optimizer: Optimizer, lowest: PerGroup, highest: PerGroup, fresh: bool) -> list[Any]:
        """Returns each group's lowest and highest momentum, as two lists."""
        self.use_beta1 = "betas" in optimizer.defaults
        if not self.use_beta1 and "momentum" not in optimizer.defaults:
            raise ValueError(f"{type(optimizer).__name__} has no momentum or betas; pass cycle_momentum=False")
        bounds = [per_group(optimizer, "base_momentum", lowest), per_group(optimizer, "max_momentum", highest)]
        if fresh:
            for group, low, high in zip(optimizer.param_groups, *bounds):
                group.update(max_momentum=high, base_momentum=low)
        return bounds

    def _set_momenta(self, momenta: Iterable[float]) -> None:
        for group, momentum in zip(self.optimizer.param_groups, momenta):
            if self.use_beta1:
                group["betas"] = (momentum, *group["betas"][1:])
            else:
                group["momentum"] = momentum


class CyclicLR(_MomentumScheduler):
    """Triangular waves from `base_lr` up to `max_lr`, stepped after every batch.

    Their height is scaled by `scale_fn` of the cycle's or the step's number, or else by `mode`: "triangular" keeps
    it, "triangular2" halves it with each cycle, and "exp_range" multiplies it by `gamma` at each step.
    """

    _unsaved = ("_scale_fn_custom",)

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: PerGroup,
        max_lr: PerGroup,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.8,
        max_momentum: PerGroup = 0.9,
        last_epoch: int = -1,
    ) -> None:
        base_lrs, self.max_lrs = per_group(optimizer, "base_lr", base_lr), per_group(optimizer, "max_lr", max_lr)
        self.total_size = float(step_size_up + (step_size_up if step_size_down is None else step_size_down))
        self.step_ratio = step_size_up / self.total_size
        if scale_fn is None:
            check_choice("mode", mode, ("triangular", "triangular2", "exp_range"))
            scale_mode = "iterations" if mode == "exp_range" else "cycle"
        self.mode, self.gamma, self.scale_mode, self._scale_fn_custom = mode, gamma, scale_mode, scale_fn
        self.cycle_momentum = cycle_momentum
        if cycle_momentum:
            bounds = self._prepare_momentum(optimizer, base_momentum, max_momentum, last_epoch == -1)
            self.base_momentums, self.max_momentums = bounds
        self.optimizer, self.base_lrs = optimizer, base_lrs
        if last_epoch == -1:
            self._set_rates(base_lrs)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = base_lrs

    def scale_fn(self, x: float) -> float:
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(x)
        if self.mode == "exp_range":
            return self.gamma**x
        return 0.5 ** (x - 1) if self.mode == "triangular2" else 1.0

    def get_lr(self) -> list[Any]:
        finished, position = divmod(self.last_epoch, self.total_size)
        phase, peak = position / self.total_size, self.step_ratio
        height = phase / peak if phase < peak else (1 - phase) / (1 - peak)
        height *= self.scale_fn(int(finished) + 1 if self.scale_mode == "cycle" else self.last_epoch)
        if self.cycle_momentum:
            self._set_momenta(
                high - (high - low) * height for low, high in zip(self.base_momentums, self.max_momentums)
            )
        return [low + (high - low) * height for low, high in zip(self.base_lrs, self.max_lrs)]

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"_scale_fn_custom": state_of(self._scale_fn_custom)}

    def load_state_dict(self, state_dict: StateDict) -> None:
        super().load_state_dict(state_dict)
        if state_dict.get("_scale_fn_custom"):
            vars(self._scale_fn_custom).update(state_dict["_scale_fn_custom"])


class OneCycleLR(_MomentumScheduler):
    """One rise from `max_lr / div_factor` to `max_lr`, and a fall to `final_div_factor` times below the start.

    It is stepped after every batch. With `three_phase`, the fall mirrors the rise before it goes lower.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.85,
        max_momentum: PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        checked_optimizer(optimizer)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR needs either total_steps, or both epochs and steps_per_epoch")
            _check_count("epochs", epochs)
            total_steps = epochs * steps_per_epoch
        _check_count("the number of steps", total_steps)
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be from 0 to 1, but got {pct_start}")
        check_choice("anneal_strategy", anneal_strategy, ("cos", "linear"))
        self.total_steps, self._anneal_func_type, self.cycle_momentum = total_steps, anneal_strategy, cycle_momentum

        # Where the schedule turns: the step, and the options of a group that hold its rate and momentum there.
        rise = float(pct_start * total_steps) - 1
        turns = [(0.0, "initial_lr", "max_momentum"), (rise, "max_lr", "base_momentum")]
        turns += [(2 * rise, "initial_lr", "max_momentum")] if three_phase else []
        turns += [(total_steps - 1, "min_lr", "max_momentum")]
        self._schedule_phases: list[dict[str, Any]] = [
            {
                "end_step": end[0],
                "start_lr": start[1],
                "end_lr": end[1],
                "start_momentum": start[2],
                "end_momentum": end[2],
            }
            for start, end in zip(turns, turns[1:])
        ]
        peaks = per_group(optimizer, "max_lr", max_lr)
        if last_epoch == -1:
            for group, peak in zip(optimizer.param_groups, peaks):
                group.update(initial_lr=peak / div_factor, max_lr=peak, min_lr=peak / div_factor / final_div_factor)
        if cycle_momentum:
            self._prepare_momentum(optimizer, base_momentum, max_momentum, last_epoch == -1)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Any]:
        step, start = self.last_epoch, 0
        if step > self.total_steps:
            raise ValueError(f"OneCycleLR was stepped {step} times, but was made for {self.total_steps} steps in all")
        phase, *later = self._schedule_phases
        while later and step > phase["end_step"]:
            start, phase = phase["end_step"], later.pop(0)
        progress = (step - start) / (phase["end_step"] - start) if phase["end_step"] != start else 1

        def annealed(option: str) -> list[Any]:
            ends = zip(self._values_of(phase[f"start_{option}"]), self._values_of(phase[f"end_{option}"]))
            if self._anneal_func_type == "cos":
                return [half_cosine(first, last, progress) for first, last in ends]
            return [first + (last - first) * progress for first, last in ends]

        if self.cycle_momentum:
            self._set_momenta(annealed("momentum"))
        return annealed("lr")
