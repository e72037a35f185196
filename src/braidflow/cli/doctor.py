"""`braidflow doctor`: what this installation found, and whether it works."""

from __future__ import annotations

import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib import metadata

import numpy as np

import braidflow as flow
from braidflow.backends.drivers import BACKENDS, Backend
from braidflow.core import settings
from braidflow.distributed import mpiexec
from braidflow.kernel import disk_cache
from braidflow.kernel.targets.processor import host_target
from braidflow.runtime import limits, memory

_FEATURES = ("avx2", "fma", "f16c", "avx512f", "avx512vl", "avx512bf16", "avx512vnni", "neon", "sve", "bf16")


def _cache() -> str:
    folder = disk_cache.directory()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        sizes = [entry.stat().st_size for entry in os.scandir(folder) if not entry.name.startswith(".")]
    except OSError as error:
        return f"{folder} is not usable ({error.strerror}), so every run compiles; set {settings.CACHE_DIR.name}"
    return f"{folder}, {len(sizes)} kernels, {memory.human(sum(sizes))}"


def _mpi() -> str:
    try:
        found = mpiexec.installation()
    except (ImportError, OSError) as error:
        return f"not usable: {error}"
    return f"{found.vendor} {found.version} through mpi4py {found.mpi4py_version}, started by {found.mpiexec}"


def _accelerator(backend: Backend) -> Iterator[tuple[str, str]]:
    if backend.caveat:
        yield f"{backend.title} back end", backend.caveat
    try:
        found = backend.devices()
    except RuntimeError as error:
        yield backend.title, f"not usable: {error}"
        return
    for index, each in enumerate(found):
        yield f"{backend.name}:{index}", backend.describe(each)


def _facts() -> Iterator[tuple[str, str]]:
    import llvmlite.binding as llvm

    target, features = host_target(), llvm.get_host_cpu_features()
    libraries = (f"{name} {metadata.version(name)}" for name in ("numpy", "llvmlite", "ml_dtypes", "safetensors"))
    yield (
        "braidflow",
        f"{flow.__version__} on Python {platform.python_version()}, {platform.system()} {platform.machine()}",
    )
    yield "libraries", ", ".join([*libraries, "LLVM " + ".".join(map(str, llvm.llvm_version_info))])
    yield "processor", f"{llvm.get_host_cpu_name()}: {' '.join(name for name in _FEATURES if features.get(name))}"
    yield "kernels", f"for {target.cpu}, {target.registers} registers of {8 * target.vector_bytes} bits"
    pairs = f"multiply pairs, with {target.pair_instruction or 'an emulated instruction'}"
    yield "bfloat16", f"products {pairs if target.multiplies_pairs else 'widen to float32'}"
    yield "threads", f"{flow.get_num_threads()} ({limits.usable_cores()} usable cores)"
    yield "memory budget", f"{memory.human(memory.limit())} of {memory.human(limits.usable_memory())}"
    yield "kernel cache", _cache()
    yield "back ends", ", ".join(["cpu", "meta", *(name for name, each in BACKENDS.items() if each.is_available())])
    for backend in BACKENDS.values():
        yield from _accelerator(backend)
    yield "MPI", _mpi()
    given = [f"{name}={os.environ[name]}" for each in settings.SETTINGS for name in each.names if name in os.environ]
    yield "settings", ", ".join(given) or "defaults"


def _products() -> str:
    left, right = np.random.default_rng(0).standard_normal((2, 384, 384), np.float32)
    x, y = flow.tensor(left, requires_grad=True), flow.tensor(right)
    np.testing.assert_allclose((x @ y).detach().numpy(), left @ right, atol=1e-3)
    (x @ y).sum().backward()
    np.testing.assert_allclose(x.grad.numpy()[0], right.sum(1), atol=1e-3)
    times = []
    for _ in range(50):
        start = time.perf_counter()
        y @ y
        flow.synchronize()
        times.append(time.perf_counter() - start)
    return f"matmul and its gradient match NumPy, at {2 * len(left) ** 3 / min(times) / 1e9:.0f} GFLOP/s"


def _errors() -> str:
    np.testing.assert_raises(flow.OutOfMemoryError, flow.empty, memory.limit() + 1, dtype=flow.uint8)
    np.testing.assert_raises(IndexError, flow.ones(3)[flow.tensor([7])].tolist)
    return "running out of memory and a bad index raise"


def run() -> None:
    for name, value in _facts():
        print(f"{name:15}{value}", flush=True)
    checks: list[Callable[[], str]] = [_products, _errors]
    for check in checks:
        try:
            print(f"{'self-test':15}ok: {check()}", flush=True)
        except Exception as error:
            sys.exit(f"{'self-test':15}FAILED: {type(error).__name__}: {error}")
