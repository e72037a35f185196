"""Integrals and derivatives of sampled functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from braidflow.core import dtypes, shapes
from braidflow.ops.joining import cat
from braidflow.ops.registration import public
from braidflow.tensor import Tensor


def _neighbours(values: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    count = max(values.size(dim) - 1, 0)
    return values.narrow(dim, 0, count), values.narrow(dim, values.size(dim) - count, count)


def _along(vector: Tensor, dim: int, rank: int) -> Tensor:
    return vector.reshape(shapes.replaced((1,) * rank, dim, vector.numel()))


def _areas(name: str, y: Tensor, x: Tensor | None, dx: float | None, dim: int) -> Tensor:
    """The trapezoids between neighbouring samples."""
    if x is not None and dx is not None:
        raise TypeError(f"{name}() takes either x or dx")
    if y.dtype is dtypes.bool or (x is not None and x.dtype is dtypes.bool):
        raise RuntimeError(f"{name}: bool tensors are not supported; convert them with .float()")
    dim = shapes.normalize_dim(name, dim, y.ndim)
    left, right = _neighbours(y, dim)
    if x is None:
        return (left + right) * ((1 if dx is None else dx) / 2)
    if x.ndim == 1 and len(x) != y.shape[dim] and y.shape[dim]:
        raise RuntimeError(f"{name}: there must be one x for each of the {y.shape[dim]} samples, but got {len(x)}")
    x = _along(x, dim, y.ndim) if x.ndim == 1 else x.reshape((1,) * (y.ndim - x.ndim) + x.shape)
    start, end = _neighbours(x, dim)
    return (left + right) * (end - start) / 2


@public(method=False, aliases=["trapz"])
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1) -> Tensor:
    if not y.size(dim):
        return y.new_zeros(shapes.replaced(y.shape, dim % y.ndim))
    return _areas("trapezoid", y, x, dx, dim).sum(dim)


@public(method=False)
def cumulative_trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1) -> Tensor:
    return _areas("cumulative_trapezoid", y, x, dx, dim).cumsum(dim)


def _derivative(values: Tensor, spacing: Any, dim: int, edge_order: int) -> Tensor:
    """The slope of the parabola through each sample and its two neighbours."""
    size = values.size(dim)
    if size <= edge_order:
        raise RuntimeError(f"gradient: dimension {dim} needs at least {edge_order + 1} samples, but has {size}")
    if isinstance(spacing, Tensor) and spacing.ndim:
        if spacing.shape != (size,):
            raise RuntimeError(f"gradient: dimension {dim} needs {size} coordinates, but got {list(spacing.shape)}")
        steps = _along(spacing.diff(), dim, values.ndim)
    else:
        steps = _along(values.new_ones(size - 1), dim, values.ndim) * spacing
    slopes = values.diff(dim=dim) / steps
    (before, after), (behind, ahead) = _neighbours(slopes, dim), _neighbours(steps, dim)
    bends = (after - before) / (behind + ahead)
    first, last = slopes.narrow(dim, 0, 1), slopes.narrow(dim, -1, 1)
    if edge_order == 2:
        first = first - (bends * behind).narrow(dim, 0, 1)
        last = last + (bends * ahead).narrow(dim, -1, 1)
    return cat([first, (before * ahead + after * behind) / (behind + ahead), last], dim)


@public(method=False)
def gradient(
    input: Tensor, *, spacing: Any = 1, dim: int | Sequence[int] | None = None, edge_order: int = 1
) -> tuple[Tensor, ...]:
    if input.dtype in (dtypes.uint8, dtypes.bool):
        raise RuntimeError(f"gradient: {input.dtype} is not supported; convert it with .float()")
    if edge_order not in (1, 2):
        raise RuntimeError(f"gradient: edge_order must be 1 or 2, but got {edge_order}")
    given = range(input.ndim) if dim is None else shapes.integers(dim)
    dims = [shapes.normalize_dim("gradient", each, input.ndim) for each in given]
    spacings = spacing if isinstance(spacing, Sequence) else [1 if spacing is None else spacing] * len(dims)
    if not len(spacings) == len(dims) == len(set(dims)):
        raise RuntimeError(
            f"gradient: expected a spacing for each of distinct dimensions, but got {len(spacings)} for {dims}"
        )
    values = input if input.dtype.is_differentiable else input.to(dtypes.get_default_dtype())
    return tuple(_derivative(values, step, each, edge_order) for step, each in zip(spacings, dims))
