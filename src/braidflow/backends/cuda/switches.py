"""Switches that plans depend on. Scripts set them before they know their device, and they do not affect the CPU."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from braidflow.core.op import forget_plans


class Switches(ModuleType):
    """Changing one drops the eager plans. A compiled graph keeps the values that it was compiled with."""

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(self, name, value) != value:
            forget_plans()
        super().__setattr__(name, value)


class _Matmul(Switches):
    """PyTorch has three spellings of one switch."""

    precision = "highest"

    @property
    def allow_tf32(self) -> bool:
        return self.precision != "highest"

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        self.precision = "high" if allowed else "highest"

    @property
    def fp32_precision(self) -> str:
        return "tf32" if self.allow_tf32 else "ieee"

    @fp32_precision.setter
    def fp32_precision(self, name: str) -> None:
        if name not in ("ieee", "tf32", "none"):
            raise RuntimeError(f"fp32_precision must be 'ieee', 'tf32' or 'none', not {name!r}")
        self.allow_tf32 = name == "tf32"


matmul: Any = _Matmul("matmul")
