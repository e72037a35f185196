"""Powers, exponentials, chains and reflections of matrices, and tensors seen as matrices."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import numpy as np

from braidflow.core import dtypes
from braidflow.ops import factorizations, namespace, return_types
from braidflow.ops.linear_systems import inv_ex
from braidflow.ops.matrix_inverses import inv, solve
from braidflow.ops.matrix_records import matrix_op
from braidflow.ops.norms import matrix_norm
from braidflow.ops.registration import public
from braidflow.tensor import Tensor, apply
from braidflow.tensor.autocast import full_precision


def _require_square(name: str, A: Tensor) -> None:
    if A.ndim < 2 or A.shape[-1] != A.shape[-2]:
        raise RuntimeError(f"{name}: A must be batches of square matrices, not {list(A.shape)}")


@public(out=True)
def matrix_power(input: Tensor, n: int) -> Tensor:
    _require_square("linalg.matrix_power", input)
    if not operator.index(n):
        # Filling keeps the result in the input's history.
        diagonal = namespace.eye(input.shape[-1], dtype=dtypes.bool, device=input.device)
        return input.masked_fill(diagonal, 1).masked_fill(~diagonal, 0)
    result = base = input.clone() if n > 0 else inv(input)
    for digit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if digit == "1" else result @ result
    return result


def _exponential(A: np.ndarray) -> np.ndarray:
    """Taylor's series of a matrix halved until its norm is below 1, squared as often."""
    norms = np.abs(A, dtype=np.float64).sum(-1, keepdims=True).max(-2, keepdims=True, initial=0)
    halvings = np.maximum(np.frexp(norms)[1], 0)
    small = np.where(np.isfinite(norms), np.ldexp(A.astype(np.float64), -halvings), np.nan)
    result = identity = np.eye(A.shape[-1])
    for term in range(18, 0, -1):
        result = identity + small @ result / term
    for step in range(halvings.max(initial=0)):
        result = np.where(step < halvings, result @ result, result)
    return result


def _exponential_gradient(A: Tensor, result: Tensor, grad: Tensor) -> Tensor:
    """The derivative in a direction is a corner of the exponential of a block matrix."""
    rows = [namespace.cat(each, -1) for each in ([A.mT, grad], [namespace.zeros_like(A), A.mT])]
    return matrix_exp(namespace.cat(rows, -2))[..., : A.shape[-1], A.shape[-1] :]


MATRIX_EXP = matrix_op("linalg.matrix_exp", lambda rows, columns: [(rows, rows)], _exponential, _exponential_gradient)


@public
@full_precision
def matrix_exp(A: Tensor) -> Tensor:
    return apply(MATRIX_EXP, (A,))


@full_precision
def cond(A: Tensor, p: float | str | None = None) -> Tensor:
    if p is None or p in (2, -2):
        values = factorizations.svdvals(A)
        if not values.shape[-1]:
            return values.sum(-1)
        return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    inverse, info = inv_ex(A)
    if not A.shape[-1]:
        return A.sum((-2, -1))
    inverse = inverse.masked_fill(info[..., None, None] > 0, 0)
    return (matrix_norm(A, p) * matrix_norm(inverse, p)).masked_fill(info > 0, math.inf)


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """Multiplies in the order that takes the fewest operations."""
    if len(tensors) < 2:
        raise RuntimeError(f"multi_dot(): expected at least 2 tensors but got {len(tensors)}")
    first, *middle, last = tensors
    chain = [first.unsqueeze(0) if first.ndim == 1 else first, *middle, last.unsqueeze(1) if last.ndim == 1 else last]
    if any(each.ndim != 2 for each in chain):
        raise RuntimeError(
            f"multi_dot(): needs matrices, or vectors at the ends: {[list(each.shape) for each in tensors]}"
        )
    sizes = [each.shape[0] for each in chain] + [chain[-1].shape[1]]
    # The least cost of each run of matrices, and where to split it.
    best = {(start, start + 1): (0, 0) for start in range(len(chain))}
    for length in range(2, len(sizes)):
        for start, end in zip(range(len(sizes)), range(length, len(sizes))):
            best[start, end] = min(
                (best[start, split][0] + best[split, end][0] + sizes[start] * sizes[split] * sizes[end], split)
                for split in range(start + 1, end)
            )

    def product(start: int, end: int) -> Tensor:
        split = best[start, end][1]
        return product(start, split).mm(product(split, end)) if split else chain[start]

    return product(0, len(chain)).reshape((*first.shape[:-1], *last.shape[1:]))


