"""Sums, products and truth tests over dimensions, and what every reduction shares."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from braidflow.core import dtypes, shapes
from braidflow.core.meta import TensorMeta
from braidflow.core.op import Op, Rule
from braidflow.core.shapes import Shape
from braidflow.kernel.reducer import MEAN_REDUCER, Reducer, add_states, wide_zero
from braidflow.ops import namespace
from braidflow.ops.labels import is_split, reduction_labels
from braidflow.ops.registration import method, public
from braidflow.ops.spreading import in_two_rounds
from braidflow.tensor import Tensor, apply
from braidflow.tensor.autocast import full_precision

Dims = int | Sequence[int] | None
F = TypeVar("F", bound=Callable[..., Any])


def numpy_keywords(function: F) -> F:
    """Lets a function of a tensor take NumPy's `axis` and `keepdims` for `dim` and `keepdim`."""

    @functools.wraps(function)
    def call(input: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(input, Tensor):
            raise TypeError(f"{function.__name__}(): argument 'input' must be Tensor, not {type(input).__name__}")
        if keywords:
            for alias, name in (("axis", "dim"), ("keepdims", "keepdim")):
                if alias in keywords and name not in keywords:
                    keywords[name] = keywords.pop(alias)
        return function(input, *arguments, **keywords)

    return cast(F, call)


def require_floating(name: str, element: dtypes.dtype, error: type[Exception] = RuntimeError) -> dtypes.dtype:
    if not element.is_floating_point:
        raise error(f"{name}(): the input must be a floating point tensor, but got {element}; convert it with .float()")
    return element


def accumulated_type(element: dtypes.dtype) -> dtypes.dtype:
    return element if element.is_differentiable else dtypes.int64


def widened(input: Tensor) -> Tensor:
    """Composites work on 16-bit floats in float32, so that they round only once."""
    return input.to(dtypes.arithmetic_type(input.dtype))


def reduced_count(shape: Sequence[int], dims: Shape) -> int:
    return math.prod(shape[dim] for dim in dims)


def reduced_shape(shape: Sequence[int], dims: Shape, keepdim: bool) -> Shape:
    return tuple(1 if dim in dims else size for dim, size in enumerate(shape) if keepdim or dim not in dims)


def kept(reduced: Tensor, shape: Sequence[int], dims: Shape) -> Tensor:
    """A reduction's result, or its gradient, with the shape that `keepdim` gives."""
    return reduced.reshape(reduced_shape(shape, dims, True))


def spread(reduced: Tensor, input_meta: TensorMeta, dims: Shape) -> Tensor:
    """A reduction's result, or its gradient, broadcast back to the input's shape."""
    return kept(reduced, input_meta.shape, dims).expand(input_meta.shape)


def reduction(
    name: str,
    reducer: Reducer | None,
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


def _product_gradient(grad: Tensor, input: Tensor, dims: Shape) -> Tensor:
    """Each element's factor is the product of those before it and after it, which needs no division by a zero."""
    if not input.numel() or not dims:
        return spread(grad, input._layout.meta, dims)
    last = tuple(range(input.ndim - len(dims), input.ndim))
    moved = input.movedim(dims, last)
    rows = moved.flatten(last[0])

    def before(values: Tensor) -> Tensor:
        ones = values.new_ones((*values.shape[:-1], 1))
        return namespace.cat([ones, values[..., :-1]], -1).cumprod(-1)

    others = before(rows) * before(rows.flip(-1)).flip(-1)
    return kept(grad, input.shape, dims) * others.reshape(moved.shape).movedim(last, dims)


def summed_labels(input: TensorMeta, dims: Shape, keepdim: bool) -> str:
    return reduction_labels(input, dims, keepdim, summed=True)


def _mean_of_pieces(input: Tensor, dims: Shape, keepdim: bool) -> Tensor:
    return (apply(SUM, (widened(input),), (dims, keepdim)) / reduced_count(input.shape, dims)).to(input.dtype)


def _truth_reduction(name: str, empty: bool, combine: Callable[[Any, Any], Any], reference: Rule) -> Op:
    reducer = Reducer(lambda element: [(dtypes.bool, empty)], lambda first, second: [combine(first[0], second[0])])
    return reduction(
        name,
        reducer,
        lambda element: element if element is dtypes.uint8 else dtypes.bool,
        None,
        reference,
        spread=in_two_rounds(name),
    )


SUM_REDUCER = Reducer(wide_zero, add_states)
SUM = reduction(
    "sum",
    SUM_REDUCER,
    accumulated_type,
    lambda grad, input_meta, dims: spread(grad, input_meta, dims),
    np.sum,
    labels=summed_labels,
    linear=[["input"]],
)
MEAN = reduction(
    "mean",
    MEAN_REDUCER,
    functools.partial(require_floating, "mean"),
    lambda grad, input_meta, dims: spread(grad / reduced_count(input_meta.shape, dims), input_meta, dims),
    np.mean,
    linear=[["input"]],
    spread=lambda input, dims, keepdim: _mean_of_pieces if is_split(input, dims) else None,
)
PROD = reduction(
    "prod",
    Reducer(lambda element: [(wide_zero(element)[0][0], 1)], lambda first, second: [first[0] * second[0]]),
    accumulated_type,
    _product_gradient,
    np.prod,
)
ANY = _truth_reduction("any", False, operator.or_, np.any)
ALL = _truth_reduction("all", True, operator.and_, np.all)


@public(out=True)
@numpy_keywords
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    return reduce(SUM, input, dim, keepdim, dtype)


@public(out=True)
@numpy_keywords
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    return reduce(MEAN, input, dim, keepdim, dtype)


@public(out=True)
@numpy_keywords
@full_precision
def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    return reduce(PROD, input, dim, keepdim, dtype)


def _truth(op: Op, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    # Unlike other reductions, these two take an empty list to mean no dimension.
    return (
        apply(op, (input,), ((), False)) if isinstance(dim, Sequence) and not dim else reduce(op, input, dim, keepdim)
    )


@public(out=True)
@numpy_keywords
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _truth(ANY, input, dim, keepdim)


@public(out=True)
@numpy_keywords
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _truth(ALL, input, dim, keepdim)


@public
@numpy_keywords
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    return sum(input.to(dtypes.bool), dim)


@public(out=True)
@numpy_keywords
def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    return sum(input.masked_fill(input.isnan(), 0), dim, keepdim, dtype=dtype)


@public(out=True)
@numpy_keywords
def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    require_floating("nanmean", input.dtype)
    values = input.to(dtype or input.dtype)
    return (nansum(widened(values), dim, keepdim) / sum(~input.isnan(), dim, keepdim)).to(values.dtype)


@public(out=True)
@numpy_keywords
def logsumexp(input: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    element = input.dtype if input.dtype.is_differentiable else dtypes.get_default_dtype()
    values = widened(input.to(element))
    if not values.numel():
        return sum(values, dim, keepdim).log().to(element)
    peak = values.detach().amax(dim, True)
    peak = peak.masked_fill(peak.isinf(), 0)
    total = sum((values - peak).exp(), dim, keepdim)
    return (total.log() + peak.reshape(total.shape)).to(element)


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
