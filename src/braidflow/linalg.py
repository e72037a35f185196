"""Linear algebra: norms, inverses, determinants and factorizations."""

from __future__ import annotations

from braidflow.core import dtypes, shapes
from braidflow.ops import eigenvalues, factorizations, linear_systems, matrix_functions, matrix_inverses, norms
from braidflow.ops.matrix_records import LinAlgError
from braidflow.ops.namespace import matmul
from braidflow.ops.reductions import Dims, numpy_keywords
from braidflow.ops.registration import with_out
from braidflow.runtime import tracebacks
from braidflow.tensor import Tensor

__all__ = [
    "LinAlgError",
    "cholesky",
    "cholesky_ex",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "householder_product",
    "inv",
    "inv_ex",
    "lstsq",
    "lu",
    "lu_factor",
    "lu_factor_ex",
    "lu_solve",
    "matmul",
    "matrix_exp",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "multi_dot",
    "norm",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_ex",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensorinv",
    "tensorsolve",
    "vander",
    "vecdot",
    "vector_norm",
]

eig = with_out(eigenvalues.eig)
eigvals = with_out(eigenvalues.eigvals)
cholesky = with_out(factorizations.cholesky)
det = with_out(matrix_inverses.det)
eigh = with_out(factorizations.eigh)
eigvalsh = with_out(factorizations.eigvalsh)
inv = with_out(matrix_inverses.inv)
matrix_rank = with_out(factorizations.matrix_rank)
pinv = with_out(factorizations.pinv)
qr = with_out(factorizations.qr)
slogdet = with_out(matrix_inverses.slogdet)
solve = with_out(matrix_inverses.solve)
svd = with_out(factorizations.svd)
svdvals = with_out(factorizations.svdvals)
cholesky_ex = with_out(linear_systems.cholesky_ex)
inv_ex = with_out(linear_systems.inv_ex)
lstsq = with_out(linear_systems.lstsq)
lu = with_out(linear_systems.lu)
lu_factor = with_out(linear_systems.lu_factor)
lu_factor_ex = with_out(linear_systems.lu_factor_ex)
lu_solve = with_out(linear_systems.lu_solve)
solve_ex = with_out(linear_systems.solve_ex)
solve_triangular = with_out(linear_systems.solve_triangular)
cond = with_out(matrix_functions.cond)
cross = with_out(matrix_functions.cross)
householder_product = with_out(matrix_functions.householder_product)
matrix_exp = with_out(matrix_functions.matrix_exp)
matrix_power = with_out(matrix_functions.matrix_power)
multi_dot = with_out(matrix_functions.multi_dot)
tensorinv = with_out(matrix_functions.tensorinv)
tensorsolve = with_out(matrix_functions.tensorsolve)
vander = with_out(matrix_functions.vander)
vecdot = with_out(matrix_functions.vecdot)
matrix_norm = with_out(norms.matrix_norm)
vector_norm = with_out(norms.vector_norm)


def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return A.diagonal(offset, dim1, dim2)


@with_out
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
