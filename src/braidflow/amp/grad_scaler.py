"""Loss scaling, which keeps small float16 gradients from becoming zero."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Iterable
from typing import Any

from braidflow.backends.cuda import presence
from braidflow.core import dtypes
from braidflow.core.devices import device as parse_device
from braidflow.core.errors import TraceError
from braidflow.ops import namespace as ops
from braidflow.ops.spreading import stacked
from braidflow.tensor import Tensor
from braidflow.tensor.grad_mode import no_grad
from braidflow.tensor.state import state, traced_by

_SMALLEST, _LARGEST = 2.0**-126, 3.4028234663852886e38
_SETTINGS = ("growth_factor", "backoff_factor", "growth_interval")


def any_not_finite(gradients: Iterable[Tensor]) -> Tensor:
    # Zero times anything else is zero, so this sum cannot overflow.
    sums = [(each * 0).sum() for each in gradients]
    return stacked(sums or [ops.zeros(())]).sum().isnan()


def _checked_scale(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"the loss scale must be a number, but got {value!r}")
    if not 0 < float(value) <= _LARGEST:
        raise ValueError(f"the loss scale must be positive and fit in float32, but got {value}")
    return float(value)


class _Scaler:
    """Multiplies the loss by a scale, and divides the gradients by it before the optimizer steps."""

    is_dynamic: bool

    def __init__(self, scale: float, enabled: bool) -> None:
        self._enabled = bool(enabled)
        with traced_by(None):
            self._scale = ops.full((), _checked_scale(scale) if enabled else 1.0, dtype=dtypes.float32)
        # Since the last update: whether each unscaled optimizer's gradients overflowed, and which have stepped.
        self._overflows: dict[int, Tensor | bool] = {}
        self._stepped: set[int] = set()

    def scale_tensor(self) -> Tensor:
        """The scale, in one tensor that is updated in place, so that a compiled graph can read it."""
        return self._scale

    def get_scale(self) -> float:
        return self._scale.item()

    def is_enabled(self) -> bool:
        return self._enabled

    def adjust(self, found_infinite: bool) -> None:
        """Takes note of one step's outcome."""

    def scale(self, outputs: Any) -> Any:
        """A tensor, or each tensor of an iterable, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor) and outputs.is_global:
            return outputs * outputs.new_full((), self.get_scale(), dtype=dtypes.float32)
        if isinstance(outputs, Tensor):
            # A copy, since the backward pass may come after an update.
            return outputs * self._scale.to(outputs.device, copy=True)
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise ValueError(f"scale: outputs must be a Tensor or an iterable of Tensors, but got {outputs!r:.80}")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def unscale_(self, optimizer: Any) -> None:
        """Divides the optimizer's gradients by the scale now, for clipping, and not at `step`."""
        if not self._enabled:
            return
        if state.tracer is not None:
            raise TraceError(
                "a scaler's unscale_() and step() cannot be compiled: call them after the compiled function, "
                "or give the scaler to nn.Graph's set_grad_scaler()"
            )
        if id(optimizer) in self._stepped:
            raise RuntimeError("unscale_() is being called after step(); call it before, or call update() first")
        if id(optimizer) in self._overflows:
            raise RuntimeError("unscale_() has already been called on this optimizer since the last update()")
        gradients = _gradients(optimizer)
        if self.is_dynamic and any(each.dtype is dtypes.float16 for each in gradients):
            raise ValueError("Attempting to unscale FP16 gradients. Keep the parameters in float32, and use autocast.")
        with no_grad():
            inverse = self._scale.double().reciprocal().float()
            for each in gradients:
                each.mul_(inverse if each.is_local else inverse.item())
            self._overflows[id(optimizer)] = self.is_dynamic and any_not_finite(gradients)

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """`optimizer.step(*args, **kwargs)` on unscaled gradients. A dynamic scaler skips it if one is not finite."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs or any(map(callable, args)):
            raise RuntimeError("step: a closure is not supported while the scaler is enabled")
        if id(optimizer) in self._stepped:
            raise RuntimeError("step() has already been called since the last update()")
        if not _gradients(optimizer):
            raise AssertionError("step: the optimizer has no gradients; call scaler.scale(loss).backward() first")
        if id(optimizer) not in self._overflows:
            self.unscale_(optimizer)
        result = None if self._overflows[id(optimizer)] else optimizer.step(*args, **kwargs)
        self._stepped.add(id(optimizer))
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Ends an iteration, once every optimizer has stepped. `new_scale` replaces the scale."""
        if not self._enabled:
            return
        if isinstance(new_scale, Tensor):
            if new_scale.numel() != 1 or new_scale.requires_grad:
                raise AssertionError("update: new_scale must be a float, or a tensor of one element without gradient")
            new_scale = new_scale.item()
        if new_scale is not None:
            self._scale.fill_(_checked_scale(new_scale))
        elif self._overflows:
            self.adjust(any(self._overflows.values()))
        else:
            raise AssertionError("update: no gradients were checked since the last update; call step(optimizer) first")
        self._overflows, self._stepped = {}, set()

    def _check_state(self, state_dict: dict[str, Any]) -> None:
        if not state_dict:
            raise RuntimeError("load_state_dict: the state is empty; it may come from a scaler that was disabled")
        missing = [key for key in self.state_dict() if key not in state_dict]
        if missing:
            raise KeyError(f"load_state_dict: the state lacks {missing}; it is not from a {type(self).__name__}")

    def state_dict(self) -> dict[str, Any]:
        raise NotImplementedError


