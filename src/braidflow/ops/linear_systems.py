"""Gaussian elimination, and systems solved through factors or by least squares."""

from __future__ import annotations

import numpy as np

from braidflow.core import dtypes
from braidflow.core.op import Op
from braidflow.ops import factorizations, namespace, return_types
from braidflow.ops.checks import checked
from braidflow.ops.matrix_inverses import INV, solve_with, substitute
from braidflow.ops.matrix_records import LinAlgError, matrix_op
from braidflow.ops.registration import public
from braidflow.tensor import Tensor, apply
from braidflow.tensor.autocast import full_precision


def _eliminate(A: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Crout's order, with partial pivoting, on the whole batch at once."""
    count = min(A.shape[-2:])
    work = np.array(A, order="C").reshape(int(np.prod(A.shape[:-2])), *A.shape[-2:])
    batch, pivots = np.arange(len(work)), np.empty((len(work), count), np.int32)
    for step in range(count):
        here, after = slice(step, step + 1), slice(step + 1, None)
        work[:, step:, here] -= work[:, step:, :step] @ work[:, :step, here]
        rows = pivots[:, step] = step + np.abs(work[:, step:, step]).argmax(-1)
        work[batch, rows], work[batch, step] = work[batch, step], work[batch, rows]
        work[:, here, after] -= work[:, here, :step] @ work[:, :step, after]
        work[:, after, here] /= np.where(work[:, here, here] == 0, 1, work[:, here, here])
    return work.reshape(A.shape), pivots.reshape(*A.shape[:-2], count) + 1


def _row_order(pivots: np.ndarray, rows: int) -> np.ndarray:
    if ((pivots < 1) | (pivots > rows)).any():
        raise RuntimeError(f"pivots must lie between 1 and {rows}, but range from {pivots.min()} to {pivots.max()}")
    order = np.broadcast_to(np.arange(rows), (*pivots.shape[:-1], rows)).copy()
    for step in range(pivots.shape[-1]):
        other, displaced = pivots[..., step, None] - 1, order[..., step, None].copy()
        order[..., step, None] = np.take_along_axis(order, other, -1)
        np.put_along_axis(order, other, displaced, -1)
    return order


ROW_ORDER = Op(
    "linalg.row_order",
    ["pivots"],
    ["rows"],
    infer=lambda pivots, rows: pivots.like((*pivots.shape[:-1], rows), dtypes.int64),
    reference=_row_order,
)


def _order(name: str, LU: Tensor, pivots: Tensor) -> Tensor:
    """For each row of the factors, the row of the matrix that it stands for."""
    if LU.ndim < 2 or pivots.dtype is not dtypes.int32 or pivots.shape != (*LU.shape[:-2], min(LU.shape[-2:])):
        raise RuntimeError(
            f"{name}: lu_factor gives no pivots of {pivots._layout.meta} with factors of {LU._layout.meta}"
        )
    return apply(ROW_ORDER, (pivots,), (LU.shape[-2],))


def _permuted(matrix: Tensor, order: Tensor) -> Tensor:
    batch = namespace.broadcast_shapes(matrix.shape[:-2], order.shape[:-1])
    return matrix.expand(*batch, -1, -1).gather(-2, order.unsqueeze(-1).expand(*batch, *matrix.shape[-2:]))


def _unit_diagonal(A: Tensor) -> Tensor:
    return A.masked_fill(namespace.eye(*A.shape[-2:], dtype=dtypes.bool, device=A.device), 1)


def _factors(LU: Tensor) -> tuple[Tensor, Tensor]:
    count = min(LU.shape[-2:])
    return _unit_diagonal(LU[..., :count].tril()), LU[..., :count, :].triu()


def _lu_gradient(A: Tensor, LU: Tensor, pivots: Tensor, grad: Tensor, of_pivots: None) -> Tensor:
    """The rows or columns beyond the leading square solve triangular systems with its factors."""
    count = min(A.shape[-2:])
    (lower, upper), square = _factors(LU[..., :count, :count]), grad[..., :count, :count]
    beside = substitute(lower.mT, grad[..., :count, count:], True)
    below = substitute(upper, grad[..., count:, :count].mT, True).mT
    of_lower = (square - beside @ LU[..., :count, count:].mT).tril(-1)
    of_upper = (square - LU[..., count:, :count].mT @ below).triu()
    inner = (lower.mT @ of_lower).tril(-1) + (of_upper @ upper.mT).triu()
    first = substitute(upper, substitute(lower.mT, inner, True).mT, True).mT
    whole = namespace.cat([first, beside], -1) if A.shape[-1] > count else namespace.cat([first, below], -2)
    return _permuted(whole, _order("linalg.lu", LU, pivots).argsort(-1))


LU_FACTOR = matrix_op(
    "linalg.lu_factor",
    lambda rows, columns: [(rows, columns), (min(rows, columns),)],
    _eliminate,
    _lu_gradient,
    square=False,
    integers=1,
)


def _first(failed: Tensor) -> Tensor:
    """LAPACK's `info`: the position of the first failure, counted from 1, or else 0."""
    return (((failed.cumsum(-1) == 0).sum(-1) + 1) * failed.any(-1)).to(dtypes.int32)


def _check_system(name: str, A: Tensor, B: Tensor, left: bool = True) -> None:
    if min(A.ndim, B.ndim) < 2 or A.dtype is not B.dtype or {*A.shape[-2:]} != {B.shape[-2 if left else -1]}:
        equation = "AX = B" if left else "XA = B"
        raise RuntimeError(f"{name}: cannot solve {equation} for A of {A._layout.meta} and B of {B._layout.meta}")


@full_precision
def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> return_types.linalg_lu_factor_ex:
    if not pivot:
        raise RuntimeError("linalg.lu_factor: LU without pivoting is not implemented; use pivot=True")
    LU, pivots = apply(LU_FACTOR, (A,))
    info = _first(LU.diagonal(0, -2, -1) == 0)
    if check_errors:
        LU = checked(LU, info[..., None, None] == 0, "linalg.lu_factor: a pivot is zero; lu_factor_ex allows that")
    return return_types.linalg_lu_factor_ex(LU, pivots, info)


def lu_factor(A: Tensor, *, pivot: bool = True) -> return_types.linalg_lu_factor:
    return return_types.linalg_lu_factor(*lu_factor_ex(A, pivot=pivot, check_errors=True)[:2])


@public(method=False, out=True)
def lu_unpack(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> return_types.lu_unpack:
    permutation = LU_data.new_empty(0)
    if unpack_pivots:
        order = _order("lu_unpack", LU_data, LU_pivots)
        rows = namespace.arange(order.shape[-1], device=order.device)
        permutation = (rows.unsqueeze(-1) == order.unsqueeze(-2)).to(LU_data.dtype)
    factors = _factors(LU_data) if unpack_data else (LU_data.new_empty(0), LU_data.new_empty(0))
    return return_types.lu_unpack(permutation, *factors)


def lu(A: Tensor, *, pivot: bool = True) -> return_types.linalg_lu:
    return return_types.linalg_lu(*lu_unpack(*lu_factor_ex(A, pivot=pivot)[:2]))


@full_precision
def lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    _check_system("linalg.lu_solve", LU, B, left)
    order, lower, right = _order("linalg.lu_solve", LU, pivots), _unit_diagonal(LU), B if left else B.mT
    if bool(left) != bool(adjoint):
        result = substitute(LU, substitute(lower, _permuted(right, order), False), True)
    else:
        result = _permuted(substitute(lower.mT, substitute(LU.mT, right, False), True), order.argsort(-1))
    return result if left else result.mT


@full_precision
def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    _check_system("linalg.solve_triangular", A, B, left)
    A = _unit_diagonal(A) if unitriangular else A
    return substitute(A, B, bool(upper)) if left else substitute(A.mT, B.mT, not upper).mT


@public(out=True)
def triangular_solve(
    input: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> return_types.triangular_solve:
    _check_system("triangular_solve", A, input)
    solution = solve_triangular(A.mT if transpose else A, input, upper=upper != transpose, unitriangular=unitriangular)
    return return_types.triangular_solve(solution, A.expand(*solution.shape[:-2], -1, -1).clone())


def _regular(name: str, values: Tensor, info: Tensor) -> Tensor:
    return checked(values, (info == 0).all(), f"{name}: the matrix is singular", LinAlgError)


@full_precision
def inv_ex(A: Tensor, *, check_errors: bool = False) -> return_types.linalg_inv_ex:
    return return_types.linalg_inv_ex(apply(INV, (A,), (bool(check_errors),)), lu_factor_ex(A.detach()).info)


def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> return_types.linalg_solve_ex:
    LU, pivots, info = lu_factor_ex(A)
    result = solve_with(lambda _, right: lu_solve(LU, pivots, right, adjoint=not left), A, B, left)
    return return_types.linalg_solve_ex(_regular("linalg.solve_ex", result, info) if check_errors else result, info)


@full_precision
def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> return_types.linalg_cholesky_ex:
    factor = factorizations.cholesky_factor(A, upper, bool(check_errors))
    return return_types.linalg_cholesky_ex(factor, _first(~(factor.diagonal(0, -2, -1) > 0)))


@public(out=True)
@full_precision
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    _check_system("cholesky_solve", input2, input)
    lower = input2.mT if upper else input2
    return substitute(lower.mT, substitute(lower, input, False), True)


@public(out=True)
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    identity = namespace.eye(input.shape[-1] if input.ndim else 0, dtype=input.dtype, device=input.device)
    return _regular("cholesky_inverse", cholesky_solve(identity, input, upper), input.diagonal(0, -2, -1) == 0)


@full_precision
def lstsq(A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None) -> return_types.linalg_lstsq:
    """Every driver finds the solution of least norm. It decides which of the other results are filled."""
    driver = (driver or "gelsy").lower()
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError(f"linalg.lstsq: driver should be one of (gels, gelsy, gelsd, gelss), but got {driver!r}")
    vectors = B.ndim == 1 or B.shape == A.shape[:-1]
    right = B.unsqueeze(-1) if vectors else B
    if A.ndim < 2 or right.ndim != A.ndim or A.dtype is not B.dtype or A.shape[-2] != right.shape[-2]:
        raise RuntimeError(f"linalg.lstsq: cannot solve AX = B for A of {A._layout.meta} and B of {B._layout.meta}")
    rcond = 0.0 if driver == "gels" else None if rcond is None or rcond < 0 else rcond
    solution, rank = factorizations.pinv(A, rcond) @ right, factorizations.matrix_rank(A, rtol=rcond)
    if driver == "gels":
        solution = _regular("linalg.lstsq", solution, rank - min(A.shape[-2:]))
    residuals = A.new_empty(0)
    if A.shape[-2] > A.shape[-1] and driver != "gelsy" and (driver == "gels" or (rank == A.shape[-1]).all()):
        residuals = (A @ solution - right).square().sum(-2)
    return return_types.linalg_lstsq(
        solution.squeeze(-1) if vectors else solution,
        residuals,
        rank.new_empty(0) if driver == "gels" else rank,
        factorizations.svdvals(A.detach()) if driver in ("gelsd", "gelss") else A.new_empty(0),
    )
