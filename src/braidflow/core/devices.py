"""Where a tensor lives."""

from __future__ import annotations

import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Each folder of `backends/` that has a `context.py` is a type of accelerator.
ACCELERATORS = tuple(sorted(each.parent.name for each in Path(__file__).parents[1].glob("backends/*/context.py")))
# Where tensors can live. Programs may also name PyTorch's other usual devices.
TYPES = ("cpu", *ACCELERATORS, "meta")
_KNOWN_TYPES = dict.fromkeys([*TYPES, "mps", "xpu"])


def alternatives(types: Sequence[str]) -> str:
    """For a message, as in "'a', 'b' or 'c'"."""
    return " or ".join(filter(None, [", ".join(map(repr, types[:-1])), repr(types[-1])]))


class device:
    """A device's name: "cpu", "meta", or an accelerator's, such as "cuda:1" or "opencl"."""

    __slots__ = ("type", "index")
    type: str
    index: int | None
    # Only the `Distribution` of a global tensor has one.
    sbp: Any = None

    def __init__(self, type: str | int | device, index: int | None = None) -> None:
        if isinstance(type, int):
            type = f"cuda:{type}"
        if not isinstance(type, str | device):
            raise TypeError(f"a device is a string such as 'cpu', an index or a device, not {type!r}")
        match = re.fullmatch(r"(\w+)(?::(\d+))?", str(type) if index is None else f"{type}:{index}")
        if match is None or match[1] not in _KNOWN_TYPES:
            raise RuntimeError(f"invalid device {type!r}: expected one of {', '.join(_KNOWN_TYPES)}, or 'type:index'")
        self.type = match[1]
        self.index = None if match[2] is None else int(match[2])

    @property
    def is_accelerator(self) -> bool:
        return self.type in ACCELERATORS

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device) and (self.type, self.index) == (other.type, other.index)

    def __hash__(self) -> int:
        return hash((self.type, self.index))

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device(type={self.type!r}" + (")" if self.index is None else f", index={self.index})")

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (str(self),)

    def __enter__(self) -> device:
        """Inside the block, factories that are given no device use this one."""
        defaults.stack.append(resolve(self))
        return self

    def __exit__(self, *exception: object) -> None:
        defaults.stack.pop()


CPU = device("cpu")
META = device("meta")
_accelerators: dict[tuple[str, int], device] = {}


class _Defaults(threading.local):
    """Each thread's default device, with those of the `with device(...)` blocks that it is in on top."""

    def __init__(self) -> None:
        self.stack = [CPU]
        # The GPU that "cuda" means.
        self.cuda_index = 0


defaults = _Defaults()


def resolve(name: str | int | device | None, default: device = CPU) -> device:
    """The one object that a `device=` argument means: `CPU`, `META`, an accelerator, or a distribution."""
    if name is None:
        return default
    if isinstance(name, device) and name.sbp is not None:
        return name
    named = name if isinstance(name, device) else device(name)
    if named.is_accelerator:
        key = named.type, defaults.cuda_index if named.type == "cuda" and named.index is None else named.index or 0
        return _accelerators.get(key) or _accelerators.setdefault(key, device(*key))
    if named.type not in ("cpu", "meta"):
        raise RuntimeError(f"device '{name}' is not available: braidflow runs on {alternatives(TYPES)}")
    return CPU if named.type == "cpu" else META
