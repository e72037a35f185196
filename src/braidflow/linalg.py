"""Linear algebra: norms, inverses, determinants and factorizations."""

from __future__ import annotations

from braidflow.core import dtypes, shapes
from braidflow.ops.factorizations import (
    LinAlgError,
    cholesky,
    det,
    eigh,
    eigvalsh,
    inv,
    matrix_rank,
    pinv,
    qr,
    slogdet,
    solve,
    svd,
    svdvals,
)
from braidflow.ops.norms import matrix_norm, vector_norm
from braidflow.ops.reductions import Dims, numpy_keywords
from braidflow.runtime import tracebacks
from braidflow.tensor import Tensor

__all__ = [
    "LinAlgError",
    "cholesky",
    "det",
    "eigh",
    "eigvalsh",
    "inv",
    "matrix_norm",
    "matrix_rank",
    "norm",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "vector_norm",
]


@numpy_keywords
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """A vector norm over one dimension, or a matrix norm over two. With neither `ord` nor `dim`, the 2-norm of all."""
    dims = tuple(range(input.ndim)) if dim is None else shapes.integers(dim)
    if len(dims) not in (1, 2) and (ord is not None or dim is not None):
        raise RuntimeError(f"linalg.norm: needs one or two dimensions, but got {dim=} of shape {list(input.shape)}")
    if isinstance(ord, str) or (ord is not None and len(dims) == 2):
        return matrix_norm(input, ord, dims, keepdim, dtype=dtype)
    return vector_norm(input, 2 if ord is None else ord, dims, keepdim, dtype=dtype)


tracebacks.guard(globals())
