"""The processor that kernels are generated for."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from braidflow.core import settings
from braidflow.core.dtypes import dtype


@dataclass(frozen=True, eq=False)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    # The private cache of one core, which a task's packed operands should fit in.
    cache_bytes: int = 512 << 10

    def lanes(self, element: dtype) -> int:
        return self.vector_bytes // element.itemsize


NEON = Target("aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32)

_chosen: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)


def _second_level_cache() -> int:
    path = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
    return int(path.read_text().strip().rstrip("K")) << 10 if path.exists() else Target.cache_bytes


@functools.cache
def host_target() -> Target:
    import llvmlite.binding as llvm

    triple, features, cache = llvm.get_process_triple(), llvm.get_host_cpu_features(), _second_level_cache()
    if settings.CPU_TARGET.get() == "avx2":
        if not features.get("avx2"):
            raise RuntimeError(f"{settings.CPU_TARGET.name}=avx2, but this processor has no AVX2; unset it")
        return Target(triple, "x86-64-v3", "", 32, 16, cache)
    if features.get("avx512vl"):
        vector_bytes, registers = 64, 32
    elif features.get("avx2"):
        vector_bytes, registers = 32, 16
    else:
        vector_bytes, registers = 16, 32 if triple.startswith("aarch64") else 16
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), vector_bytes, registers, cache)


def current_target() -> Target:
    return _chosen.get() or host_target()


@contextlib.contextmanager
def cross_compiling(target: Target) -> Iterator[None]:
    """Schedules and kernels built inside are for `target`: take their object code, and do not run them here."""
    token = _chosen.set(target)
    try:
        yield
    finally:
        _chosen.reset(token)
