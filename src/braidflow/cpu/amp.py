"""The older spelling of `braidflow.amp` with the device "cpu"."""

from __future__ import annotations

from typing import Any

from braidflow import amp
from braidflow.core import dtypes


class autocast(amp.autocast):
    def __init__(self, enabled: bool = True, dtype: dtypes.dtype = dtypes.bfloat16, cache_enabled: bool = True) -> None:
        super().__init__("cpu", dtype, enabled, cache_enabled)


class GradScaler(amp.GradScaler):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__("cpu", *arguments, **keywords)
