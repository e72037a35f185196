"""Sums, means and extremes over dimensions."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from braidflow.core import dtypes, shapes
from braidflow.core.meta import TensorMeta
from braidflow.core.op import Op, Rule
from braidflow.core.shapes import Shape
from braidflow.kernel.reducer import Reducer, add_states
from braidflow.ops.labels import reduction_labels
from braidflow.ops.registration import method, public
from braidflow.tensor import Tensor, apply

Dims = int | Sequence[int] | None


def reduced_shape(shape: Sequence[int], dims: Shape, keepdim: bool) -> Shape:
    return tuple(1 if dim in dims else size for dim, size in enumerate(shape) if keepdim or dim not in dims)


def spread(reduced: Tensor, input_meta: TensorMeta, dims: Shape) -> Tensor:
    """A reduction's result, or its gradient, broadcast back to the input's shape."""
    return reduced.reshape(reduced_shape(input_meta.shape, dims, True)).expand(input_meta.shape)


def reduction(
    name: str,
    reducer: Reducer,
    result_type: Callable[[dtypes.dtype], dtypes.dtype],
    gradient: Rule | None,
    reference: Callable[..., Any],
    **fields: Any,
) -> Op:
    """The record of a reduction with one output; `reference` is a NumPy function that takes `axis` and `keepdims`."""
    return Op(
        name,
        ["input"],
        ["dims", "keepdim"],
        infer=lambda input, dims, keepdim: input.like(
            reduced_shape(input.shape, dims, keepdim), result_type(input.dtype)
        ),
        gradient=gradient and [gradient],
        reducer=reducer,
        reference=lambda input, dims, keepdim: reference(input, axis=dims, keepdims=keepdim),
        **{"labels": reduction_labels, **fields},
    )


def reduce(op: Op, input: Tensor, dim: Dims, keepdim: bool, dtype: dtypes.dtype | None = None) -> Tensor:
    attributes = (shapes.normalize_dims(op.name, dim, input.ndim), builtins.bool(keepdim))
    return apply(op, (input,), attributes) if dtype is None else apply(op, (input.to(dtype),), attributes).to(dtype)


def wide_zero(element: dtypes.dtype) -> list[tuple[dtypes.dtype, int]]:
    """Sums run in 64 bits, which keeps them accurate on long inputs."""
    return [(dtypes.float64 if element.is_floating_point else dtypes.int64, 0)]


def _floats_only(element: dtypes.dtype) -> dtypes.dtype:
    if not element.is_floating_point:
        raise RuntimeError(f"mean(): the input must be a floating point tensor, but got {element}; pass dtype=")
    return element


SUM_REDUCER = Reducer(wide_zero, add_states)
SUM = reduction(
    "sum",
    SUM_REDUCER,
    lambda element: element if element.is_floating_point else dtypes.int64,
    lambda grad, input_meta, dims: spread(grad, input_meta, dims),
    np.sum,
    labels=lambda input, dims, keepdim: reduction_labels(input, dims, keepdim, summed=True),
    linear=[["input"]],
)
MEAN = reduction(
    "mean",
    Reducer(wide_zero, add_states, finish=lambda state, count: [state[0] / count]),
    _floats_only,
    lambda grad, input_meta, dims: spread(grad / math.prod(input_meta.shape[dim] for dim in dims), input_meta, dims),
    np.mean,
    linear=[["input"]],
)


@public(out=True)
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    return reduce(SUM, input, dim, keepdim, dtype)


@public(out=True)
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    return reduce(MEAN, input, dim, keepdim, dtype)


@method
def sum_to_size(self: Tensor, *size: Any) -> Tensor:
    shape = shapes.integers(size)
    if shapes.broadcast("sum_to_size", shape, self.shape) != self.shape:
        raise RuntimeError(f"sum_to_size: size {list(shape)} is not expandable to size {list(self.shape)}")
    padded = (None,) * (self.ndim - len(shape)) + shape
    dims = tuple(dim for dim, wanted in enumerate(padded) if wanted != self.shape[dim])
    if not dims:
        return self
    result = apply(SUM, (self,), (dims, len(shape) == self.ndim))
    return result if result.shape == shape else result.view(shape)
