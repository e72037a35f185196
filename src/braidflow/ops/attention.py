"""Scaled dot-product attention."""

from __future__ import annotations

import math

from braidflow.core import dtypes
from braidflow.ops import functional_namespace as F
from braidflow.ops.reductions import widened
from braidflow.ops.registration import functional
from braidflow.tensor import Tensor


@functional
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A query that may attend to no key gives zeros."""
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = widened(query) @ widened(key).transpose(-2, -1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=dtypes.bool).triu(1), -math.inf)
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype is dtypes.bool else scores + attn_mask
        blind = (scores == -math.inf).all(-1, True)
        weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return (F.dropout(weights, dropout_p) @ widened(value)).to(query.dtype)
