"""The ops beneath pools and resizes. Each takes (batch, channels, *spatial), with or without the batch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from braidflow.core import dtypes, strides
from braidflow.core.meta import Layout, TensorMeta
from braidflow.core.op import Op
from braidflow.core.shapes import Shape
from braidflow.core.windows import Axis, Taps, Windows, spatial_shape, tagged
from braidflow.ops.families import floating, numeric
from braidflow.ops.labels import letters
from braidflow.tensor import apply


def _kept_format(result: TensorMeta, input: Layout, axes: Sequence[Axis]) -> Shape | None:
    if result.ndim == len(axes) + 2 and strides.looks_channels_last(input.meta.shape, input.strides):
        return strides.dense(result.shape, strides.channels_last_order(result.ndim))
    return None


def _equation(input: TensorMeta, axes: Sequence[Axis], inputs: int = 1) -> str:
    term = letters(input.ndim - len(axes)) + "_" * len(axes)
    return f"{','.join([term] * inputs)}->{term}"


def _windows(input: np.ndarray, taps: Sequence[Taps]) -> Iterator[tuple[Any, np.ndarray, tuple[np.ndarray, ...]]]:
    """For each destination pixel: its index, the window that it reads, and each axis's tags, ready to broadcast."""
    for pixel in itertools.product(*(range(len(each.counts)) for each in taps)):
        sources, tags = zip(*(each.of(coordinate) for each, coordinate in zip(taps, pixel)))
        window: Any = (..., *np.ix_(*sources))
        yield (..., *pixel), input[window], np.ix_(*tags)


def _resample(input: np.ndarray, axes: Sequence[Axis], transposed: bool) -> np.ndarray:
    taps = [axis.weighted(transposed) for axis in axes]
    result = np.empty(spatial_shape(input.shape, axes, transposed))
    for pixel, window, tags in _windows(input, taps):
        for each, own in zip(taps, tags):
            window = window * each.weights[own]
        result[pixel] = window.sum(tuple(range(-len(axes), 0)))
    return result


# A linear map along each spatial dimension, or its transpose: average pools and every kind of resize.
RESAMPLE: Op = Op(
    "resample",
    ["input"],
    ["axes", "transposed"],
    infer=lambda input, axes, transposed: input.like(
        spatial_shape(input.shape, axes, transposed), floating("averaging or interpolation", input.dtype)[1]
    ),
    strides=lambda result, input, axes, transposed: _kept_format(result, input, axes),
    gradient=[lambda grad, axes, transposed: apply(RESAMPLE, (grad,), (axes, not transposed))],
    labels=lambda input, axes, transposed: _equation(input, axes),
    linear=[["input"]],
    reference=_resample,
)


def _route(input: np.ndarray, winners: np.ndarray, axes: Sequence[Windows], transposed: bool) -> np.ndarray:
    taps, spatial = tagged(axes, winners.dtype == np.int64, transposed), tuple(range(-len(axes), 0))
    result = np.empty(spatial_shape(input.shape, axes, transposed))
    if transposed:
        won = (window for _, window, _ in _windows(winners, taps))
    else:
        won = (np.expand_dims(winners[pixel], spatial) for pixel, _, _ in _windows(input, taps))
    for (pixel, window, tags), winner in zip(_windows(input, taps), won):
        result[pixel] = np.where(winner == sum(tags), window, 0).sum(spatial)
    return result


# Picks the elements that a max pool picked; transposed, it is the pool's gradient.
MAX_POOL_ROUTE: Op = Op(
    "max_pool_route",
    ["input", "winners"],
    ["axes", "transposed"],
    infer=lambda input, winners, axes, transposed: input.like(spatial_shape(input.shape, axes, transposed)),
    strides=lambda result, input, winners, axes, transposed: _kept_format(result, winners, axes),
    gradient=[
        lambda grad, winners, axes, transposed: apply(MAX_POOL_ROUTE, (grad, winners), (axes, not transposed)),
        None,
    ],
    labels=lambda input, winners, axes, transposed: _equation(input, axes, 2),
    linear=[["input"]],
    reference=_route,
)


def _infer_max_pool(input: TensorMeta, axes: Sequence[Windows], tag_type: dtypes.dtype | None) -> list[TensorMeta]:
    result = input.like(spatial_shape(input.shape, axes), numeric("max_pool", input.dtype)[1])
    return [result] if tag_type is None else [result, result.like(dtype=tag_type)]


def _max_pool(input: np.ndarray, axes: Sequence[Windows], tag_type: dtypes.dtype | None) -> tuple[np.ndarray, ...]:
    shape = spatial_shape(input.shape, axes)
    maxima = np.full(shape, dtypes.value_range(dtypes.from_numpy(input.dtype))[0], input.dtype)
    winners = np.zeros(shape, np.int64)
    for pixel, window, tags in _windows(input, tagged(axes, tag_type is dtypes.int64, False)):
        for order, (place, tag) in enumerate(np.ndenumerate(sum(tags))):
            value = window[(..., *place)]
            wins = (value > maxima[pixel]) | (value != value) | (order == 0)
            maxima[pixel], winners[pixel] = np.where(wins, value, maxima[pixel]), np.where(wins, tag, winners[pixel])
    return (maxima,) if tag_type is None else (maxima, winners)


# With a `tag_type`, a second output says which element won: int64 holds its index in the plane, as in PyTorch, and
# narrower types its place in the window. The gradient needs one of them.
MAX_POOL = Op(
    "max_pool",
    ["input"],
    ["axes", "tag_type"],
    infer=_infer_max_pool,
    strides=lambda result, input, axes, tag_type: _kept_format(result, input, axes),
    gradient=[lambda grad, statistics, axes: apply(MAX_POOL_ROUTE, (grad, *statistics), (axes, True))],
    differentiable_outputs=1,
    labels=lambda input, axes, tag_type: _equation(input, axes),
    reference=_max_pool,
)
