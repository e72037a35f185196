"""How exactly a GPU multiplies float32 matrices. The CPU always uses every bit."""

from __future__ import annotations

from braidflow.backends.cuda.switches import matmul
from braidflow.ops.registration import public


@public(method=False)
def get_float32_matmul_precision() -> str:
    return matmul.precision


@public(method=False)
def set_float32_matmul_precision(precision: str) -> None:
    """With "high" or "medium", CUDA's products may use TF32, as with `backends.cuda.matmul.allow_tf32`."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"set_float32_matmul_precision: expected 'highest', 'high' or 'medium', not {precision!r}")
    matmul.precision = precision
