"""A graph's options."""

from __future__ import annotations

import operator
from typing import Any

from braidflow.core import dtypes


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} takes an integer, but got {value!r}")
    if operator.index(value) < 1:
        raise ValueError(f"{name} takes a count of at least 1, but got {value}")
    return operator.index(value)


def _switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} takes True or False, but got {value!r}")
    return value


class GraphConfig:
    """A change takes effect at the next call."""

    __slots__ = ("amp_dtype", "accumulation_steps", "outputs_buffer_size", "fuses_updates", "zero_stage")

    def __init__(self) -> None:
        self.amp_dtype: dtypes.dtype | None = None
        self.accumulation_steps, self.outputs_buffer_size, self.fuses_updates = 1, 2, True
        self.zero_stage = 0

    def enable_amp(self, mode: bool = True, *, dtype: dtypes.dtype = dtypes.bfloat16) -> None:
        """Runs `build` under `autocast`."""
        if dtype not in (dtypes.bfloat16, dtypes.float16):
            raise ValueError(f"enable_amp: dtype must be bfloat16 or float16, but got {dtype}")
        self.amp_dtype = dtype if _switch("enable_amp", mode) else None

    def set_gradient_accumulation_steps(self, value: int) -> None:
        """Cuts each call's batch into this many parts, and updates once, with the mean of their gradients."""
        self.accumulation_steps = positive("set_gradient_accumulation_steps", value)

    def enable_zero(self, mode: bool = True, *, stage: int = 2) -> None:
        """Splits among the data-parallel ranks the optimizers' state (1), also gradients (2), also parameters (3)."""
        if isinstance(stage, bool | float) or stage not in (1, 2, 3):
            raise ValueError(f"enable_zero: stage must be 1, 2 or 3, but got {stage!r}")
        self.zero_stage = operator.index(stage) if _switch("enable_zero", mode) else 0

    def set_outputs_buffer_size(self, value: int = 2) -> None:
        """A call waits until fewer than this many earlier ones are unfinished."""
        self.outputs_buffer_size = positive("set_outputs_buffer_size", value)

    def allow_fuse_model_update_ops(self, mode: bool = True) -> None:
        """With False, the optimizers step after the plan, and not within it."""
        self.fuses_updates = _switch("allow_fuse_model_update_ops", mode)

    def allow_fuse_add_to_output(self, mode: bool = True) -> None:
        """A speed hint with no effect: the compiler fuses additions wherever it can."""
        _switch("allow_fuse_add_to_output", mode)

    def allow_fuse_cast_scale(self, mode: bool = True) -> None:
        """A speed hint with no effect: the compiler fuses conversions wherever it can."""
        _switch("allow_fuse_cast_scale", mode)

    def __repr__(self) -> str:
        return f"GraphConfig({', '.join(f'{name}={getattr(self, name)}' for name in self.__slots__)})"
