"""Words the errors that the native runtime detects."""

from __future__ import annotations

import builtins
import itertools
from typing import NoReturn

from braidflow import _native
from braidflow.core import errors, world
from braidflow.core.errors import OutOfMemoryError
from braidflow.core.meta import Layout
from braidflow.runtime import debugging, memory, sites

# The check that stands for an exception of Python's. Its value is what `keep` gave.
KEPT = "kept", ""
_MOST_KEPT = 256
_FORGOTTEN = "RuntimeError", f"it failed, and only the causes of the latest {_MOST_KEPT} such failures are kept"
_kept: dict[int, tuple[str, str]] = {}
_numbers = itertools.count()


def worded(error: BaseException) -> tuple[str, str]:
    """The kind and the message with which `raise_fault` raises it again."""
    kind, message = type(error).__name__, str(error).encode(errors="backslashreplace").decode()
    is_known = type(error) in (getattr(builtins, kind, None), OutOfMemoryError)
    if not is_known or isinstance(error, SystemExit | UnicodeError):
        return "RuntimeError", f"{kind}: {message}"
    return kind, message


def keep(error: BaseException) -> int:
    _kept[number := next(_numbers)] = worded(error)
    _kept.pop(number - _MOST_KEPT, None)
    return number


def _raise_out_of_memory(size: int, op: str, layout: Layout | None) -> NoReturn:
    purpose = "its working memory" if layout is None else layout.meta
    raise OutOfMemoryError(
        f"can't allocate memory: you tried to allocate {size} bytes ({memory.human(size)}) in {op}, for {purpose}. "
        f"{memory.human(memory.allocated())} are in use and the limit is {memory.human(memory.limit())}. "
        "Use smaller tensors, free some, or raise BRAIDFLOW_MEMORY_LIMIT."
    )


def located(error: Exception, site: tuple[int, int], text: str | None = None) -> Exception:
    """Notes the site of the op that failed, and the bare cause, for a caller that knows its sites better."""
    vars(error)["fault"] = site, text or getattr(error, "fault", (site, str(error)))[1]
    return error


def raise_fault(op: str, kind: str, message: str, value: int, bound: int, site: tuple[int, int]) -> NoReturn:
    if kind == "scratch":
        _raise_out_of_memory(value, op, None)
    if kind == KEPT[0]:
        kind, message = _kept.get(value, _FORGOTTEN)
    text = message.replace("{value}", str(value)).replace("{bound}", str(bound))
    where = f" on rank {world.rank()}" if world.size() > 1 else ""
    raise located(
        (vars(builtins) | vars(errors))[kind](f"{op}: {text} (submitted at {sites.resolve(site)}{where})"), site, text
    )


_native.set_error_hooks(raise_fault, _raise_out_of_memory, debugging.raise_paused)
