"""The older spelling of `braidflow.profiler`."""

from __future__ import annotations

from typing import Any

from braidflow.profiler import recording
from braidflow.profiler.recording import record_function

__all__ = ["profile", "record_function"]


class profile(recording.profile):
    def __init__(self, enabled: bool = True, **options: Any) -> None:
        super().__init__(schedule=None if enabled else lambda step: recording.Action.NONE, **options)

    def table(self, sort_by: str | None = None, row_limit: int = 100) -> str:
        return self.key_averages().table(sort_by, row_limit)

    def __str__(self) -> str:
        return self.table()
