"""PyTorch's simple profiler, over the runtime's ranges. An op's time is that of its kernels, wherever they ran."""

from __future__ import annotations

import collections
import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from braidflow.runtime import ranges

__all__ = ["profile", "record_function"]


class record_function(contextlib.ContextDecorator):
    """A named range on the calling thread. The ops that it submits may still be running when it ends."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> record_function:
        ranges.range_push(self.name)
        return self

    def __exit__(self, *exception: object) -> None:
        ranges.range_pop()


class Average(NamedTuple):
    """All the ranges of one name. Times are in microseconds; the `self` time leaves out the ranges nested inside."""

    key: str
    count: int  # type: ignore[assignment]
    cpu_time_total: float
    self_cpu_time_total: float

    @property
    def cpu_time(self) -> float:
        return self.cpu_time_total / self.count


class Averages(list[Average]):
    def table(self, sort_by: str | None = None, row_limit: int = 100) -> str:
        rows = self if sort_by is None else sorted(self, key=lambda row: getattr(row, sort_by), reverse=True)
        width = max([len("Name"), *(len(row.key) for row in rows)])
        lines = [f"{'Name':<{width}}  {'Self CPU':>14}  {'CPU total':>14}  {'CPU time avg':>14}  {'# of Calls':>10}"]
        for row in rows if row_limit < 0 else rows[:row_limit]:
            times = (row.self_cpu_time_total, row.cpu_time_total, row.cpu_time)
            cells = "  ".join(f"{time / 1000:12.3f}ms" for time in times)
            lines.append(f"{row.key:<{width}}  {cells}  {row.count:>10}")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.table()


class profile(contextlib.ExitStack):
    """Records the work submitted inside a `with` block, and waits for it at the end."""

    def __init__(self, enabled: bool = True) -> None:
        super().__init__()
        self.enabled = enabled
        self.ranges: list[ranges.Range] = []

    def __enter__(self) -> profile:
        if self.enabled:
            self.ranges = self.enter_context(ranges.recording())
        return self

    def key_averages(self) -> Averages:
        counts = collections.Counter(each.name for each in self.ranges)
        totals: dict[str, float] = dict.fromkeys(counts, 0.0)
        own = dict(totals)
        enclosing: dict[str, list[ranges.Range]] = collections.defaultdict(list)
        for each in sorted(self.ranges, key=lambda each: (each.start_nanoseconds, -each.end_nanoseconds)):
            stack, microseconds = enclosing[each.thread], each.seconds * 1e6
            while stack and stack[-1].end_nanoseconds < each.end_nanoseconds:
                stack.pop()
            totals[each.name] += microseconds
            own[each.name] += microseconds
            if stack:
                own[stack[-1].name] -= microseconds
            stack.append(each)
        return Averages(Average(name, count, totals[name], own[name]) for name, count in counts.items())

    def table(self, sort_by: str | None = None, row_limit: int = 100) -> str:
        return self.key_averages().table(sort_by, row_limit)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        events = [
            {"name": name, "ph": "X", "pid": os.getpid(), "tid": thread, "ts": start / 1e3, "dur": (end - start) / 1e3}
            for name, thread, start, end in self.ranges
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}))

    def __str__(self) -> str:
        return self.table()
