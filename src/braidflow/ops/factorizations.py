"""Inverses, determinants and factorizations of batches of matrices, on NumPy's LAPACK."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from braidflow.core import dtypes, shapes
from braidflow.core.meta import TensorMeta
from braidflow.core.op import Op, Rule
from braidflow.ops import namespace, return_types
from braidflow.ops.labels import letters
from braidflow.ops.registration import public
from braidflow.tensor import Tensor, apply
from braidflow.tensor.autocast import full_precision

Gradients = Sequence[Tensor | None]


class LinAlgError(RuntimeError):
    """A matrix lacks the property that its factorization needs."""


def _record(
    name: str,
    sizes: Rule,
    reference: Rule,
    gradient: Rule,
    *,
    square: bool = True,
    inputs: Sequence[str] = ("A",),
    attributes: Sequence[str] = (),
) -> Op:
    """`sizes` takes the first input's rows and columns, and the other arguments, to each output's last sizes."""

    def infer(matrix: TensorMeta, *rest: Any) -> list[TensorMeta]:
        if matrix.ndim < 2 or (square and matrix.shape[-1] != matrix.shape[-2]):
            raise RuntimeError(f"{name}: A must be batches of {'square ' * square}matrices, not {list(matrix.shape)}")
        if matrix.dtype not in (dtypes.float32, dtypes.float64):
            raise RuntimeError(f"{name}: Expected a float32 or float64 tensor, but got {matrix.dtype}")
        return [matrix.like((*matrix.shape[:-2], *each)) for each in sizes(*matrix.shape[-2:], *rest)]

    def compute(*arguments: Any) -> Any:
        try:
            return reference(*arguments)
        except np.linalg.LinAlgError as error:
            raise LinAlgError(f"{name}: {error}; the input has shape {list(arguments[0].shape)}") from None

    def rule(grads: Gradients, A: Tensor, results: Sequence[Tensor]) -> list[Tensor]:
        return [gradient(A, *results, *grads)]

    def labels(matrix: TensorMeta, *rest: Any) -> str:
        batch = letters(matrix.ndim - 2)
        return f"{batch}__->{','.join(batch.ljust(each.ndim, '_') for each in infer(matrix, *rest))}"

    rules: dict[str, Any] = {"gradient": rule, "labels": labels} if len(inputs) == 1 else {"gradient": gradient}
    return Op(name, inputs, attributes, infer=infer, reference=compute, **rules)


def _turned(matrix: Tensor) -> Tensor:
    return matrix.transpose(-1, -2)


def _skew(matrix: Tensor) -> Tensor:
    return matrix - _turned(matrix)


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


def _solve_gradient(grad: Tensor, A: Tensor, result: Tensor) -> list[Tensor]:
    of_right = apply(SOLVE, (_turned(A), grad))
    return [-of_right @ _turned(result), of_right]


def _slogdet_gradient(A: Tensor, sign: Tensor, size: Tensor, of_sign: Tensor | None, of_size: Tensor | None) -> Tensor:
    return A.new_zeros(A.shape) if of_size is None else of_size[..., None, None] * _turned(inv(A))


def _cholesky_gradient(A: Tensor, lower: Tensor, grad: Tensor) -> Tensor:
    inner, inverse = (_turned(lower) @ grad).tril(), inv(lower)
    return _turned(inverse) @ (inner + _turned(inner.tril(-1))) @ inverse / 2


def _eigh_gradient(A: Tensor, values: Tensor, vectors: Tensor, of_values: Any, of_vectors: Any) -> Tensor:
    terms = [] if of_values is None else [vectors * of_values.unsqueeze(-2)]
    if of_vectors is not None:
        terms.append(vectors @ _over_gaps(_skew(_turned(vectors) @ of_vectors) / 2, values))
    return _total(terms) @ _turned(vectors)


def _svd_gradient(
    A: Tensor, left: Tensor, values: Tensor, right: Tensor, of_left: Any, of_values: Any, of_right: Any
) -> Tensor:
    """As in PyTorch, the extra vectors of full matrices take no part."""
    count, across, down = values.shape[-1], values.unsqueeze(-2), values.unsqueeze(-1)
    left, right = left[..., :count], right[..., :count, :]
    terms = [] if of_values is None else [(left * of_values.unsqueeze(-2)) @ right]
    if of_left is not None:
        inner = _turned(left) @ of_left[..., :count]
        terms.append(left @ (_over_gaps(_skew(inner), values.square()) * across) @ right)
        if A.shape[-2] > count:
            terms.append(((of_left[..., :count] - left @ inner) / across) @ right)
    if of_right is not None:
        inner = of_right[..., :count, :] @ _turned(right)
        terms.append(left @ (down * _over_gaps(-_skew(inner), values.square())) @ right)
        if A.shape[-1] > count:
            terms.append(left @ ((of_right[..., :count, :] - inner @ right) / down))
    return _total(terms)


def _qr_gradient(A: Tensor, basis: Tensor, upper: Tensor, of_basis: Any, of_upper: Any) -> Tensor:
    if upper.shape[-1] != upper.shape[-2]:
        raise NotImplementedError(f"linalg.qr: the derivative needs a square R, but its shape is {list(upper.shape)}")
    of_basis = basis.new_zeros(basis.shape) if of_basis is None else of_basis
    inner = -_turned(of_basis) @ basis
    if of_upper is not None:
        inner = inner + upper @ _turned(of_upper)
    return (of_basis + basis @ (inner.tril() + _turned(inner.tril(-1)))) @ _turned(inv(upper))


def _pinv(A: np.ndarray, atol: float, rtol: float) -> np.ndarray:
    left, values, right = np.linalg.svd(_finite(A), full_matrices=False)
    inverted = np.where(values > np.maximum(atol, rtol * values[..., :1]), 1 / values, 0)
    return (left * inverted[..., None, :] @ right).mT


def _pinv_gradient(grad: Tensor, A: Tensor, result: Tensor) -> list[Tensor | None]:
    turned = _turned(grad)
    outside_columns = (turned - A @ (result @ turned)) @ result @ _turned(result)
    outside_rows = _turned(result) @ result @ (turned - turned @ result @ A)
    return [outside_columns + outside_rows - _turned(result @ turned @ result), None, None]


def _svd_sizes(rows: int, columns: int, full: bool) -> list[shapes.Shape]:
    count = min(rows, columns)
    return [(rows, rows if full else count), (count,), (columns if full else count, columns)]


def _qr_sizes(rows: int, columns: int, mode: str) -> list[shapes.Shape]:
    count = rows if mode == "complete" else min(rows, columns)
    return [(rows, count), (count, columns)]


INV = _record(
    "linalg.inv",
    lambda rows, columns: [(rows, rows)],
    np.linalg.inv,
    lambda A, inverse, grad: -_turned(inverse) @ grad @ _turned(inverse),
)
SOLVE: Op = _record(
    "linalg.solve", lambda rows, columns, B: [B.shape[-2:]], np.linalg.solve, _solve_gradient, inputs=["A", "B"]
)
DET = _record(
    "linalg.det",
    lambda rows, columns: [()],
    np.linalg.det,
    lambda A, determinant, grad: (grad * determinant)[..., None, None] * _turned(inv(A)),
)
SLOGDET = _record("linalg.slogdet", lambda rows, columns: [(), ()], np.linalg.slogdet, _slogdet_gradient)
CHOLESKY = _record("linalg.cholesky", lambda rows, columns: [(rows, rows)], np.linalg.cholesky, _cholesky_gradient)
EIGH = _record("linalg.eigh", lambda rows, columns: [(rows,), (rows, rows)], np.linalg.eigh, _eigh_gradient)
SVD = _record(
    "linalg.svd",
    _svd_sizes,
    lambda A, full: np.linalg.svd(_finite(A), full),
    _svd_gradient,
    square=False,
    attributes=["full"],
)
QR = _record("linalg.qr", _qr_sizes, np.linalg.qr, _qr_gradient, square=False, attributes=["mode"])
PINV = _record(
    "linalg.pinv",
    lambda rows, columns, atol, rtol: [(columns, rows)],
    _pinv,
    _pinv_gradient,
    square=False,
    inputs=["A", "atol", "rtol"],
)


@full_precision
def inv(A: Tensor) -> Tensor:
    return apply(INV, (A,))


@full_precision
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """X such that AX = B, or XA = B. B may be a batch of vectors."""
    vectors = B.ndim == 1 or B.shape == A.shape[:-1]
    if A.ndim < 2 or not B.ndim or A.dtype is not B.dtype or (vectors and not left):
        raise RuntimeError(f"linalg.solve: cannot solve with {left=} for A of {A._layout.meta}, B of {B._layout.meta}")
    right = B.unsqueeze(-1) if vectors else B if left else _turned(B)
    if right.shape[-2] != A.shape[-1]:
        raise RuntimeError(f"linalg.solve: Incompatible shapes of A and B: {list(A.shape)} and {list(B.shape)}")
    batch = shapes.broadcast("linalg.solve", A.shape[:-2], right.shape[:-2])
    result = apply(SOLVE, ((A if left else _turned(A)).expand(*batch, -1, -1), right))
    return result.squeeze(-1) if vectors else result if left else _turned(result)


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


@full_precision
def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    return _turned(apply(CHOLESKY, (_turned(A),))) if upper else apply(CHOLESKY, (A,))


@full_precision
def eigh(A: Tensor, UPLO: str = "L") -> return_types.linalg_eigh:
    if UPLO.upper() not in ("L", "U"):
        raise RuntimeError(f"linalg.eigh: Expected UPLO argument to be 'L' or 'U', but got {UPLO!r}")
    return return_types.linalg_eigh(*apply(EIGH, (A if UPLO.upper() == "L" else _turned(A),)))


def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    return eigh(A, UPLO).eigenvalues


@full_precision
def svd(A: Tensor, full_matrices: bool = True) -> return_types.linalg_svd:
    return return_types.linalg_svd(*apply(SVD, (A,), (bool(full_matrices),)))


def svdvals(A: Tensor) -> Tensor:
    return svd(A, False).S


@full_precision
def qr(A: Tensor, mode: str = "reduced") -> return_types.linalg_qr:
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(f"linalg.qr: mode must be 'reduced', 'complete' or 'r', but got {mode!r}")
    basis, upper = apply(QR, (A,), ("reduced" if mode == "r" else mode,))
    return return_types.linalg_qr(A.new_empty(0) if mode == "r" else basis, upper)


def _tolerances(A: Tensor, atol: float | None, rtol: float | None) -> tuple[float, float]:
    """Singular values up to the first, or up to the second times the largest, count as zero."""
    if rtol is None:
        precision = np.finfo(np.float64 if A.dtype is dtypes.float64 else np.float32).eps
        rtol = 0 if atol else float(precision) * max(A.shape[-2:], default=0)
    return float(atol or 0), float(rtol)


def pinv(A: Tensor, rcond: float | None = None, *, atol: float | None = None, rtol: float | None = None) -> Tensor:
    return apply(PINV, (A, *_tolerances(A, atol, rtol if rcond is None else rcond)))


@full_precision
def matrix_rank(A: Tensor, *, atol: float | None = None, rtol: float | None = None) -> Tensor:
    values, (atol, rtol) = svdvals(A.detach()), _tolerances(A, atol, rtol)
    return (values > (values[..., :1] * rtol).clamp(min=atol)).sum(-1)


@public(out=True)
def inverse(input: Tensor) -> Tensor:
    return inv(input)


@public
@full_precision
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    return pinv(input, rcond)
