"""Compiles kernels for a GPU's architecture. It needs no GPU and no driver."""

from __future__ import annotations

import hashlib

from braidflow.backends.cuda import load_cupy
from braidflow.backends.cuda.dialect import DIALECT
from braidflow.kernel import disk_cache
from braidflow.kernel.targets.processor import Target

# Without contraction, a multiplication and an addition round as they do on the CPU.
_OPTIONS = ["--std=c++17", "--fmad=false", "--device-as-default-execution-space", "--disable-warnings"]
_SHARED_BYTES = 48 << 10
_TASKS_PER_PROCESSOR = 512


def target_for(architecture: str, processors: int) -> Target:
    """`architecture` is a name such as "sm_90"."""
    tasks = processors * _TASKS_PER_PROCESSOR
    return Target("cuda", architecture, "", 4, 0, _SHARED_BYTES, dialect=DIALECT, task_elements=1, wanted_tasks=tasks)


def check_capability(major: int, minor: int) -> None:
    known = load_cupy().cuda.nvrtc.getSupportedArchs()
    if 10 * major + minor not in known:
        raise RuntimeError(
            f"this GPU has compute capability {major}.{minor}, but the installed NVRTC compiles only for "
            f"{', '.join(str(each / 10) for each in known)}; upgrade nvidia-cuda-nvrtc, or use another GPU"
        )


def compile_source(text: str, architecture: str) -> bytes:
    nvrtc = load_cupy().cuda.nvrtc
    program = nvrtc.createProgram(text, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*_OPTIONS, f"--gpu-architecture={architecture}"])
        # CuPy drops the last byte, taking it for a string's terminator.
        return nvrtc.getCUBIN(program) + b"\0"
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC failed for {architecture} ({error}):\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def machine_code(text: str, architecture: str) -> bytes:
    """Through the disk cache."""
    identity = repr((text, architecture, _OPTIONS, load_cupy().cuda.nvrtc.getVersion()))
    key = "cuda_" + hashlib.sha256(identity.encode()).hexdigest()[:40]
    if (code := disk_cache.read(key)) is None:
        disk_cache.write(key, code := compile_source(text, architecture))
    return code