def _gradients(optimizer: Any) -> list[Tensor]:
    return [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]


class GradScaler(_Scaler):
    """Shrinks the scale and skips the step when a gradient overflows; grows it after `growth_interval` clean steps.

    The arguments are `device="cpu"`, `init_scale=65536.0`, `growth_factor=2.0`, `backoff_factor=0.5`,
    `growth_interval=2000` and `enabled=True`. If the first is a number, they start at `init_scale`, as in OneFlow.
    """

    is_dynamic = True

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if arguments and isinstance(arguments[0], numbers.Real):
            arguments = ("cpu", *arguments)
        self._configure(*arguments, **keywords)

    def _configure(
        self,
        device: Any = "cpu",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if parse_device(device).type == "cuda" and enabled and not presence.is_available():
            warnings.warn("CUDA is not available. Disabling the GradScaler; device='cpu' has one.", stacklevel=3)
            enabled = False
        super().__init__(init_scale, enabled)
        self._set(growth_factor, backoff_factor, growth_interval)
        self._growth_tracker = 0

    def _set(self, growth_factor: float, backoff_factor: float, growth_interval: int) -> None:
        if self._enabled and not (1 < growth_factor < math.inf and 0 < backoff_factor < 1 and growth_interval >= 1):
            raise AssertionError(
                "GradScaler: needs growth_factor > 1, 0 < backoff_factor < 1 and growth_interval >= 1, but got "
                f"{growth_factor}, {backoff_factor} and {growth_interval}"
            )
        self._growth_factor, self._backoff_factor = growth_factor, backoff_factor
        self._growth_interval = growth_interval

    def adjust(self, found_infinite: bool) -> None:
        if not self._enabled:
            return
        self._growth_tracker = 0 if found_infinite else self._growth_tracker + 1
        if found_infinite:
            # A scale of zero could never grow again.
            self._scale.fill_(max(self.get_scale() * self._backoff_factor, _SMALLEST))
        elif self._growth_tracker >= self._growth_interval:
            self._growth_tracker, grown = 0, self.get_scale() * self._growth_factor
            if grown <= _LARGEST:
                self._scale.fill_(grown)

    def get_growth_factor(self) -> float:
        return self._growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        self._set(new_factor, self._backoff_factor, self._growth_interval)

    def get_backoff_factor(self) -> float:
        return self._backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._set(self._growth_factor, new_factor, self._growth_interval)

    def get_growth_interval(self) -> int:
        return self._growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        self._set(self._growth_factor, self._backoff_factor, new_interval)

    def state_dict(self) -> dict[str, Any]:
        if not self._enabled:
            return {}
        settings = {name: getattr(self, f"_{name}") for name in _SETTINGS}
        return {"scale": self.get_scale(), **settings, "_growth_tracker": self._growth_tracker}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._enabled:
            return
        self._check_state(state_dict)
        scale, tracker = _checked_scale(state_dict["scale"]), int(state_dict["_growth_tracker"])
        self._set(*(state_dict[name] for name in _SETTINGS))
        self._scale.fill_(scale)
        self._growth_tracker = tracker


class StaticGradScaler(_Scaler):
    """A fixed scale. Gradients are not checked, so no step is skipped and nothing waits for them."""

    is_dynamic = False

    def __init__(self, scale_factor: float) -> None:
        super().__init__(scale_factor, True)

    def state_dict(self) -> dict[str, Any]:
        return {"scale_factor": self.get_scale()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_state(state_dict)
        self._scale.fill_(_checked_scale(state_dict["scale_factor"]))
