"""Lines of the user's program. The native runtime finds and keeps them as (file number, line)."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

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


# Our context managers run beneath contextlib's frames.
_native.set_own_files((PACKAGE, contextlib.__file__))
