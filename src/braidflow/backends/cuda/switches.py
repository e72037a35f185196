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


matmul: Any = Switches("matmul")
matmul.allow_tf32 = False
