"""Adds ranges up by name."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from braidflow.runtime.memory import human
from braidflow.runtime.ranges import Kind, Range


@dataclass
class Average:
    """All the ranges of one name. Times are in microseconds."""

    key: str
    input_shapes: tuple[tuple[int, ...], ...] = ()
    site: str = ""
    count: int = 0
    # On the range's own thread; `self` leaves out the ranges nested inside.
    cpu_time_total: float = 0
    self_cpu_time_total: float = 0
    # Of the op's kernels; for a user's range, of all the ops submitted inside it.
    op_time_total: float = 0
    flops: float = 0
    bytes: float = 0
    # The share of the op time that was on accelerators. A user's range has none of its own.
    device_time_total: float = 0
    self_device_time_total: float = 0

    @property
    def cpu_time(self) -> float:
        return self.cpu_time_total / self.count

    @property
    def device_time(self) -> float:
        return self.device_time_total / self.count

    @property
    def gflops(self) -> float:
        return self.flops / self.op_time_total / 1e3 if self.op_time_total else 0

    def credit(self, run: Range) -> None:
        self.op_time_total += run.seconds * 1e6
        self.flops += run.operations
        self.bytes += run.bytes
        if run.kind is Kind.DEVICE:
            self.device_time_total += run.seconds * 1e6


_SORT_KEYS: tuple[str, ...] = (
    "op_time_total",
    "cpu_time_total",
    "self_cpu_time_total",
    "cpu_time",
    "count",
    "flops",
    "gflops",
    "bytes",
)
_SORT_KEYS += ("device_time_total", "self_device_time_total", "device_time")


class Averages(list[Average]):
    def table(self, sort_by: str | None = None, row_limit: int = 100) -> str:
        # PyTorch also knows the device's times by these older names.
        sort_by = sort_by.replace("cuda_", "device_") if isinstance(sort_by, str) else sort_by
        if sort_by not in (None, *_SORT_KEYS):
            raise ValueError(f"table: cannot sort by {sort_by!r}; use one of {', '.join(_SORT_KEYS)}")
        rows = sorted(self, key=lambda row: getattr(row, sort_by or _SORT_KEYS[0]), reverse=True)
        lines = [["Name", "Calls", "Self CPU", "CPU total", "Op time", "GFLOP/s", "Bytes", "GB/s", ""]]
        for row in rows if row_limit < 0 else rows[:row_limit]:
            times = (
                f"{time / 1e3:.3f} ms" for time in (row.self_cpu_time_total, row.cpu_time_total, row.op_time_total)
            )
            traffic = (
                (human(row.bytes), f"{row.bytes / row.op_time_total / 1e3:.1f}") if row.op_time_total else ("", "")
            )
            detail = " ".join([*(str(list(shape)) for shape in row.input_shapes), row.site])
            lines.append([row.key, str(row.count), *times, f"{row.gflops:.1f}" if row.flops else "", *traffic, detail])
        widths = [max(map(len, column)) for column in zip(*lines)]
        return "\n".join(
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), detail]).rstrip()
            for name, *cells, detail in lines
        )

    def __str__(self) -> str:
        return self.table()


def summarize(ranges: Sequence[Range], by_shapes: bool, by_site: bool) -> Averages:
    rows: dict[tuple[object, ...], Average] = {}
    runs = {each.sequence: each for each in ranges if each.kind is Kind.RUN}
    runs |= {each.sequence: each for each in ranges if each.kind is Kind.DEVICE}
    enclosing: dict[int, list[tuple[Range, Average]]] = collections.defaultdict(list)
    for each in sorted(ranges, key=lambda each: (each.start_nanoseconds, -each.end_nanoseconds)):
        stack = enclosing[each.thread_id]
        while stack and stack[-1][0].end_nanoseconds < each.end_nanoseconds:
            stack.pop()
        if each.kind in (Kind.SUBMIT, Kind.RUN) and each.sequence in runs:
            for outer in {id(row): row for _, row in stack}.values():
                outer.credit(runs[each.sequence])
        if each.kind not in (Kind.USER, Kind.RUN):
            continue
        shapes = tuple(map(tuple, each.input_shapes)) if by_shapes else ()
        site = str(each.site) if by_site and each.kind is Kind.RUN else ""
        row = rows.setdefault((each.name, shapes, site), Average(each.name, shapes, site))
        row.count += 1
        row.cpu_time_total += each.seconds * 1e6
        row.self_cpu_time_total += each.seconds * 1e6
        if stack:
            stack[-1][1].self_cpu_time_total -= each.seconds * 1e6
        if each.kind is Kind.RUN:
            row.credit(run := runs[each.sequence])
            row.self_device_time_total += run.seconds * 1e6 if run.kind is Kind.DEVICE else 0
        else:
            stack.append((each, row))
    return Averages(rows.values())
