"""Calls cuBLAS.

CuPy's own wrappers refuse a stream that is being recorded, and cannot set a workspace, so these go through ctypes.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any, NamedTuple

from braidflow.backends.gpu.driver import Place
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.core.errors import OutOfMemoryError

TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77
GEMM_DEFAULT, MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, STATUS_ALLOC_FAILED = -1, 16, 3

# An address, a type and a leading dimension.
_MATRIX = [c_void_p, c_int, c_int]
_BATCH = [*_MATRIX, c_longlong]
_SIZES = [c_void_p, *[c_int] * 5]
PARAMETERS: dict[str, list[Any]] = {
    "cublasCreate_v2": [c_void_p],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmEx": [*_SIZES, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int],
    "cublasGemmStridedBatchedEx": [*_SIZES, c_void_p, *_BATCH, *_BATCH, c_void_p, *_BATCH, c_int, c_int, c_int],
}
_SINGLES, _DOUBLES = ((kind(1), kind(0)) for kind in (ctypes.c_float, ctypes.c_double))


class Matrix(NamedTuple):
    """In column-major terms. Strides count elements."""

    is_transposed: bool
    leading: int
    batch_stride: int


class Gemm(NamedTuple):
    """`batch` products of (rows, depth) by (depth, columns). The results are column-major, with no gaps."""

    rows: int
    columns: int
    depth: int
    batch: int
    first: Matrix
    second: Matrix


class Types(NamedTuple):
    factors: dtype
    result: dtype
    allows_tf32: bool


def gemm_call(gemm: Gemm, types: Types, first: int, second: int, result: int) -> tuple[Any, ...]:
    """The function's name, and its arguments after the handle."""
    is_double, is_batched = types.factors is dtypes.float64, gemm.batch > 1
    one, zero = map(ctypes.addressof, _DOUBLES if is_double else _SINGLES)

    def described(address: int, element: dtype, matrix: Matrix) -> tuple[int, ...]:
        return (address, TYPES[element], matrix.leading, matrix.batch_stride)[: 3 + is_batched]

    return (
        "cublasGemmStridedBatchedEx" if is_batched else "cublasGemmEx",
        *(gemm.first.is_transposed, gemm.second.is_transposed, gemm.rows, gemm.columns, gemm.depth),
        *(one, *described(first, types.factors, gemm.first), *described(second, types.factors, gemm.second)),
        *(zero, *described(result, types.result, Matrix(False, gemm.rows, gemm.rows * gemm.columns))),
        *[gemm.batch] * is_batched,
        COMPUTE_64F if is_double else COMPUTE_32F_FAST_TF32 if types.allows_tf32 else COMPUTE_32F,
        GEMM_DEFAULT,
    )


@functools.cache
def _library() -> Any:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib  # type: ignore[import-untyped]

        library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(f"cuBLAS comes with the cuda extra ({error}): pip install 'braidflow[cuda]'") from None
    for name, parameters in PARAMETERS.items():
        getattr(library, name).argtypes = parameters
    library.cublasGetStatusName.restype = ctypes.c_char_p
    return library


def call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        message = f"{name} failed with {_library().cublasGetStatusName(status).decode()}"
        if status == STATUS_ALLOC_FAILED:
            raise OutOfMemoryError(f"can't allocate memory: {message}. Free some tensors, then call cuda.empty_cache()")
        raise RuntimeError(message)


class Handle:
    """One GPU's. Threads take turns, since a product may be several kernels that share the workspace."""

    def __init__(self, context: Any) -> None:
        self._context, self._lock, self._handle = context, threading.Lock(), c_void_p()
        # What NVIDIA recommends. Without a workspace of ours, each recording would allocate its own.
        self._size = (32 if context.properties["major"] >= 9 else 4) << 20
        # A graph may be queued between two kernels of another thread's product, so recordings share a second one.
        self._plain, self._recorded = (context.own_buffer(self._size) for _ in range(2))
        call("cublasCreate_v2", ctypes.byref(self._handle))
        call("cublasSetMathMode", self._handle, MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)

    def multiply(self, gemm: Gemm, types: Types, *places: Place) -> None:
        name, *arguments = gemm_call(gemm, types, *(buffer.address + offset for buffer, offset in places))
        stream = self._context.stream
        workspace = self._plain if stream is self._context.queue else self._recorded
        with self._lock:
            # In this order, since setting the stream resets the workspace.
            call("cublasSetStream_v2", self._handle, stream.ptr)
            call("cublasSetWorkspace_v2", self._handle, workspace.address, self._size)
            call(name, self._handle, *arguments)


handle_of = functools.cache(Handle)
