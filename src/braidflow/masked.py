"""Reductions and normalisations that leave out the elements where a mask is false."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from braidflow.core import dtypes, shapes
from braidflow.ops.norms import vector_norm
from braidflow.ops.reductions import Dims
from braidflow.runtime import tracebacks
from braidflow.tensor import Tensor

__all__ = [
    "amax", "amin", "argmax", "argmin", "cumprod", "cumsum", "log_softmax", "logaddexp", "logsumexp", "mean", "median",
    "norm", "normalize", "prod", "softmax", "softmin", "std", "sum", "var",
]  # fmt: skip

Type = dtypes.dtype | None
Mask = Tensor | None


def _filled(input: Tensor, mask: Mask, value: float) -> Tensor:
    """An infinite value stands for the end of the dtype's range."""
    if mask is None:
        return input
    if math.isinf(value):
        value = dtypes.value_range(input.dtype)[value > 0]
    return input.where(mask.bool().expand(input.shape), input.new_full((), value))


def _dims(input: Tensor, dim: Dims) -> tuple[int, ...]:
    given = () if dim is None else shapes.integers(dim)
    return shapes.normalize_dims("masked", given, input.ndim) if given else tuple(range(input.ndim))


def _count(input: Tensor, dim: Dims, keepdim: bool, mask: Mask) -> Tensor:
    return sum(input.new_ones(input.shape, dtype=dtypes.int64), dim, keepdim=keepdim, mask=mask)


def sum(input: Tensor, dim: Dims = None, *, keepdim: bool = False, dtype: Type = None, mask: Mask = None) -> Tensor:
    return _filled(input, mask, 0).sum(_dims(input, dim), keepdim, dtype=dtype)


def prod(input: Tensor, dim: Dims = None, *, keepdim: bool = False, dtype: Type = None, mask: Mask = None) -> Tensor:
    result = _filled(input, mask, 1)
    for each in sorted(_dims(input, dim), reverse=True) or [0]:
        result = result.prod(each, keepdim, dtype=dtype)
    return result


def mean(input: Tensor, dim: Dims = None, *, keepdim: bool = False, dtype: Type = None, mask: Mask = None) -> Tensor:
    if not (dtype or input.dtype).is_differentiable:
        raise ValueError(f"masked.mean: needs a floating point dtype, but got {dtype or input.dtype}")
    return sum(input, dim, keepdim=keepdim, dtype=dtype, mask=mask) / _count(input, dim, keepdim, mask)


def _extreme(name: str, neutral: float) -> Callable[..., Tensor]:
    def reduce(
        input: Tensor, dim: Any = None, *, keepdim: bool = False, dtype: Type = None, mask: Mask = None
    ) -> Tensor:
        dim = dim if name.startswith("arg") else _dims(input, dim)
        # PyTorch gives even indices the input's dtype.
        return getattr(_filled(input, mask, neutral), name)(dim, keepdim).to(dtype or input.dtype)

    reduce.__name__ = name
    return reduce


amax, argmax, logsumexp = (_extreme(name, -math.inf) for name in ("amax", "argmax", "logsumexp"))
amin, argmin = (_extreme(name, math.inf) for name in ("amin", "argmin"))


def _along(name: str, neutral: float) -> Callable[..., Tensor]:
    def transform(input: Tensor, dim: int, *, dtype: Type = None, mask: Mask = None) -> Tensor:
        return getattr(_filled(input, mask, neutral), name)(dim, dtype=dtype or input.dtype)

    transform.__name__ = name
    return transform


cumsum, cumprod = _along("cumsum", 0), _along("cumprod", 1)
softmax, log_softmax = _along("softmax", -math.inf), _along("log_softmax", -math.inf)


def softmin(input: Tensor, dim: int, *, dtype: Type = None, mask: Mask = None) -> Tensor:
    return softmax(-input, dim, dtype=dtype, mask=mask)


def median(input: Tensor, dim: int = -1, *, keepdim: bool = False, dtype: Type = None, mask: Mask = None) -> Tensor:
    if input.dtype.is_differentiable:
        return _filled(input, mask, math.nan).nanmedian(dim, keepdim).values
    result = median(input.float(), dim, keepdim=keepdim, mask=mask)
    if result.isnan().any():
        raise ValueError(f"masked.median: a row of {input.dtype} is masked out whole; convert it with .float()")
    return result.to(dtype or input.dtype)


def logaddexp(
    input: Tensor, other: Tensor, *, dtype: Type = None, input_mask: Mask = None, other_mask: Mask = None
) -> Tensor:
    result = _filled(input, input_mask, -math.inf).logaddexp(_filled(other, other_mask, -math.inf))
    return result.to(dtype or input.dtype)


def norm(
    input: Tensor, ord: float = 2.0, dim: Dims = None, *, keepdim: bool = False, dtype: Type = None, mask: Mask = None
) -> Tensor:
    values = _filled(input, mask, math.inf if ord == -math.inf else 0)
    return vector_norm(values, ord, _dims(input, dim), keepdim, dtype=dtype)


def normalize(
    input: Tensor, ord: float, dim: int, *, eps: float = 1e-12, dtype: Type = None, mask: Mask = None
) -> Tensor:
    return _filled(input, mask, 0) / norm(input, ord, dim, keepdim=True, dtype=dtype, mask=mask).clamp(min=eps)


def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    dtype: Type = None,
    mask: Mask = None,
) -> Tensor:
    if unbiased is not None and correction is not None:
        raise AssertionError("masked.var: give only one of unbiased and correction")
    lost = float(unbiased is None or unbiased) if correction is None else correction
    values = input.to(dtype or input.dtype)
    values = values if values.dtype.is_differentiable else values.float()
    centred = values - mean(values, dim, keepdim=True, mask=mask)
    total = sum(centred * centred.conj(), dim, keepdim=keepdim, mask=mask)
    return (total / (_count(input, dim, keepdim, mask) - lost).clamp(min=0)).to(dtype or values.dtype)


def std(input: Tensor, dim: Dims = None, unbiased: bool | None = None, **options: Any) -> Tensor:
    return var(input, dim, unbiased, **options).sqrt()


tracebacks.guard(globals())
