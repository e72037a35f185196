"""Attention with its projections and heads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from braidflow.core import dtypes
from braidflow.ops.attention import scaled_dot_product_attention
from braidflow.ops.dropout import dropout
from braidflow.ops.joining import cat
from braidflow.ops.matmul import linear
from braidflow.ops.padding import pad
from braidflow.ops.registration import functional
from braidflow.tensor import Tensor

_NAME = "multi_head_attention_forward"


def _require(condition: bool, message: str, error: type[Exception] = AssertionError) -> None:
    if not condition:
        raise error(f"{_NAME}: {message}")


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int) -> None:
    if query.ndim not in (2, 3) or not query.ndim == key.ndim == value.ndim or key.shape[:-1] != value.shape[:-1]:
        raise AssertionError(
            f"{_NAME}: query, key and value must all be batched (3-D) or unbatched (2-D), with a value for each key, "
            f"but got {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
        )
    _require(query.shape[-1] == width, f"was expecting embedding dimension of {width}, but got {query.shape[-1]}")
    _require(heads > 0 and width % heads == 0, f"embed_dim {width} not divisible by num_heads {heads}")


def _additive(name: str, mask: Tensor, element: dtypes.dtype) -> Tensor:
    """Here True hides a key, which is the opposite of `scaled_dot_product_attention`'s masks."""
    if mask.dtype is dtypes.bool:
        return mask.new_zeros(mask.shape, dtype=element).masked_fill(mask, -math.inf)
    _require(mask.is_floating_point(), f"only bool and floating types of {name} are supported, but got {mask.dtype}")
    return mask


def _merged_mask(
    attn_mask: Tensor | None, padding: Tensor | None, shape: Sequence[int], batched: bool, element: dtypes.dtype
) -> Tensor | None:
    """One additive mask, which broadcasts to the scores' `shape`."""
    batch, heads, queries, keys = shape
    mask = None
    if attn_mask is not None:
        allowed = [(queries, keys), (batch * heads, queries, keys)]
        error = RuntimeError if attn_mask.ndim == 2 or (attn_mask.ndim == 3 and batched) else AssertionError
        message = f"attn_mask should have the shape {allowed[0]} or {allowed[1]}, but has {tuple(attn_mask.shape)}"
        _require(tuple(attn_mask.shape) in allowed, message, error)
        mask = _additive("attn_mask", attn_mask, element)
        mask = mask.unflatten(0, (batch, heads)) if mask.ndim == 3 else mask
    if padding is not None:
        wanted = (batch, keys) if batched else (keys,)
        message = f"key_padding_mask should have the shape {wanted}, but has {tuple(padding.shape)}"
        _require(padding.shape == wanted, message)
        padding = _additive("key_padding_mask", padding, element).reshape(batch, 1, 1, keys)
        mask = padding if mask is None else mask + padding
    return mask


def _projected(inputs: Sequence[Tensor], packed: Tensor | None, weights: Sequence[Any], bias: Tensor | None) -> Any:
    """Inputs that are the same tensor share one product with the packed weight."""
    query, key, value = inputs
    if packed is not None and key is value:
        if query is key:
            return linear(query, packed, bias).chunk(3, -1)
        sizes = (query.shape[-1], 2 * query.shape[-1])
        own, shared = zip(packed.split(sizes), (None, None) if bias is None else bias.split(sizes))
        return linear(query, *own), *linear(key, *shared).chunk(2, -1)
    biases = (None,) * 3 if bias is None else bias.chunk(3)
    return [linear(*each) for each in zip(inputs, weights if packed is None else packed.chunk(3), biases)]


def _static(name: str, static: Tensor, like: Tensor) -> Tensor:
    batch, heads, _, width = like.shape
    message = f"{name} should have the shape ({batch * heads}, S, {width}), but has {tuple(static.shape)}"
    _require(static.ndim == 3 and (static.shape[0], static.shape[2]) == (batch * heads, width), message)
    return static.unflatten(0, (batch, heads))


def _with_row(heads: Tensor, row: Tensor) -> Tensor:
    batch, count, _, width = heads.shape
    return cat([heads, row.to(heads.dtype).reshape(count, 1, width).expand(batch, count, 1, width)], 2)


