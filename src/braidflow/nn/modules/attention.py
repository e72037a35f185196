"""Multi-head attention."""

from __future__ import annotations

import functools
from typing import Any

from braidflow.nn import init
from braidflow.nn.modules.linear import NonDynamicallyQuantizableLinear
from braidflow.nn.modules.module import Module
from braidflow.nn.parameter import empty_parameter
from braidflow.ops.multi_head_attention import attend_with_heads
from braidflow.tensor import Tensor

__all__ = ["MultiheadAttention"]


class MultiheadAttention(Module):
    """(L, N, E), (S, N, kdim), (S, N, vdim) -> (L, N, E) and the weights. In a boolean mask, True hides a key.

    With `need_weights=False` the scores are never stored, which is faster and takes far less memory.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if embed_dim <= 0 or num_heads <= 0:
            raise ValueError(f"MultiheadAttention: {embed_dim=} and {num_heads=} must be greater than 0")
        if embed_dim % num_heads:
            raise AssertionError(f"MultiheadAttention: {embed_dim=} must be divisible by {num_heads=}")
        super().__init__()
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = (embed_dim if size is None else size for size in (kdim, vdim))
        self.dropout, self.batch_first, self.add_zero_attn = dropout, batch_first, add_zero_attn
        self._qkv_same_embed_dim = packed = self.kdim == self.vdim == embed_dim
        new = functools.partial(empty_parameter, device=device, dtype=dtype)
        self.register_parameter("in_proj_weight", new(3 * embed_dim, embed_dim, wanted=packed))
        for letter, size in zip("qkv", (embed_dim, self.kdim, self.vdim)):
            self.register_parameter(f"{letter}_proj_weight", new(embed_dim, size, wanted=not packed))
        self.register_parameter("in_proj_bias", new(3 * embed_dim, wanted=bias))
        self.out_proj = NonDynamicallyQuantizableLinear(embed_dim, embed_dim, bias, device, dtype)
        self.bias_k, self.bias_v = (new(1, 1, embed_dim, wanted=add_bias_kv) for _ in range(2))
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for fill, tensors in (
            (init.xavier_uniform_, (self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)),
            (init.zeros_, (self.in_proj_bias, self.out_proj.bias)),
            (init.xavier_normal_, (self.bias_k, self.bias_v)),
        ):
            for tensor in tensors:
                if tensor is not None:
                    fill(tensor)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        return attend_with_heads(
            (query, key, value),
            width=self.embed_dim,
            heads=self.num_heads,
            batch_first=self.batch_first,
            packed_weight=self.in_proj_weight,
            weights=(self.q_proj_weight, self.k_proj_weight, self.v_proj_weight),
            bias=self.in_proj_bias,
            extra_rows=(self.bias_k, self.bias_v),
            add_zero_attn=self.add_zero_attn,
            output=(self.out_proj.weight, self.out_proj.bias),
            dropout_p=self.dropout if self.training else 0.0,
            key_padding_mask=key_padding_mask,
            attn_mask=attn_mask,
            is_causal=is_causal,
            need_weights=need_weights,
            average_attn_weights=average_attn_weights,
        )
