"""Moving elements between an image's channels and its pixels."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from braidflow.core import strides
from braidflow.core.meta import Layout, TensorMeta
from braidflow.core.op import Op
from braidflow.core.shapes import Shape, Size, replaced
from braidflow.ops.labels import letters
from braidflow.ops.registration import functional, public
from braidflow.tensor import Tensor, apply
from braidflow.tensor.execution import execute
from braidflow.tensor.pieces import Piece


def _strides(result: TensorMeta, input: Layout, *attributes: Shape) -> Shape | None:
    if strides.looks_channels_last(input.meta.shape, input.strides):
        return strides.dense(result.shape, strides.channels_last_order(result.ndim))
    return None


def _gradient(grad: Tensor, input_meta: TensorMeta, split: Shape, order: Shape) -> Tensor:
    undone = tuple(map(order.index, range(len(order))))
    return apply(REGROUP, (grad,), (tuple(split[dim] for dim in order), undone, tuple(input_meta.shape)))


def _batch_rank(order: Shape, shape: Sequence[int], split: Shape, merged: Shape) -> int:
    """How many leading dimensions stay as they are."""
    stays = (order[dim] == dim and len({*sizes}) == 1 for dim, sizes in enumerate(zip(shape, split, merged)))
    return sum(itertools.takewhile(bool, stays))


def _labels(input: TensorMeta, split: Shape, order: Shape, merged: Shape) -> str:
    batch = letters(_batch_rank(order, input.shape, split, merged))
    return f"{batch.ljust(input.ndim, '_')}->{batch.ljust(len(merged), '_')}"


def _piece(piece: Piece, input: Tensor, split: Shape, order: Shape, merged: Shape) -> Tensor:
    whole: Any = piece.inputs[0]
    batch = input.shape[: _batch_rank(order, whole.shape, split, merged)]
    return execute(REGROUP, (input,), ((*batch, *split[len(batch) :]), order, (*batch, *merged[len(batch) :])))


# One copy that splits dimensions, reorders the parts and merges them again.
REGROUP: Op = Op(
    "regroup",
    ["input"],
    ["split", "order", "merged"],
    infer=lambda input, split, order, merged: input.like(merged),
    strides=_strides,
    gradient=[_gradient],
    labels=_labels,
    linear=[["input"]],
    piece=_piece,
    reference=lambda input, split, order, merged: input.reshape(split).transpose(order).reshape(merged),
)


def _rearranged(input: Tensor, split: Shape, order: Shape, merged: Shape) -> Tensor:
    """Regroups the last three dimensions."""
    batch = input.shape[:-3]
    dims = (*range(len(batch)), *(len(batch) + dim for dim in order))
    return apply(REGROUP, (input,), ((*batch, *split), dims, (*batch, *merged)))


def _image_sizes(name: str, input: Tensor, factor: int, divides: Callable[[int, int, int], bool]) -> Size:
    if input.ndim < 3 or operator.index(factor) <= 0 or not divides(*input.shape[-3:]):
        raise RuntimeError(
            f"{name}: expected a shape (..., channels, height, width) that a positive factor divides, but got "
            f"{list(input.shape)} and {factor}"
        )
    return input.shape[-3:]


@functional
@public(method=False)
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    factor = upscale_factor
    channels, height, width = _image_sizes("pixel_shuffle", input, factor, lambda count, *_: count % factor**2 == 0)
    channels //= factor**2
    split, merged = (channels, factor, factor, height, width), (channels, height * factor, width * factor)
    return _rearranged(input, split, (0, 3, 1, 4, 2), merged)


@functional
@public(method=False)
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    factor = downscale_factor
    channels, height, width = _image_sizes(
        "pixel_unshuffle", input, factor, lambda _, rows, columns: rows % factor == columns % factor == 0
    )
    height, width = height // factor, width // factor
    split, merged = (channels, height, factor, width, factor), (channels * factor**2, height, width)
    return _rearranged(input, split, (0, 2, 4, 1, 3), merged)


@functional
@public(method=False)
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    if input.ndim < 3 or groups <= 0 or input.shape[1] % groups:
        raise RuntimeError(
            f"channel_shuffle: cannot cut the channels of shape {list(input.shape)} into {groups} groups"
        )
    split = replaced(input.shape, 1, groups, input.shape[1] // groups)
    return apply(REGROUP, (input,), (split, (0, 2, 1, *range(3, len(split))), tuple(input.shape)))
