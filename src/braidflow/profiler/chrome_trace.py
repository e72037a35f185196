"""Writes ranges in the Trace Event format."""

from __future__ import annotations

import collections
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from braidflow.runtime.ranges import Kind, Range


def _arrow_ends(ranges: Sequence[Range]) -> dict[int, dict[Kind, str]]:
    """By sequence number: an arrow starts in an op's first range, and finishes where its kernels ran."""
    kinds = collections.defaultdict(set)
    for each in ranges:
        kinds[each.sequence].add(each.kind)
    return {
        sequence: {min(found): "s", max(found): "f"}
        for sequence, found in kinds.items()
        if Kind.RUN in found and found & {Kind.SUBMIT, Kind.DEVICE}
    }


def _events(ranges: Sequence[Range]) -> Iterator[dict[str, Any]]:
    for thread_id, name in {each.thread_id: each.thread for each in ranges}.items():
        yield {"ph": "M", "name": "thread_name", "tid": thread_id, "args": {"name": name}}
    arrows = _arrow_ends(ranges)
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
        if each.sequence in arrows:
            phase = arrows[each.sequence].get(each.kind, "t")
            # Viewers take no negative id.
            number = each.sequence % (1 << 48)
            yield place | {"ph": phase, "name": "op", "cat": "op", "id": number, "bp": "e"}


def write_trace(ranges: Sequence[Range], path: str | os.PathLike[str]) -> None:
    Path(path).write_text(json.dumps({"traceEvents": [event | {"pid": os.getpid()} for event in _events(ranges)]}))
