"""Distances and similarities between vectors."""

from __future__ import annotations

import numpy as np

from braidflow.core import shapes
from braidflow.core.meta import result_type
from braidflow.ops import namespace
from braidflow.ops.families import meta_of
from braidflow.ops.norms import flat_power, normalize, vector_norm
from braidflow.ops.reductions import (
    require_floating,
    widened,
)
from braidflow.ops.registration import functional, public
from braidflow.tensor import Tensor
from braidflow.tensor.autocast import full_precision


@public
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return vector_norm(input - other, p)


# Differences are formed for a block of rows at a time, of about this many elements.
_DISTANCE_BLOCK = 1 << 22
_COMPUTE_MODES = ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")


@public(method=False)
@full_precision
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _COMPUTE_MODES[0]) -> Tensor:
    """Distances (..., P, R) between the rows of (..., P, M) and those of (..., R, M)."""
    if compute_mode not in _COMPUTE_MODES:
        raise ValueError(f"cdist(): compute_mode must be one of {_COMPUTE_MODES}, but got {compute_mode!r}")
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1] or p < 0:
        raise RuntimeError(
            f"cdist(): needs p >= 0 and matrices with rows of one length, but got {p=} and shapes {list(x1.shape)} "
            f"and {list(x2.shape)}"
        )
    many_rows = compute_mode == _COMPUTE_MODES[0] and max(x1.shape[-2], x2.shape[-2]) > 25
    if p == 2 and (many_rows or compute_mode == _COMPUTE_MODES[1]):
        require_floating("cdist", x1.dtype)
        # The rows' own squares ride along in the product, which saves two passes over the result.
        own1, own2 = x1.square().sum(-1, True), x2.square().sum(-1, True)
        left = namespace.cat([-2 * x1, own1, namespace.ones_like(own1)], -1)
        squares = left @ namespace.cat([x2, namespace.ones_like(own2), own2], -1).transpose(-1, -2)
        return flat_power(squares.clamp(min=0), 0.5)
    blocks = x1.split(max(1, _DISTANCE_BLOCK // max(1, x2.numel())), -2)
    order = p if x1.shape[-1] else 2
    return namespace.cat([vector_norm(each.unsqueeze(-2) - x2.unsqueeze(-3), order, -1) for each in blocks], -2)


@functional
@public(method=False)
def pdist(input: Tensor, p: float = 2) -> Tensor:
    """The distance between each pair of rows, in the order of the upper triangle."""
    if input.ndim != 2:
        raise RuntimeError(f"pdist(): needs a matrix, but the shape is {list(input.shape)}")
    count = input.shape[0]
    rows, columns = np.triu_indices(count, 1)
    places = namespace.tensor(rows * count + columns, device=input.device)
    return cdist(input, input, p, _COMPUTE_MODES[2]).flatten().index_select(0, places)


@functional
@public(method=False)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    element = require_floating("cosine_similarity", result_type(meta_of(x1), meta_of(x2)))
    if eps < 0:
        raise RuntimeError(f"cosine_similarity(): eps must be non-negative, but got {eps}")
    shape = shapes.broadcast("cosine_similarity", x1.shape, x2.shape)
    first, second = (normalize(widened(each.to(element)).expand(shape), 2, dim, eps) for each in (x1, x2))
    return (first * second).sum(dim).to(element)


@functional
@public(method=False)
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)
