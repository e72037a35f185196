"""Inverses, solutions of square systems and determinants, on NumPy's LAPACK."""

from __future__ import annotations

import math

import numpy as np

from braidflow.core import shapes
from braidflow.core.op import Op, Rule
from braidflow.ops import return_types
from braidflow.ops.matrix_records import each_matrix, matrix_op
from braidflow.ops.registration import public
from braidflow.tensor import Tensor, apply
from braidflow.tensor.autocast import full_precision


def _inverse(A: np.ndarray, strict: bool) -> np.ndarray:
    return np.linalg.inv(A) if strict else each_matrix(np.linalg.inv, A, lambda each: np.full_like(each, np.nan))


def _singular_cofactors(A: np.ndarray) -> np.ndarray:
    left, values, right = np.linalg.svd(np.nan_to_num(A))
    others = np.where(np.eye(len(A), dtype=bool), 1, values).prod(-1)
    return np.linalg.det(left @ right) * (left * others) @ right


def _cofactors(A: np.ndarray) -> np.ndarray:
    """The gradient of the determinant, which singular matrices have too."""
    return each_matrix(
        lambda each: np.linalg.det(each)[..., None, None] * np.linalg.inv(each).mT, A, _singular_cofactors
    )


def _cofactors_gradient(A: Tensor, cofactors: Tensor, grad: Tensor) -> Tensor:
    inverse = inv(A).mT
    return (grad * cofactors).sum((-2, -1), True) * inverse - cofactors @ grad.mT @ inverse


def _substitute(A: np.ndarray, B: np.ndarray, upper: bool) -> np.ndarray:
    """Halves the system, so that most of the work is in products."""
    half = A.shape[-1] // 2
    if not half:
        return B / A if A.shape[-1] else B.copy()
    first, second = (slice(half, None), slice(half)) if upper else (slice(half), slice(half, None))
    known = _substitute(A[..., first, first], B[..., first, :], upper)
    rest = _substitute(A[..., second, second], B[..., second, :] - A[..., second, first] @ known, upper)
    return np.concatenate((rest, known) if upper else (known, rest), -2)


def _substitute_gradient(grad: Tensor, A: Tensor, result: Tensor, upper: bool) -> list[Tensor]:
    of_right = substitute(A.mT, grad, not upper)
    of_matrix = -of_right @ result.mT
    return [of_matrix.triu() if upper else of_matrix.tril(), of_right]


def substitute(A: Tensor, B: Tensor, upper: bool) -> Tensor:
    """Solves AX = B, reading one triangle of A."""
    batch = shapes.broadcast("linalg.solve_triangular", A.shape[:-2], B.shape[:-2])
    return apply(SUBSTITUTE, (A.expand(*batch, -1, -1), B.expand(*batch, -1, -1)), (upper,))


def _solve_gradient(grad: Tensor, A: Tensor, result: Tensor) -> list[Tensor]:
    of_right = apply(SOLVE, (A.mT, grad))
    return [-of_right @ result.mT, of_right]


def _slogdet_gradient(A: Tensor, sign: Tensor, size: Tensor, of_sign: Tensor | None, of_size: Tensor | None) -> Tensor:
    return A.new_zeros(A.shape) if of_size is None else of_size[..., None, None] * apply(INV, (A,), (False,)).mT


INV = matrix_op(
    "linalg.inv",
    lambda rows, columns, strict: [(rows, rows)],
    _inverse,
    lambda A, inverse, grad: -inverse.mT @ grad @ inverse.mT,
    attributes=["strict"],
)
SUBSTITUTE = matrix_op(
    "linalg.solve_triangular",
    lambda rows, columns, B, upper: [B.shape[-2:]],
    _substitute,
    _substitute_gradient,
    inputs=["A", "B"],
    attributes=["upper"],
)
COFACTORS = matrix_op("linalg.cofactors", lambda rows, columns: [(rows, rows)], _cofactors, _cofactors_gradient)
SOLVE: Op = matrix_op(
    "linalg.solve", lambda rows, columns, B: [B.shape[-2:]], np.linalg.solve, _solve_gradient, inputs=["A", "B"]
)
DET = matrix_op(
    "linalg.det",
    lambda rows, columns: [()],
    np.linalg.det,
    lambda A, determinant, grad: grad[..., None, None] * apply(COFACTORS, (A,)),
)
SLOGDET = matrix_op("linalg.slogdet", lambda rows, columns: [(), ()], np.linalg.slogdet, _slogdet_gradient)


@full_precision
def inv(A: Tensor) -> Tensor:
    return apply(INV, (A,), (True,))


@full_precision
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """X such that AX = B, or XA = B. B may be a batch of vectors."""
    return solve_with(lambda matrix, right: apply(SOLVE, (matrix, right)), A, B, left)


def solve_with(solver: Rule, A: Tensor, B: Tensor, left: bool) -> Tensor:
    vectors = B.ndim == 1 or B.shape == A.shape[:-1]
    if A.ndim < 2 or not B.ndim or A.dtype is not B.dtype or (vectors and not left):
        raise RuntimeError(f"linalg.solve: cannot solve with {left=} for A of {A._layout.meta}, B of {B._layout.meta}")
    right = B.unsqueeze(-1) if vectors else B if left else B.mT
    if right.shape[-2] != A.shape[-1]:
        raise RuntimeError(f"linalg.solve: Incompatible shapes of A and B: {list(A.shape)} and {list(B.shape)}")
    batch = shapes.broadcast("linalg.solve", A.shape[:-2], right.shape[:-2])
    result = solver((A if left else A.mT).expand(*batch, -1, -1), right)
    return result.squeeze(-1) if vectors else result if left else result.mT


@public
def det(A: Tensor) -> Tensor:
    return apply(DET, (A,))


@public
def slogdet(A: Tensor) -> return_types.linalg_slogdet:
    sign, size = apply(SLOGDET, (A,))
    return return_types.linalg_slogdet(sign.detach(), size)


@public
def logdet(input: Tensor) -> Tensor:
    sign, size = slogdet(input)
    return size.masked_fill(sign < 0, math.nan)


@public(out=True)
def inverse(input: Tensor) -> Tensor:
    return inv(input)
