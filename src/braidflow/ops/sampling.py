"""Random ops that sort, search or reject, and so run on NumPy."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from braidflow.backends.drivers import widest_float
from braidflow.core import dtypes, shapes
from braidflow.core.meta import TensorMeta
from braidflow.core.op import Op
from braidflow.ops.checks import within
from braidflow.ops.families import floating
from braidflow.ops.generator import Generator, next_key
from braidflow.ops.incomplete_gamma import quantile_slope
from braidflow.ops.random import rand, randint
from braidflow.ops.registration import exact_type, public
from braidflow.ops.sparsity import check_strided
from braidflow.tensor import Tensor, apply

# Beyond this rate NumPy's counts overflow.
_HIGHEST_RATE = 2.0**62


def _order_of(keys: np.ndarray, dtype: dtypes.dtype) -> np.ndarray:
    """NumPy sorts values much faster than indices, so each index rides in the low bits of its key."""
    low = (1 << len(keys).bit_length()) - 1
    # Two arrays serve all steps: the page faults of more would cost as much as the sort.
    order, high = np.arange(len(keys)), keys & ~low
    order |= high
    order.sort()
    np.bitwise_and(order, ~low, out=high)
    order &= low
    # The few keys that agree in all other bits need their own low ones.
    ties = np.flatnonzero(high[1:] == high[:-1])
    tied = np.union1d(ties, ties + 1)
    order[tied] = order[tied][np.argsort(keys[order[tied]])]
    return order


# The order that sorts random keys.
RANDPERM = Op(
    "randperm",
    ["keys"],
    ["dtype"],
    infer=lambda keys, dtype: keys.like(dtype=dtype),
    reference=_order_of,
)


@public(method=False, out=True)
def randperm(
    n: int,
    *,
    generator: Generator | None = None,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    check_strided("randperm", layout)
    n, element = operator.index(n), dtypes.checked(dtype or dtypes.int64)
    if n < 0:
        raise RuntimeError(f"randperm: n must be non-negative, got {n}")
    last = np.arange(max(n - 2, 0), n)
    with np.errstate(all="ignore"):
        if (last.astype(element.numpy).astype(np.float64) != last).any():
            raise RuntimeError(f"randperm: {element} cannot hold every integer below {n}; use a wider dtype")
    keys = randint(2**63, (n,), generator=generator, device=device)
    return apply(RANDPERM, (keys,), (element,)).requires_grad_(requires_grad)


def _multinomial(input: np.ndarray, uniforms: np.ndarray, count: int, replacement: bool) -> np.ndarray:
    weights = input.astype(np.float64)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise RuntimeError("multinomial: the probability tensor contains either `inf`, `nan` or element < 0")
    largest = weights.max(axis=-1, keepdims=True)
    if not largest.all():
        raise RuntimeError("multinomial: invalid multinomial distribution (sum of probabilities <= 0)")
    weights /= largest
    if not replacement:
        # Categories race with exponential times, and finish in the order of sampling without replacement.
        return np.argsort(-np.log1p(-uniforms) / weights, axis=-1)[..., :count]
    totals = np.cumsum(weights, axis=-1)
    totals /= totals[..., -1:]
    rows = zip(np.atleast_2d(totals), np.atleast_2d(uniforms))
    return np.array([np.searchsorted(row, points, side="right") for row, points in rows]).reshape(uniforms.shape)


MULTINOMIAL = Op(
    "multinomial",
    ["input", "uniforms"],
    ["count", "replacement"],
    infer=lambda input, uniforms, count, replacement: input.like((*input.shape[:-1], count), dtypes.int64),
    reference=_multinomial,
)


@public(out=[exact_type])
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    count = operator.index(num_samples)
    if input.ndim not in (1, 2) or not input.dtype.is_floating_point or not input.shape[-1]:
        raise RuntimeError(f"multinomial: expected floating point weights in 1 or 2 dimensions: {input._layout.meta}")
    if count <= 0:
        raise RuntimeError(f"multinomial: cannot sample n_sample <= 0 samples, but got {count}")
    if not replacement and count > input.shape[-1]:
        raise RuntimeError(f"multinomial: cannot sample {count} of {input.shape[-1]} categories without replacement")
    # For one sample both ways agree, and a search is cheaper than a sort.
    searches = bool(replacement) or count == 1
    shape = (*input.shape[:-1], count) if searches else input.shape
    uniforms = rand(shape, generator=generator, dtype=widest_float(input.device), device=input.device)
    return apply(MULTINOMIAL, (input, uniforms), (count, searches))


def _stream(seed: int, counter: int) -> np.random.Generator:
    return np.random.Generator(np.random.Philox(key=np.array([seed, counter], np.int64).view(np.uint64)))


def _poisson(input: np.ndarray, seed: int, counter: int) -> np.ndarray:
    stream = _stream(seed, counter)
    rates = np.array(input, np.float64, order="C")
    return np.where(rates > _HIGHEST_RATE, rates, stream.poisson(np.minimum(rates, _HIGHEST_RATE)))


def _infer_poisson(input: TensorMeta, seed: TensorMeta, counter: TensorMeta) -> TensorMeta:
    return input.like(dtype=floating("poisson", input.dtype)[1])


POISSON = Op(
    "poisson",
    ["input", "seed", "counter"],
    infer=_infer_poisson,
    gradient=[lambda grad: grad.new_zeros(grad.shape), None, None],
    reference=_poisson,
)


@public(method=False)
def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    input = within(input, 0, math.inf, "poisson: invalid Poisson rate, expected rate to be non-negative")
    return apply(POISSON, (input, *next_key(generator, input.device)))


def _gamma(input: np.ndarray, seed: int, counter: int) -> np.ndarray:
    # Zero lies outside the support, though small shapes round to it.
    least = np.finfo(input.dtype if input.dtype in (np.float16, np.float64) else np.float32).tiny
    return np.maximum(_stream(seed, counter).standard_gamma(np.array(input, np.float64, order="C")), least)


STANDARD_GAMMA = Op(
    "standard_gamma",
    ["input", "seed", "counter"],
    infer=lambda input, seed, counter: input.like(dtype=floating("standard_gamma", input.dtype)[1]),
    gradient=[lambda grad, input, result: grad * quantile_slope(input, result), None, None],
    reference=_gamma,
)


def standard_gamma(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Draws with these shapes and a rate of 1. The gradient moves each draw along its quantile."""
    input = within(input, 0, math.inf, "standard_gamma: the concentration must be non-negative")
    return apply(STANDARD_GAMMA, (input, *next_key(generator, input.device)))


BINOMIAL = Op(
    "binomial",
    ["count", "prob", "seed", "counter"],
    infer=lambda count, prob, seed, counter: count.like(),
    reference=lambda count, prob, seed, counter: np.asarray(
        _stream(seed, counter).binomial(np.array(count, np.int64, order="C"), np.array(prob, np.float64, order="C"))
    ),
)


@public(method=False)
def binomial(count: Tensor, prob: Tensor, generator: Generator | None = None) -> Tensor:
    if not (count.dtype.is_floating_point and prob.dtype.is_floating_point):
        raise ValueError(f"binomial only supports floating-point dtypes, but got {count.dtype} and {prob.dtype}")
    shape = shapes.broadcast("binomial", count.shape, prob.shape)
    count = within(count.detach().clamp(min=0), 0, _HIGHEST_RATE, "binomial: the count must be a number below 2^62")
    prob = within(prob.detach().clamp(0, 1), 0, 1, "binomial: the probability must not be NaN")
    return apply(BINOMIAL, (count.expand(shape), prob.expand(shape), *next_key(generator, count.device)))
