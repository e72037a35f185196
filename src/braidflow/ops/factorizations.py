"""Cholesky, QR, symmetric eigenvalue and singular value factorizations, and what follows from the last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from braidflow.core import dtypes, shapes
from braidflow.ops import namespace, return_types
from braidflow.ops.matrix_inverses import inv, substitute
from braidflow.ops.matrix_records import each_matrix, matrix_op
from braidflow.ops.registration import public
from braidflow.tensor import Tensor, apply
from braidflow.tensor.autocast import full_precision


def _skew(matrix: Tensor) -> Tensor:
    return matrix - matrix.mT


def _over_gaps(matrix: Tensor, values: Tensor) -> Tensor:
    """Entry (i, j) divided by `values[j] - values[i]`, and zeros on the diagonal."""
    diagonal = namespace.eye(values.shape[-1], dtype=dtypes.bool, device=values.device)
    return matrix / (values.unsqueeze(-2) - values.unsqueeze(-1)).masked_fill(diagonal, math.inf)


def _total(terms: Sequence[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def _finite(matrix: np.ndarray) -> np.ndarray:
    # LAPACK's iterations need not end on such values.
    if not np.isfinite(matrix).all():
        raise np.linalg.LinAlgError("the matrix contains non-finite values")
    return matrix


def _partial_cholesky(A: np.ndarray) -> np.ndarray:
    """Stops at the first pivot that is not positive, and leaves it on the diagonal."""
    lower = np.tril(A)
    for column in range(len(A)):
        lower[column:, column] -= lower[column:, :column] @ lower[column, :column]
        if not lower[column, column] > 0:
            break
        lower[column:, column] /= np.sqrt(lower[column, column])
    return lower


def _cholesky(A: np.ndarray, strict: bool) -> np.ndarray:
    lower = each_matrix(np.linalg.cholesky, A, _partial_cholesky)
    failed = np.argwhere(~(lower.diagonal(0, -2, -1) > 0))
    if strict and len(failed):
        *batch, column = failed[0].tolist()
        where = f" of batch element {batch}" if batch else ""
        raise np.linalg.LinAlgError(f"the leading minor of order {column + 1}{where} is not positive-definite")
    return lower


def _cholesky_gradient(A: Tensor, lower: Tensor, grad: Tensor) -> Tensor:
    inner, inverse = (lower.mT @ grad).tril(), inv(lower)
    return inverse.mT @ (inner + inner.tril(-1).mT) @ inverse / 2


def _eigh_gradient(A: Tensor, values: Tensor, vectors: Tensor, of_values: Any, of_vectors: Any) -> Tensor:
    terms = [] if of_values is None else [vectors * of_values.unsqueeze(-2)]
    if of_vectors is not None:
        terms.append(vectors @ _over_gaps(_skew(vectors.mT @ of_vectors) / 2, values))
    return _total(terms) @ vectors.mT


def _svd_gradient(
    A: Tensor, left: Tensor, values: Tensor, right: Tensor, of_left: Any, of_values: Any, of_right: Any
) -> Tensor:
    """As in PyTorch, the extra vectors of full matrices take no part."""
    count, across, down = values.shape[-1], values.unsqueeze(-2), values.unsqueeze(-1)
    left, right = left[..., :count], right[..., :count, :]
    terms = [] if of_values is None else [(left * of_values.unsqueeze(-2)) @ right]
    if of_left is not None:
        inner = left.mT @ of_left[..., :count]
        terms.append(left @ (_over_gaps(_skew(inner), values.square()) * across) @ right)
        if A.shape[-2] > count:
            terms.append(((of_left[..., :count] - left @ inner) / across) @ right)
    if of_right is not None:
        inner = of_right[..., :count, :] @ right.mT
        terms.append(left @ (down * _over_gaps(-_skew(inner), values.square())) @ right)
        if A.shape[-1] > count:
            terms.append(left @ ((of_right[..., :count, :] - inner @ right) / down))
    return _total(terms)


def _qr_gradient(A: Tensor, basis: Tensor, upper: Tensor, of_basis: Any, of_upper: Any) -> Tensor:
    count = upper.shape[-2]
    if upper.shape[-1] < count:
        raise RuntimeError(f"linalg.qr: mode='complete' has no derivative for tall matrices such as {list(A.shape)}")
    of_basis = basis.new_zeros(basis.shape) if of_basis is None else of_basis
    if upper.shape[-1] > count:
        # The first columns decide the basis, in which R expresses the others.
        of_upper = upper.new_zeros(upper.shape) if of_upper is None else of_upper
        of_basis = of_basis + A[..., count:] @ of_upper[..., count:].mT
        first = _qr_gradient(A[..., :count], basis, upper[..., :count], of_basis, of_upper[..., :count])
        return namespace.cat([first, basis @ of_upper[..., count:]], -1)
    inner = -of_basis.mT @ basis
    if of_upper is not None:
        inner = inner + upper @ of_upper.mT
    return substitute(upper, (of_basis + basis @ (inner.tril() + inner.tril(-1).mT)).mT, True).mT


def _pinv(A: np.ndarray, atol: Any, rtol: Any, hermitian: bool) -> np.ndarray:
    A = np.tril(A) + np.tril(A, -1).mT if hermitian else A
    left, values, right = np.linalg.svd(_finite(A), full_matrices=False)
    inverted = np.where(values > np.maximum(atol, rtol * values[..., :1]), 1 / values, 0)
    return (left * inverted[..., None, :] @ right).mT


def _pinv_gradient(grad: Tensor, A: Tensor, result: Tensor) -> list[Tensor | None]:
    turned = grad.mT
    outside_columns = (turned - A @ (result @ turned)) @ result @ result.mT
    outside_rows = result.mT @ result @ (turned - turned @ result @ A)
    return [outside_columns + outside_rows - (result @ turned @ result).mT, None, None]


def _svd_sizes(rows: int, columns: int, full: bool) -> list[shapes.Shape]:
    count = min(rows, columns)
    return [(rows, rows if full else count), (count,), (columns if full else count, columns)]


def _qr_sizes(rows: int, columns: int, mode: str) -> list[shapes.Shape]:
    count = rows if mode == "complete" else min(rows, columns)
    return [(rows, count), (count, columns)]


CHOLESKY = matrix_op(
    "linalg.cholesky",
    lambda rows, columns, strict: [(rows, rows)],
    _cholesky,
    _cholesky_gradient,
    attributes=["strict"],
)
EIGH = matrix_op("linalg.eigh", lambda rows, columns: [(rows,), (rows, rows)], np.linalg.eigh, _eigh_gradient)
SVD = matrix_op(
    "linalg.svd",
    _svd_sizes,
    lambda A, full: np.linalg.svd(_finite(A), full),
    _svd_gradient,
    square=False,
    attributes=["full"],
)
QR = matrix_op("linalg.qr", _qr_sizes, np.linalg.qr, _qr_gradient, square=False, attributes=["mode"])
PINV = matrix_op(
    "linalg.pinv",
    lambda rows, columns, atol, rtol, hermitian: [(columns, rows)],
    _pinv,
    _pinv_gradient,
    square=False,
    inputs=["A", "atol", "rtol"],
    attributes=["hermitian"],
)


@full_precision
def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    return cholesky_factor(A, upper, True)


def cholesky_factor(A: Tensor, upper: bool, strict: bool) -> Tensor:
    lower = apply(CHOLESKY, (A.mT if upper and A.ndim > 1 else A,), (strict,))
    return lower.mT if upper else lower


@full_precision
def eigh(A: Tensor, UPLO: str = "L") -> return_types.linalg_eigh:
    if UPLO.upper() not in ("L", "U"):
        raise RuntimeError(f"linalg.eigh: Expected UPLO argument to be 'L' or 'U', but got {UPLO!r}")
    return return_types.linalg_eigh(*apply(EIGH, (A if UPLO.upper() == "L" else A.mT,)))


def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    return eigh(A, UPLO).eigenvalues


@full_precision
def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> return_types.linalg_svd:
    if driver is not None:
        raise RuntimeError(f"linalg.svd: {driver=} names a routine of cuSOLVER; leave it out")
    return return_types.linalg_svd(*apply(SVD, (A,), (bool(full_matrices),)))


def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    return svd(A, False, driver=driver).S


@full_precision
def qr(A: Tensor, mode: str = "reduced") -> return_types.linalg_qr:
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(f"linalg.qr: mode must be 'reduced', 'complete' or 'r', but got {mode!r}")
    basis, upper = apply(QR, (A,), ("reduced" if mode == "r" else mode,))
    return return_types.linalg_qr(A.new_empty(0) if mode == "r" else basis, upper)


Tolerance = Tensor | float | None


def _tolerances(A: Tensor, atol: Tolerance, rtol: Tolerance) -> list[Any]:
    """Singular values up to the first, or up to the second times the largest, count as zero."""
    if rtol is None:
        precision = np.finfo(np.float64 if A.dtype is dtypes.float64 else np.float32).eps
        rtol = (atol is None or atol <= 0) * (float(precision) * max(A.shape[-2:], default=0))
    return [
        each.detach().expand(A.shape[:-2]).unsqueeze(-1) if isinstance(each, Tensor) else float(each or 0)
        for each in (atol, rtol)
    ]


def _check_hermitian(A: Tensor, hermitian: bool) -> None:
    if hermitian and (A.ndim < 2 or A.shape[-1] != A.shape[-2]):
        raise RuntimeError(f"hermitian=True needs batches of square matrices, not {list(A.shape)}")


def pinv(
    A: Tensor, rcond: Tolerance = None, hermitian: bool = False, *, atol: Tolerance = None, rtol: Tolerance = None
) -> Tensor:
    _check_hermitian(A, hermitian)
    return apply(PINV, (A, *_tolerances(A, atol, rtol if rcond is None else rcond)), (bool(hermitian),))


@full_precision
def matrix_rank(
    A: Tensor, tol: Tolerance = None, hermitian: bool = False, *, atol: Tolerance = None, rtol: Tolerance = None
) -> Tensor:
    _check_hermitian(A, hermitian)
    values = svdvals((A.tril() + A.tril(-1).mT if hermitian else A).detach())
    absolute, relative = _tolerances(A, atol, rtol) if tol is None else _tolerances(A, tol, 0)
    return ((values > absolute) & (values > values[..., :1] * relative)).sum(-1)


@public
@full_precision
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    return pinv(input, rcond)
