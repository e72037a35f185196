"""Lines of the user's program. The native runtime finds and keeps them as (file number, line)."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from braidflow import _native

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file!r}, line {self.line}"


def resolve(numbered: tuple[int, int]) -> Site:
    file, line = numbered
    return Site("<unknown>" if file < 0 else _native.file_names[file], line)


def call_site() -> Site:
    """The user's line that led here."""
    return resolve(_native.call_site())


@functools.lru_cache(maxsize=1024)
def caller_at(numbered: tuple[int, int]) -> Callable[..., Any]:
    """Gives `call(function, *arguments)`, whose frame is on that line: ops and tracebacks beneath it then name it."""
    file, line = numbered
    tree = ast.parse("lambda function, *arguments: function(*arguments)", mode="eval")
    for node in ast.walk(tree):
        vars(node).update(lineno=max(line, 1), end_lineno=max(line, 1), col_offset=-1, end_col_offset=-1)
    return eval(compile(tree, __file__ if file < 0 else _native.file_names[file], "eval"), {})


# Our context managers run beneath contextlib's frames.
_native.set_own_files((PACKAGE, contextlib.__file__))