def tensorinv(A: Tensor, ind: int = 2) -> Tensor:
    size = math.prod(A.shape[ind:])
    if ind <= 0 or size != math.prod(A.shape[:ind]):
        raise RuntimeError(f"linalg.tensorinv: {ind=} must be positive and split {list(A.shape)} into equal products")
    return inv(A.reshape(size, size)).reshape((*A.shape[ind:], *A.shape[:ind]))


def tensorsolve(A: Tensor, B: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    if dims is not None:
        A = A.movedim(tuple(dims), tuple(range(-len(dims), 0)))
    size = math.prod(A.shape[B.ndim :])
    if size * size != A.numel() or size != B.numel():
        raise RuntimeError(f"linalg.tensorsolve: shapes {list(A.shape)} and {list(B.shape)} give no square system")
    return solve(A.reshape(size, size), B.reshape(size)).reshape(A.shape[B.ndim :])


def powers(x: Tensor, count: int) -> Tensor:
    """The first `count` powers of each element, along a new last dimension."""
    repeated = x.unsqueeze(-1).expand(*x.shape, count)
    return repeated.masked_fill(namespace.arange(count, device=x.device) == 0, 1).cumprod(-1)


def vander(x: Tensor, *, N: int | None = None) -> Tensor:
    x = x if x.ndim else x.unsqueeze(0)
    count = x.shape[-1] if N is None else N
    if count < 2:
        raise RuntimeError(f"linalg.vander: N must be greater than 1, but is {count}")
    return powers(x, count)


def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    if x.dtype is not y.dtype or x.dtype.category in (dtypes.Category.BOOL, dtypes.Category.INTEGER):
        raise RuntimeError(f"linalg.vecdot: Expected one floating point dtype, but got {x.dtype} and {y.dtype}")
    return (x.conj() * y).sum(dim)


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    if input.ndim != other.ndim or input.size(dim) != 3 or other.size(dim) != 3 or input.dtype is not other.dtype:
        raise RuntimeError(
            f"linalg.cross: inputs must have one dtype, the same number of dimensions, and length 3 along {dim=}, "
            f"but got {input._layout.meta} and {other._layout.meta}"
        )
    return (input * other.roll(-1, dim) - input.roll(-1, dim) * other).roll(-1, dim)


def _reflected(name: str, A: Tensor, tau: Tensor, other: Tensor, transpose: bool) -> Tensor:
    """`other`, multiplied by the reflections that lie below the diagonal of A."""
    if tau.shape[:-1] != A.shape[:-2] or not tau.ndim or tau.shape[-1] > min(A.shape[-2:]) or tau.dtype is not A.dtype:
        raise RuntimeError(f"{name}: tau of {tau._layout.meta} does not fit reflectors of {A._layout.meta}")
    vectors = A.tril(-1) + namespace.eye(*A.shape[-2:], dtype=A.dtype, device=A.device)
    for index in range(tau.shape[-1])[:: 1 if transpose else -1]:
        vector = vectors[..., index : index + 1]
        other = other - (tau[..., index, None, None] * vector) @ (vector.mT @ other)
    return other.clone()


@full_precision
def householder_product(A: Tensor, tau: Tensor) -> Tensor:
    if A.ndim < 2 or A.shape[-2] < A.shape[-1]:
        raise RuntimeError(f"linalg.householder_product: needs at least as many rows as columns, not {list(A.shape)}")
    diagonal = namespace.eye(*A.shape[-2:], dtype=dtypes.bool, device=A.device)
    return _reflected("linalg.householder_product", A, tau, A.masked_fill(diagonal, 1).masked_fill(~diagonal, 0), False)


@public(out=True)
@full_precision
def ormqr(input: Tensor, tau: Tensor, other: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    if min(input.ndim, other.ndim) < 2 or input.shape[:-1] != (other if left else other.mT).shape[:-1]:
        raise RuntimeError(f"ormqr: reflectors of shape {list(input.shape)} cannot multiply {list(other.shape)}")
    if left:
        return _reflected("ormqr", input, tau, other, transpose)
    return _reflected("ormqr", input, tau, other.mT, not transpose).mT


def _reflectors(A: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    turned, tau = np.linalg.qr(A, "raw")
    return turned.mT, tau


GEQRF = matrix_op(
    "geqrf", lambda rows, columns: [(rows, columns), (min(rows, columns),)], _reflectors, None, square=False
)


@public(out=True)
@full_precision
def geqrf(input: Tensor) -> return_types.geqrf:
    return return_types.geqrf(*apply(GEQRF, (input,)))
