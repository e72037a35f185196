"""Every environment variable that braidflow reads, each declared once."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024))
}


SETTINGS: list[Setting[Any]] = []


@dataclass(frozen=True)
class Setting(Generic[T]):
    name: str
    meaning: str
    accepted: str
    default: str
    parse: Callable[[str], T]
    # OneFlow has it too, so it is also read under that prefix.
    from_oneflow: bool = False

    def __post_init__(self) -> None:
        SETTINGS.append(self)

    @property
    def names(self) -> list[str]:
        """In order of precedence."""
        return [self.name, self.name.replace("BRAIDFLOW", "ONEFLOW")] if self.from_oneflow else [self.name]

    def get(self) -> T | None:
        """The value, or None when the variable is unset or empty."""
        for name in self.names:
            if text := os.environ.get(name, "").strip():
                try:
                    return self.parse(text)
                except (ValueError, KeyError, RuntimeError):
                    raise ValueError(f"{name}={text!r} is not valid: use {self.accepted}") from None
        return None


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", text.lower())
    if match is None:
        raise ValueError(text)
    return int(min(float(match[1]) * _UNITS[match[2]], 2**62))


def _between(lowest: int, highest: int) -> Callable[[str], int]:
    return lambda text: lowest + range(lowest, highest + 1).index(int(text))


def _choice(*names: str) -> Callable[[str], str]:
    return lambda text: names[names.index(text.lower())]


def _switch(text: str) -> bool:
    return {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}[text.lower()]


MOST_THREADS = 1024
_SWITCH = "1, true, on, 0, false or off"

BFLOAT16_PAIRS = Setting(
    "BRAIDFLOW_BFLOAT16_PAIRS",
    "whether bfloat16 products multiply pairs of values, or else widen them to float32",
    _SWITCH,
    "1 if the processor has a fast instruction for it",
    _switch,
)
CACHE_DIR = Setting(
    "BRAIDFLOW_CACHE_DIR",
    "where compiled kernels are kept",
    "a folder",
    "~/.cache/braidflow",
    lambda text: Path(text).expanduser(),
)
COLLECTIVE_TIMEOUT = Setting(
    "BRAIDFLOW_COLLECTIVE_TIMEOUT",
    "how many seconds a rank waits for others before it ends the job",
    "an integer from 1 to 10000000",
    "1800",
    _between(1, 10_000_000),
)
CPU_TARGET = Setting(
    "BRAIDFLOW_CPU_TARGET", "the instruction set of generated kernels", "host or avx2", "host", _choice("host", "avx2")
)
CUSTOM_OP_PATH = Setting(
    "BRAIDFLOW_CUSTOM_OP_PATH",
    "folders of custom operators that outrank the installed ones; the first wins",
    "folders, with colons between",
    "none",
    lambda text: [Path(os.path.expanduser(each)).absolute() for each in dict.fromkeys(text.split(":")) if each],
)
FULL_TRACEBACKS = Setting("BRAIDFLOW_FULL_TRACEBACKS", "whether errors show all our frames", _SWITCH, "0", _switch)
LAZY_COMPILE_MODE = Setting(
    "BRAIDFLOW_LAZY_COMPILE_MODE",
    "who makes each rank's plan of a graph on global tensors",
    "naive, rank_per_iter, rank_per_thread or rank_per_process",
    "rank_per_process",
    _choice("naive", "rank_per_iter", "rank_per_thread", "rank_per_process"),
    True,
)
MEMORY_LIMIT = Setting(
    "BRAIDFLOW_MEMORY_LIMIT",
    "the budget for tensors",
    "bytes, or a size such as 512MB or 2GiB",
    "90% of the machine's or container's memory",
    byte_count,
)
NUM_THREADS = Setting(
    "BRAIDFLOW_NUM_THREADS",
    "how many threads run kernels",
    f"an integer from 1 to {MOST_THREADS}",
    "the cores that affinity and quota allow, divided among the ranks that share them",
    _between(1, MOST_THREADS),
)
OPENCL = Setting("BRAIDFLOW_OPENCL", "0: the OpenCL driver is never loaded", _SWITCH, "1", _switch)
OPENCL_STYLE = Setting(
    "BRAIDFLOW_OPENCL_STYLE",
    "how OpenCL work is cut: into many small work-items, as for a GPU, or few large ones",
    "gpu or cpu",
    "by the device's type",
    _choice("gpu", "cpu"),
)
CPU_TUNE = Setting(
    "BRAIDFLOW_CPU_TUNE",
    "1: the CPU's products are timed in several ways, and the fastest is kept",
    _SWITCH,
    "0",
    _switch,
)
OPENCL_TUNE = Setting(
    "BRAIDFLOW_OPENCL_TUNE", "1: OpenCL products are tuned, as inside `flow.opencl.tuning()`", _SWITCH, "0", _switch
)
PASSES = (
    *("dead_code", "stages", "common", "constants", "layout", "checkpoints", "recompute", "fusion", "sink"),
    *("pipeline", "reductions", "gathers", "patterns", "scales", "siblings", "integers", "packing", "slopes"),
)
SKIP_PASSES = Setting(
    "BRAIDFLOW_SKIP_PASSES",
    "compiler passes to leave out, when looking for a fault",
    f"any of {', '.join(PASSES)}, with commas between",
    "none",
    lambda text: [_choice(*PASSES)(name.strip()) for name in text.split(",")],
)
VM_MULTI_THREAD = Setting(
    "BRAIDFLOW_VM_MULTI_THREAD", "0: no VM threads, every op runs at its call", _SWITCH, "1", _switch, True
)
VM_COMPUTE_ON_WORKER_THREAD = Setting(
    "BRAIDFLOW_VM_COMPUTE_ON_WORKER_THREAD", "0: kernels run on the scheduler thread", _SWITCH, "1", _switch, True
)
VM_THREAD_MIN_ONLINE_MICROSECONDS = Setting(
    "BRAIDFLOW_VM_THREAD_MIN_ONLINE_MICROSECONDS",
    "how long an idle thread spins before it sleeps; 0: never",
    "an integer from 0 to 10000000",
    "50, or 0 when ranks have more threads than cores",
    _between(0, 10_000_000),
    True,
)
EAGER_FUSION = Setting(
    "BRAIDFLOW_EAGER_FUSION", "0: queued elementwise ops never share a pass over memory", _SWITCH, "1", _switch
)
WINOGRAD = Setting(
    "BRAIDFLOW_WINOGRAD",
    "0: 3x3 convolutions on the CPU are plain sums, which are slower and round less",
    _SWITCH,
    "1",
    _switch,
)
