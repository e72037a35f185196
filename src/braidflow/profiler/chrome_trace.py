"""Writes ranges in the Trace Event format."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from braidflow.runtime.ranges import Kind, Range

# An arrow starts, passes through and finishes in an instruction's three ranges.
_ARROW_PHASES = {Kind.SUBMIT: "s", Kind.SCHEDULE: "t", Kind.RUN: "f"}


def _events(ranges: Sequence[Range]) -> Iterator[dict[str, Any]]:
    for thread_id, name in {each.thread_id: each.thread for each in ranges}.items():
        yield {"ph": "M", "name": "thread_name", "tid": thread_id, "args": {"name": name}}
    submitted, ran = ({each.sequence for each in ranges if each.kind is kind} for kind in (Kind.SUBMIT, Kind.RUN))
    for each in ranges:
        place = {"tid": each.thread_id, "ts": each.start_nanoseconds / 1e3}
        details = {
            "input shapes": each.input_shapes,
            "output shapes": each.output_shapes,
            "operations": each.operations,
            "bytes": each.bytes,
            "submitted at": str(each.site),
        }
        yield place | {
            "ph": "X",
            "name": each.name,
            "cat": each.kind.name.lower(),
            "dur": each.seconds * 1e6,
            "args": {} if each.kind is Kind.USER else details,
        }
        if each.sequence in submitted and each.sequence in ran:
            yield place | {"ph": _ARROW_PHASES[each.kind], "name": "op", "cat": "op", "id": each.sequence, "bp": "e"}


def write_trace(ranges: Sequence[Range], path: str | os.PathLike[str]) -> None:
    Path(path).write_text(json.dumps({"traceEvents": [event | {"pid": os.getpid()} for event in _events(ranges)]}))
