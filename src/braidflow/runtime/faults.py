"""Words the errors that the native runtime detects."""

from __future__ import annotations

import builtins
import os
import sys
from typing import NoReturn

from braidflow import _native
from braidflow.core.errors import OutOfMemoryError
from braidflow.core.meta import Layout
from braidflow.runtime import memory

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def call_site() -> str:
    """The user's line that led here."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename!r}, line {frame.f_lineno}"


def _human(count: float) -> str:
    units = ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"]
    while count >= 1024 and len(units) > 1:
        count, units = count / 1024, units[1:]
    return f"{count:.4g} {units[0]}"


def _raise_out_of_memory(size: int, op: str, layout: Layout | None) -> NoReturn:
    purpose = "its working memory" if layout is None else layout.meta
    raise OutOfMemoryError(
        f"can't allocate memory: you tried to allocate {size} bytes ({_human(size)}) in {op}, for {purpose}. "
        f"{_human(memory.allocated())} are in use and the limit is {_human(memory.limit())}. "
        "Use smaller tensors, free some, or raise BRAIDFLOW_MEMORY_LIMIT."
    )


def _raise_fault(op: str, kind: str, message: str, value: int, bound: int, site: str) -> NoReturn:
    if kind == "scratch":
        _raise_out_of_memory(value, op, None)
    text = message.replace("{value}", str(value)).replace("{bound}", str(bound))
    raise getattr(builtins, kind)(f"{op}: {text} (submitted at {site})")


_native.set_error_hooks(_raise_fault, _raise_out_of_memory, call_site)
