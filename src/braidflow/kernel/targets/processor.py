"""The processor that kernels are generated for."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from braidflow.core import settings
from braidflow.core.dtypes import dtype


class Dialect(NamedTuple):
    """A device's C; by default OpenCL's, whose words kernels are written in."""

    prelude: str = "#pragma OPENCL FP_CONTRACT OFF\n"
    # What precedes a kernel's name, without and with a fixed size of work-group.
    entry: str = "__kernel void"
    sized_entry: str = "__kernel __attribute__((reqd_work_group_size({}, 1, 1))) void"
    # What declares an array that a work-group shares.
    shared: str = "__local"
    # The name of a signed byte.
    byte: str = "char"
    # What comes first on a device that has float64.
    float64_prelude: str = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable"


@dataclass(frozen=True, eq=False)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    # The private cache of one core, which a task's packed operands should fit in.
    cache_bytes: int = 512 << 10
    # The instruction for `math.pair_dot`, if there is one; and whether bfloat16 products are built on `pair_dot`.
    pair_instruction: str | None = None
    multiplies_pairs: bool = False
    # The instruction for `math.quad_dot`, if there is one.
    quad_instruction: str | None = None
    # Kernels are compiled by LLVM, or written in this dialect of C for a device's driver.
    dialect: Dialect | None = None
    has_float64: bool = True
    # Elements in a task: enough to hide claiming it, few enough that a descheduled thread holds up little.
    task_elements: int = 1 << 14
    # With fewer independent parts than this, a reduction is cut further.
    wanted_tasks: int = 32

    def lanes(self, element: dtype) -> int:
        return self.vector_bytes // element.itemsize if self.dialect is None else 1


NEON = Target("aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32)

_chosen: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)


@functools.cache
def _cache_bytes(level: int) -> int | None:
    path = Path(f"/sys/devices/system/cpu/cpu0/cache/index{level}/size")
    return int(path.read_text().strip().rstrip("K")) << 10 if path.exists() else None


def overflows_caches(size: int) -> bool:
    """Whether a pass over this many bytes pushes its own start out of the last cache, which other cores share."""
    return size > 0.75 * (_cache_bytes(3) or math.inf)


@functools.cache
def host_target() -> Target:
    import llvmlite.binding as llvm

    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    cache, pairs = _cache_bytes(2) or Target.cache_bytes, settings.BFLOAT16_PAIRS.get()
    if settings.CPU_TARGET.get() == "avx2":
        if not features.get("avx2"):
            raise RuntimeError(f"{settings.CPU_TARGET.name}=avx2, but this processor has no AVX2; unset it")
        return Target(triple, "x86-64-v3", "", 32, 16, cache, None, bool(pairs), "vpmaddwd")
    if features.get("avx512vl"):
        vector_bytes, registers = 64, 32
    elif features.get("avx2"):
        vector_bytes, registers = 32, 16
    else:
        vector_bytes, registers = 16, 32 if triple.startswith("aarch64") else 16
    if triple.startswith("aarch64"):
        # LLVM reports only some of the features that Linux lists.
        features["bf16"] = "bf16" in Path("/proc/cpuinfo").read_text().split()
    instruction = "vdpbf16ps" if features.get("avx512bf16") else "bfdot" if features.get("bf16") else None
    if pairs is None:
        # Intel's cores with AMX run the instruction at half the rate of their float32 multiply-adds.
        pairs = instruction is not None and not features.get("amx-bf16")
    cpu = llvm.get_host_cpu_name()
    has_vnni = features.get("avx512vnni" if vector_bytes == 64 else "avxvnni")
    quads = "vpdpbusd" if has_vnni else "vpmaddwd" if features.get("avx2") else None
    return Target(triple, cpu, features.flatten(), vector_bytes, registers, cache, instruction, pairs, quads)


def current_target() -> Target:
    return _chosen.get() or host_target()


@contextlib.contextmanager
def cross_compiling(target: Target) -> Iterator[None]:
    """Schedules and kernels built inside are for `target`, which is a device or another processor."""
    token = _chosen.set(target)
    try:
        yield
    finally:
        _chosen.reset(token)
