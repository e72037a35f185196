"""Covariances, and histograms with edges."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from braidflow.backends.drivers import widest_float
from braidflow.core import dtypes
from braidflow.ops import return_types
from braidflow.ops.checks import checked, within
from braidflow.ops.complex_parts import owned, packed, pairs_of
from braidflow.ops.counting import searchsorted
from braidflow.ops.ranges import linspace
from braidflow.ops.reductions import require_floating
from braidflow.ops.registration import public
from braidflow.tensor import Tensor


def _weights(name: str, weights: Tensor, count: int, floating: bool) -> Tensor:
    if weights.ndim > 1 or weights.numel() != count or weights.is_floating_point() != floating:
        kind = "floating point" if floating else "integer"
        raise RuntimeError(f"cov: {name} must be a vector of {count} {kind} weights, but got {weights._layout.meta}")
    return within(weights, 0, math.inf, f"cov: {name} cannot be negative")


@public
def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """Rows are variables, and columns are observations."""
    if input.ndim > 2 or input.dtype is dtypes.bool:
        raise RuntimeError(f"cov: expected numbers in at most two dimensions, but got {input._layout.meta}")
    rows = input if input.ndim == 2 else input.reshape(1, input.numel())
    rows = rows if rows.dtype.is_differentiable else rows.to(dtypes.get_default_dtype())
    count = rows.shape[1]
    if fweights is None and aweights is None:
        centred = rows - rows.mean(1, True)
        return (centred @ centred.mH / max(count - correction, 0)).squeeze()
    # The degrees of freedom are a difference of sums, which may nearly cancel.
    element, wide = rows.dtype, widest_float(rows.device)
    rows, weights = rows.to(dtypes.promote_types(element, wide)), rows.new_ones(count, dtype=wide)
    if fweights is not None:
        weights = weights * _weights("fweights", fweights, count, False)
    if aweights is not None:
        aweights = _weights("aweights", aweights, count, True).to(wide)
        weights = weights * aweights
    total = weights.sum()
    if count:
        total = checked(total, total != 0, "cov: the weights sum to zero, and cannot be normalized")
    centred = rows - (rows * weights).sum(1, True) / total
    freedom = total - correction * (1 if aweights is None or not correction else (weights * aweights).sum() / total)
    return (centred @ (centred * weights).mH / freedom.clamp(min=0)).squeeze().to(element)


@public
def corrcoef(input: Tensor) -> Tensor:
    covariance = cov(input)
    if not covariance.ndim:
        return covariance / covariance
    deviations = covariance.diagonal().real.sqrt()
    ratios = covariance / deviations.unsqueeze(1) / deviations
    return owned(packed(pairs_of(ratios).clamp(-1, 1))) if ratios.is_complex() else ratios.clamp(-1, 1)


def _edges(values: Tensor, bins: Tensor | int, limits: Sequence[float] | None) -> Tensor:
    if isinstance(bins, Tensor):
        if bins.ndim != 1 or len(bins) < 2 or bins.dtype is not values.dtype or limits is not None:
            raise RuntimeError(
                f"histogram: edges must be two or more of {values.dtype}, without a range, but got {bins._layout.meta}"
            )
        return bins.detach().clone()
    low, high = limits or ((values.min().item(), values.max().item()) if values.numel() else (0, 1))
    if operator.index(bins) < 1 or not -math.inf < low <= high < math.inf:
        raise RuntimeError(f"histogram: needs bins > 0 and a finite range in order, but got {bins} and [{low}, {high}]")
    margin = 0.5 if low == high else 0
    return linspace(low - margin, high + margin, bins + 1, dtype=values.dtype, device=values.device)


@public(method=False)
def histogramdd(
    input: Tensor, bins: Any, range: Sequence[float] | None = None, weight: Tensor | None = None, density: bool = False
) -> return_types.histogramdd:
    """The last dimension holds each point's coordinates. The last bin includes its right edge."""
    require_floating("histogram", input.dtype, NotImplementedError)
    if input.ndim < 2 or (weight is not None and (weight.shape, weight.dtype) != (input.shape[:-1], input.dtype)):
        raise RuntimeError(f"histogramdd: expected rows of points with a weight each, but got {input._layout.meta}")
    columns = input.detach().flatten(0, -2).unbind(1)
    bins = bins if isinstance(bins, Sequence) else [bins] * len(columns)
    if len(bins) != len(columns) or (range is not None and len(range) != 2 * len(columns)):
        raise RuntimeError(
            f"histogramdd: each of {len(columns)} coordinates needs its bins and two limits, not {range}"
        )
    amounts = input.new_ones(math.prod(input.shape[:-1])) if weight is None else weight.detach().reshape(-1)
    places, volumes, edges = amounts.new_zeros(amounts.shape, dtype=dtypes.int64), input.new_ones(()), []
    for dim, (values, own) in enumerate(zip(columns, bins)):
        edges.append(edge := _edges(values, own, range and range[2 * dim : 2 * dim + 2]))
        amounts = amounts.where((values >= edge[0]) & (values <= edge[-1]), 0)
        places = places * (len(edge) - 1) + (searchsorted(edge, values, right=True) - 1).clamp(0, len(edge) - 2)
        volumes = volumes.unsqueeze(-1) * edge.diff()
    counts = amounts.new_zeros(volumes.numel()).index_add(0, places, amounts).view(volumes.shape)
    return return_types.histogramdd(counts / counts.sum() / volumes if density else counts, tuple(edges))


@public(out=True)
def histogram(
    input: Tensor,
    bins: Tensor | int = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> return_types.histogram:
    weight = None if weight is None else weight.reshape(-1)
    counts, (edges,) = histogramdd(input.reshape(input.numel(), 1), [bins], range, weight, density)
    return return_types.histogram(counts, edges)
