"""Variances and standard deviations."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from braidflow.core import shapes
from braidflow.core.meta import TensorMeta
from braidflow.core.op import Op, Rule
from braidflow.core.shapes import Shape
from braidflow.ops.labels import is_split, reduction_labels
from braidflow.ops.reductions import (
    Dims,
    kept,
    numpy_keywords,
    reduced_count,
    reduced_shape,
    require_floating,
    spread,
    widened,
)
from braidflow.ops.registration import public
from braidflow.ops.spreading import settled
from braidflow.tensor import Tensor, apply


def _infer(input: TensorMeta, divisor: TensorMeta, dims: Shape, keepdim: bool) -> tuple[TensorMeta, TensorMeta]:
    result = input.like(reduced_shape(input.shape, dims, keepdim))
    return result, result


def _var_mean(input: Tensor, divisor: float, dims: Shape, keepdim: bool) -> tuple[Tensor, Tensor]:
    values = widened(input)
    mean = settled(values.mean(dims, keepdim))
    squares = (values - kept(mean, input.shape, dims)).square().sum(dims, keepdim)
    return (squares / divisor).to(input.dtype), mean.to(input.dtype)


def _std_mean(input: Tensor, divisor: float, dims: Shape, keepdim: bool) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(widened(input), divisor, dims, keepdim)
    return variance.sqrt().to(input.dtype), mean.to(input.dtype)


def _var_gradient(grads: Sequence[Tensor | None], input: Tensor, divisor: float, dims: Shape) -> Tensor:
    of_variance, of_mean = grads
    terms = []
    if of_variance is not None:
        scale = kept(of_variance, input.shape, dims) * (2 / divisor if divisor else math.inf)
        terms.append(scale * (input - input.mean(dims, True)))
    if of_mean is not None:
        terms.append(spread(of_mean / reduced_count(input.shape, dims), input._layout.meta, dims))
    return sum(terms[1:], terms[0])


def _std_gradient(grads: Sequence[Tensor | None], input: Tensor, result: Tensor, divisor: float, dims: Shape) -> Tensor:
    of_variance = None if grads[0] is None else (grads[0] / (2 * result)).masked_fill(result == 0, 0)
    return _var_gradient([of_variance, grads[1]], input, divisor, dims)


def _record(name: str, gradient: Rule, decomposition: Rule) -> Op:
    return Op(
        name,
        ["input", "divisor"],
        ["dims", "keepdim"],
        infer=_infer,
        gradient=[gradient, None],
        labels=lambda input, divisor, dims, keepdim: reduction_labels(input, dims, keepdim).replace("->", ",->"),
        spread=lambda input, divisor, dims, keepdim: decomposition if is_split(input, dims) else None,
        decomposition=decomposition,
    )


VAR_MEAN, STD_MEAN = _record("var_mean", _var_gradient, _var_mean), _record("std_mean", _std_gradient, _std_mean)


def _publish(name: str, op: Op, with_mean: bool) -> Callable[..., Any]:
    def function(
        input: Tensor,
        dim: Dims = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        """The squared deviations are divided by their count less `correction`, which is 1 by default."""
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        if correction is None:
            correction = 1 if unbiased is None or unbiased else 0
        elif unbiased is not None:
            raise TypeError(f"{name}(): give either unbiased or correction, not both")
        require_floating(name, input.dtype)
        dims = shapes.normalize_dims(name, dim, input.ndim)
        count = reduced_count(input.shape, dims)
        if count <= correction:
            warnings.warn(f"{name}(): degrees of freedom is <= 0: {count} elements, {correction=}", stacklevel=3)
        results = apply(op, (input, float(max(count - correction, 0))), (dims, bool(keepdim)))
        return results if with_mean else results[0]

    function.__name__ = function.__qualname__ = name
    return public(method=not with_mean, out=not with_mean)(numpy_keywords(function))


var, var_mean = _publish("var", VAR_MEAN, False), _publish("var_mean", VAR_MEAN, True)
std, std_mean = _publish("std", STD_MEAN, False), _publish("std_mean", STD_MEAN, True)
