"""Running sums and products, and their inverse, differences."""

from __future__ import annotations

import numpy as np

from braidflow.backends.drivers import widest_float
from braidflow.core import dtypes, shapes
from braidflow.core.op import Op, Rule
from braidflow.ops import namespace
from braidflow.ops.labels import reduction_labels
from braidflow.ops.reductions import accumulated_type, numpy_keywords, require_floating, widened
from braidflow.ops.registration import public
from braidflow.tensor import Tensor, apply


def _shifted(values: Tensor, dim: int, distance: int, fill: float) -> Tensor:
    """Each element moved `distance` places on, or back if that is negative."""
    size = values.shape[dim]
    count = min(abs(distance), size)
    pieces = [
        values.new_full(shapes.replaced(values.shape, dim, count), fill),
        values.narrow(dim, 0 if distance > 0 else count, size - count),
    ]
    return namespace.cat(pieces if distance > 0 else pieces[::-1], dim)


def _discounted(terms: Tensor, factors: Tensor, dim: int) -> Tensor:
    """Solves `sums[i] = terms[i] + factors[i + 1] * sums[i + 1]`, doubling the reach at each step."""
    sums, links, reach = widened(terms), _shifted(widened(factors), dim, -1, 0), 1
    while reach < terms.shape[dim]:
        sums, links = sums + links * _shifted(sums, dim, -reach, 0), links * _shifted(links, dim, -reach, 0)
        reach *= 2
    return sums


def _logcumsumexp_gradient(grad: Tensor, input: Tensor, dim: int) -> Tensor:
    # Beside a large element, the rounded result has lost the digits that its differences need.
    input = input.to(widest_float(input.device))
    result = apply(LOGCUMSUMEXP, (input,), (dim,))
    ratios = (_shifted(result, dim, 1, 0) - result).exp().masked_fill(result == -np.inf, 0)
    return ((input - result).exp() * _discounted(grad, ratios, dim)).to(grad.dtype)


def _scan(name: str, function: np.ufunc, gradient: Rule, linear: bool = False) -> Op:
    def reference(input: np.ndarray, dim: int) -> np.ndarray:
        floating = dtypes.from_numpy(input.dtype).is_floating_point
        return function.accumulate(input.astype(np.float64 if floating else np.int64), dim)

    return Op(
        name,
        ["input"],
        ["dim"],
        infer=lambda input, dim: input,
        gradient=[gradient],
        labels=lambda input, dim: reduction_labels(input, (dim,), True),
        linear=[["input"]] if linear else (),
        reference=reference,
    )


CUMSUM = _scan("cumsum", np.add, lambda grad, dim: grad.flip(dim).cumsum(dim).flip(dim), linear=True)
CUMPROD = _scan(
    "cumprod",
    np.multiply,
    lambda grad, input, result, dim: _shifted(result, dim, 1, 1) * _discounted(grad, input, dim),
)
LOGCUMSUMEXP: Op = _scan("logcumsumexp", np.logaddexp, _logcumsumexp_gradient)


def _run(op: Op, input: Tensor, dim: int, dtype: dtypes.dtype | None) -> Tensor:
    dim, values = shapes.normalize_dim(op.name, dim, input.ndim), input.to(dtype or accumulated_type(input.dtype))
    return apply(op, (values,), (dim,)) if input.ndim else values.clone()


@public(out=True, inplace=True)
@numpy_keywords
def cumsum(input: Tensor, dim: int, *, dtype: dtypes.dtype | None = None) -> Tensor:
    return _run(CUMSUM, input, dim, dtype)


@public(out=True, inplace=True)
@numpy_keywords
def cumprod(input: Tensor, dim: int, *, dtype: dtypes.dtype | None = None) -> Tensor:
    return _run(CUMPROD, input, dim, dtype)


@public(out=True)
@numpy_keywords
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    return _run(LOGCUMSUMEXP, input, dim, require_floating("logcumsumexp", input.dtype, NotImplementedError))


@public(out=True)
@numpy_keywords
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    if not input.ndim or n < 0:
        raise RuntimeError(f"diff: needs at least one dimension and n >= 0, but got {list(input.shape)} and {n=}")
    dim = shapes.normalize_dim("diff", dim, input.ndim)
    if not n:
        return input.clone()
    pieces = [each for each in (prepend, input, append) if each is not None]
    result = namespace.cat(pieces, dim) if len(pieces) > 1 else input
    for _ in range(min(n, result.shape[dim])):
        later, earlier = (result.narrow(dim, start, result.shape[dim] - 1) for start in (1, 0))
        result = later != earlier if result.dtype is dtypes.bool else later - earlier
    return result
