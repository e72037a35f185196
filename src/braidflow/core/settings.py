"""Every environment variable that braidflow reads, each declared once."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

T = TypeVar("T")

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024))
}


@dataclass(frozen=True)
class Setting(Generic[T]):
    name: str
    meaning: str
    accepted: str
    parse: Callable[[str], T]

    def get(self) -> T | None:
        """The value, or None when the variable is unset or empty."""
        text = os.environ.get(self.name, "").strip()
        try:
            return self.parse(text) if text else None
        except (ValueError, KeyError):
            raise ValueError(f"{self.name}={text!r} is not valid: use {self.accepted}") from None


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", text.lower())
    if match is None:
        raise ValueError(text)
    return min(int(float(match[1]) * _UNITS[match[2]]), 2**62)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _choice(*names: str) -> Callable[[str], str]:
    return lambda text: names[names.index(text.lower())]


CACHE_DIR = Setting(
    "BRAIDFLOW_CACHE_DIR", "where compiled kernels are kept", "a folder", lambda text: Path(text).expanduser()
)
CPU_TARGET = Setting(
    "BRAIDFLOW_CPU_TARGET", "the instruction set of generated kernels", "host or avx2", _choice("host", "avx2")
)
MEMORY_LIMIT = Setting("BRAIDFLOW_MEMORY_LIMIT", "the budget for tensors", "bytes, 512MB or 2GiB", _byte_count)
NUM_THREADS = Setting("BRAIDFLOW_NUM_THREADS", "how many threads run kernels", "a positive integer", _positive)
