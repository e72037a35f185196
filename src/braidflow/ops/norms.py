"""Vector and matrix norms, and scaling by them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from braidflow.core import dtypes, shapes
from braidflow.core.shapes import Shape
from braidflow.kernel import Value
from braidflow.kernel.math import sqrt
from braidflow.kernel.reducer import Reducer, State, add_states
from braidflow.ops import namespace
from braidflow.ops.factorizations import svdvals
from braidflow.ops.labels import is_split
from braidflow.ops.reductions import (
    Dims,
    kept,
    numpy_keywords,
    reduce,
    reduced_count,
    reduced_shape,
    reduction,
    require_floating,
    summed_labels,
    wide_zero,
    widened,
)
from braidflow.ops.registration import functional, public
from braidflow.ops.sparse_tensors import elements
from braidflow.tensor import Tensor


def _squared(value: Value) -> State:
    wide = value.cast(dtypes.float64)
    return [wide * wide]


def _euclidean_gradient(grad: Tensor, input: Tensor, result: Tensor, dims: Shape) -> Tensor:
    # Dividing by infinity makes the gradient of a zero vector zero.
    return kept(grad, input.shape, dims) * (input / kept(result.masked_fill(result == 0, math.inf), input.shape, dims))


def _norm_of_pieces(input: Tensor, dims: Shape, keepdim: bool) -> Tensor:
    return reduce(SUM_OF_SQUARES, input, dims, keepdim).sqrt().to(input.dtype)


SUM_OF_SQUARES = reduction(
    "sum_of_squares",
    Reducer(wide_zero, add_states, _squared),
    lambda element: dtypes.float64,
    None,
    lambda input, **options: np.sum(np.square(input.astype(np.float64)), **options),
    labels=summed_labels,
)
EUCLIDEAN_NORM = reduction(
    "euclidean_norm",
    Reducer(wide_zero, add_states, _squared, lambda state, count: [sqrt(state[0])]),
    lambda element: element,
    _euclidean_gradient,
    lambda input, **options: np.sqrt(np.sum(np.square(input.astype(np.float64)), **options)),
    spread=lambda input, dims, keepdim: _norm_of_pieces if is_split(input, dims) else None,
)


def flat_power(base: Tensor, exponent: float) -> Tensor:
    """A power whose gradient at zero is zero."""
    zeros = base == 0
    return base.masked_fill(zeros, 1).pow(exponent).masked_fill(zeros, 0 if exponent > 0 else math.inf)


def _converted(name: str, input: Tensor, dtype: dtypes.dtype | None) -> Tensor:
    require_floating(name, input.dtype)
    if dtype is not None and dtypes.promote_types(input.dtype, dtype) is not dtype:
        raise RuntimeError(f"{name}(): dtype={dtype} cannot hold the input's {input.dtype}")
    return input.to(dtype or input.dtype)


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None
) -> Tensor:
    if x.is_complex():
        x, dtype = x.abs(), dtype and dtype.to_real()
    x = _converted("vector_norm", x, dtype)
    if x.is_sparse and dim is None and not keepdim and ord >= 0:
        x = elements(x)
    if ord == 2:
        return reduce(EUCLIDEAN_NORM, x, dim, keepdim)
    dims = shapes.normalize_dims("vector_norm", dim, x.ndim)
    if (ord < 0 or ord == math.inf) and not reduced_count(x.shape, dims):
        raise RuntimeError(f"vector_norm(): the {ord} norm of no elements is undefined; the shape is {list(x.shape)}")
    sizes = x.abs()
    if ord == 0:
        return sizes.sign().masked_fill(x.isnan(), 1).sum(dims, keepdim)
    if ord == 1:
        return sizes.sum(dims, keepdim)
    if math.isinf(ord):
        return sizes.amax(dims, keepdim) if ord > 0 else sizes.amin(dims, keepdim)
    return flat_power(flat_power(widened(sizes), ord).sum(dims, keepdim), 1 / ord).to(x.dtype)


def matrix_norm(
    A: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    if A.is_complex() and ord not in ("nuc", 2, -2):
        A, dtype = A.abs(), dtype and dtype.to_real()
    A = _converted("matrix_norm", A, dtype)
    if A.ndim < 2 or len(shapes.integers(dim)) != 2:
        raise RuntimeError(f"matrix_norm(): needs two dimensions, but got dim={dim} of shape {list(A.shape)}")
    dims = shapes.normalize_dims("matrix_norm", dim, A.ndim)
    if ord == "fro":
        return vector_norm(A, 2, dims, keepdim)
    matrices = A.movedim(tuple(dim), (-2, -1))
    if ord in ("nuc", 2, -2):
        sizes = svdvals(matrices)
    elif ord in (1, -1, math.inf, -math.inf):
        sizes = matrices.abs().sum(-2 if ord in (1, -1) else -1)
    else:
        raise RuntimeError(f"matrix_norm(): Order {ord!r} not supported; use 'fro', 'nuc', ±1, ±2 or ±inf")
    if isinstance(ord, str) or (ord > 0 and not sizes.shape[-1]):
        result = sizes.sum(-1)
    else:
        result = sizes.amax(-1) if ord > 0 else sizes.amin(-1)
    return result.reshape(reduced_shape(A.shape, dims, keepdim))


@public(out=True)
@numpy_keywords
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    if p is None or p == "fro":
        p = 2
    if isinstance(p, str):
        dims = tuple(range(input.ndim)) if dim is None else shapes.integers(dim)
        return matrix_norm(input, p, dims, keepdim, dtype=dtype)
    return vector_norm(input, p, dim, keepdim, dtype=dtype)


@public(out=True, inplace=True)
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Shrinks each slice along `dim` whose norm exceeds `maxnorm`."""
    if input.ndim < 2 or p <= 0 or maxnorm < 0:
        raise RuntimeError(
            f"renorm(): needs two dimensions, p > 0 and maxnorm >= 0, but got {list(input.shape)}, {p} and {maxnorm}"
        )
    others = shapes.replaced(range(input.ndim), shapes.normalize_dim("renorm", dim, input.ndim))
    sizes = vector_norm(widened(input), p, others, True)
    return (input * namespace.where(sizes > maxnorm, maxnorm / (sizes + 1e-7), 1)).to(input.dtype)


@functional
def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12, out: Tensor | None = None) -> Tensor:
    return namespace.true_divide(input, vector_norm(input, p, dim, True).clamp(min=eps), out=out)