def _weights(query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
    scores = (query * query.shape[-1] ** -0.5) @ key.transpose(-2, -1)
    if mask is None:
        return scores.softmax(-1)
    mask = mask.to(scores.dtype)
    blind = (mask == -math.inf).all(-1, True)
    return (scores + mask.masked_fill(blind, 0)).softmax(-1).masked_fill(blind, 0)


def attend_with_heads(
    inputs: Sequence[Tensor],
    *,
    width: int,
    heads: int,
    batch_first: bool,
    packed_weight: Tensor | None,
    weights: Sequence[Tensor | None],
    bias: Tensor | None,
    extra_rows: Sequence[Tensor | None],
    add_zero_attn: bool,
    statics: Sequence[Tensor | None] = (None, None),
    output: tuple[Tensor, Tensor | None],
    dropout_p: float,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    is_causal: bool,
    need_weights: bool,
    average_attn_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """Takes the batch in either place, so that neither needs a transposing copy."""
    query, key, value = inputs
    _check_inputs(query, key, value, width, heads)
    message = (
        "Need attn_mask if specifying the is_causal hint; nn.Transformer.generate_square_subsequent_mask makes one"
    )
    _require(attn_mask is not None or not is_causal, message, RuntimeError)
    if packed_weight is not None:
        message = f"key and value must be as wide as the query, {width}, but are {key.shape[-1]} and {value.shape[-1]}"
        _require(key.shape == value.shape, message)
    batched = query.ndim == 3
    split = [each.unflatten(-1, (heads, width // heads)) for each in _projected(inputs, packed_weight, weights, bias)]
    order = (0, 2, 1, 3) if batch_first or not batched else (1, 2, 0, 3)
    query, key, value = ((each if batched else each.unsqueeze(0)).permute(order) for each in split)
    _require(len(query) == len(key), f"query has a batch of {len(query)}, but key has {len(key)}", RuntimeError)
    key, value = (
        own if static is None else _static(name, static, own)
        for name, static, own in zip(("static_k", "static_v"), statics, (key, value))
    )
    is_causal = is_causal and key_padding_mask is None and not need_weights
    shape = (*query.shape[:3], key.shape[2])
    mask = _merged_mask(None if is_causal else attn_mask, key_padding_mask, shape, batched, query.dtype)
    bias_k, bias_v = extra_rows
    _require((bias_k is None) == (bias_v is None), "give both bias_k and bias_v, or neither")
    if bias_k is not None and bias_v is not None:
        _require(all(each is None for each in statics), "bias cannot be added to a static key or value")
        key, value = _with_row(key, bias_k), _with_row(value, bias_v)
    if add_zero_attn:
        key, value = (pad(each, (0, 0, 0, 1)) for each in (key, value))
    if mask is not None and key.shape[2] > shape[3]:
        mask = pad(mask, (0, key.shape[2] - shape[3]))
    shown = None
    if need_weights:
        shown = dropout(_weights(query, key, mask), dropout_p)
        mixed = shown @ value
        shown = shown.mean(1) if average_attn_weights else shown
        shown = shown if batched else shown.squeeze(0)
    else:
        mixed = scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal)
    joined = mixed.permute([order.index(dim) for dim in range(4)]).flatten(2)
    return linear(joined if batched else joined.squeeze(0), *output), shown


@functional
def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The result, (L, N, E), and the attention weights if needed. A query that may attend to no key gets no weight."""
    weights = (q_proj_weight, k_proj_weight, v_proj_weight)
    needed = weights if use_separate_proj_weight else (in_proj_weight,)
    names = "q_proj_weight, k_proj_weight and v_proj_weight" if use_separate_proj_weight else "in_proj_weight"
    _require(all(each is not None for each in needed), f"{use_separate_proj_weight=} needs {names}")
    return attend_with_heads(
        (query, key, value),
        width=embed_dim_to_check,
        heads=num_heads,
        batch_first=False,
        packed_weight=None if use_separate_proj_weight else in_proj_weight,
        weights=weights,
        bias=in_proj_bias,
        extra_rows=(bias_k, bias_v),
        add_zero_attn=add_zero_attn,
        statics=(static_k, static_v),
        output=(out_proj_weight, out_proj_bias),
        dropout_p=dropout_p if training else 0.0,
        key_padding_mask=key_padding_mask,
        attn_mask=attn_mask,
        is_causal=is_causal,
        need_weights=need_weights,
        average_attn_weights=average_attn_weights,
    )
