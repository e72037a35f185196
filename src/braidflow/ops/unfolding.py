"""Views whose elements may overlap, and sliding blocks of images."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from braidflow.core import shapes, strides
from braidflow.core.addressing import Addressing
from braidflow.core.meta import TensorMeta
from braidflow.core.shapes import Shape, normalize_dim, replaced
from braidflow.ops import functional_namespace
from braidflow.ops.padding import pad
from braidflow.ops.ranges import arange
from braidflow.ops.registration import export, functional, method, public
from braidflow.ops.selection import summed
from braidflow.ops.views import Geometry, view_op
from braidflow.tensor import Tensor, apply, layouts
from braidflow.tensor.state import state


def _may_overlap(shape: Sequence[int], steps: Shape) -> bool:
    reach = 0
    for step, size in sorted(zip(steps, shape)):
        if size > 1 and step <= reach:
            return True
        reach += (size - 1) * step
    return False


def _added_to_memory(values: Tensor, length: int, steps: Shape, offset: int) -> Tensor:
    """A vector of zeros, with each value added where these strides would put it."""
    if _may_overlap(values.shape, steps):
        places = as_strided(arange(length, device=values.device), values.shape, steps, offset)
        return summed(values._layout.meta.like((length,)), values, [places], Addressing("as_strided", (0,), 0))
    result = values.new_zeros(length)
    as_strided(result, values.shape, steps, offset).copy_(values)
    return result


def _as_strided_gradient(grad: Tensor, input_meta: TensorMeta, stride: Shape, shift: int, source: Shape) -> Tensor:
    shape = input_meta.shape
    if not grad.numel():
        return grad.new_zeros(shape)
    start = max(-shift, 0)
    length = start + max(strides.span(shape, source), shift + strides.span(grad.shape, stride))
    total = _added_to_memory(grad, length, stride, start + shift)
    if _may_overlap(shape, source):
        # The input's elements that are one place in memory share its gradient.
        total = total / _added_to_memory(grad.new_ones(shape), length, source, start).clamp(min=1)
    return as_strided(total, shape, source, start)


# `shift` counts from the input's first element, and `source` is the input's strides. Its layout must not be private.
AS_STRIDED = view_op(
    "as_strided",
    ["input"],
    ["size", "stride", "shift", "source"],
    lambda shape, steps, size, stride, shift, source: (size, stride, shift),
    [_as_strided_gradient],
)


@public
def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    size, stride = shapes.integers(size), shapes.integers(stride)
    offset = input.storage_offset() if storage_offset is None else operator.index(storage_offset)
    described = f"sizes {list(size)}, strides {list(stride)} and storage offset {offset}"
    if len(size) != len(stride) or not all(0 <= each < 2**63 for each in (*size, *stride, offset)):
        raise RuntimeError(f"as_strided: expected a stride for each size, and nothing negative, but got {described}")
    if state.tracer is not None:
        state.tracer.viewing_memory(input, storage_offset is not None, strides.span(size, stride))
    layouts.restore(input)
    span, storage = strides.span(size, stride), input._storage
    if span and storage is not None and (offset + span) * input.itemsize > storage.nbytes:
        raise RuntimeError(
            f"as_strided: {described} are out of bounds for storage of {storage.nbytes // input.itemsize} elements"
        )
    return apply(AS_STRIDED, (input,), (size, stride, offset - input.storage_offset(), input.stride()))


def _unfold(shape: Shape, steps: Shape, dim: int, size: int, step: int) -> Geometry:
    count = (shape[dim] - size) // step + 1
    return (*replaced(shape, dim, count), size), (*replaced(steps, dim, steps[dim] * step), steps[dim]), 0


def _places(like: Tensor, rows: int, row_step: int, columns: int, column_step: int) -> Tensor:
    """The matrix of `row * row_step + column * column_step`."""
    reach = strides.span((rows, columns), (row_step, column_step))
    return as_strided(arange(reach, device=like.device), (rows, columns), (row_step, column_step))


def _unfold_gradient(grad: Tensor, input_meta: TensorMeta, dim: int, size: int, step: int) -> Tensor:
    places = _places(grad, grad.shape[dim], step, size, 1)
    return summed(input_meta, grad.movedim(-1, dim + 1), [places], Addressing("unfold", (dim,), dim))


UNFOLD = view_op("unfold", ["input"], ["dim", "size", "step"], _unfold, [_unfold_gradient])


@method
def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    dim, size, step = normalize_dim("unfold", dimension, self.ndim), operator.index(size), operator.index(step)
    if not self.ndim:
        return unfold(self.unsqueeze(0), 0, size, step)[0]
    if not 0 <= size <= self.shape[dim] or step <= 0:
        raise RuntimeError(
            f"unfold: the size must be at most {self.shape[dim]}, that of dimension {dim}, and the step positive, "
            f"but got size {size} and step {step}"
        )
    return apply(UNFOLD, (self,), (dim, size, step))


def _blocks(name: str, image: Sequence[int], **given: Any) -> tuple[Shape, ...]:
    """The kernel size, dilation, padding and stride as pairs, and how many blocks fit down and across."""
    kernel, dilation, padding, stride = (shapes.per_dimension(name, label, value, 2) for label, value in given.items())
    if min(*kernel, *dilation, *stride) <= 0 or min(padding) < 0:
        raise RuntimeError(f"{name}: padding cannot be negative and the other sizes must be positive, but got {given}")
    counts = tuple(
        (image[dim] + 2 * padding[dim] - dilation[dim] * (kernel[dim] - 1) - 1) // stride[dim] + 1 for dim in (0, 1)
    )
    if min(counts) <= 0:
        raise RuntimeError(f"{name}: no block with {given} fits in an image of size {list(image)}")
    return kernel, dilation, padding, stride, counts


def _check_batch(name: str, input: Tensor, rank: int) -> None:
    if input.ndim not in (rank, rank + 1) or 0 in input.shape[-rank:]:
        raise RuntimeError(
            f"{name}: expected {rank} non-empty dimensions after an optional batch, but got {list(input.shape)}"
        )


def unfold_blocks(input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    """(batch, channels, height, width) to (batch, channels x block elements, blocks)."""
    _check_batch("unfold", input, 3)
    kernel, dilation, padding, stride, counts = _blocks(
        "unfold", input.shape[-2:], kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride
    )
    blocks = pad(input, (padding[1], padding[1], padding[0], padding[0])) if any(padding) else input
    for dim in (0, 1):
        blocks = unfold(blocks, -2, dilation[dim] * (kernel[dim] - 1) + 1, stride[dim])[..., :: dilation[dim]]
    columns = blocks.movedim((-2, -1), (-4, -3)).clone(memory_format=strides.memory_format.contiguous_format)
    return columns.view(*input.shape[:-3], input.shape[-3] * math.prod(kernel), math.prod(counts))


export("unfold", unfold_blocks, functional_namespace)


@functional
def fold(
    input: Tensor, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    """The transpose of `unfold`: where blocks overlap, they add up."""
    _check_batch("fold", input, 2)
    height, width = image = shapes.per_dimension("fold", "output_size", output_size, 2)
    kernel, dilation, padding, stride, counts = _blocks(
        "fold", image, kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride
    )
    *batch, values, blocks = input.shape
    if values % math.prod(kernel) or blocks != math.prod(counts):
        raise RuntimeError(
            f"fold: expected a multiple of {math.prod(kernel)} values for each of {counts[0]} x {counts[1]} blocks, "
            f"but the input's shape is {list(input.shape)}"
        )
    leading = (*batch, values // math.prod(kernel))
    rows, columns = (_places(input, kernel[dim], dilation[dim], counts[dim], stride[dim]) for dim in (0, 1))
    padded = summed(
        input._layout.meta.like((*leading, height + 2 * padding[0], width + 2 * padding[1])),
        input.view(*leading, *kernel, *counts),
        [rows[:, None, :, None], columns[None, :, None, :]],
        Addressing("fold", (len(leading), len(leading) + 1), len(leading)),
    )
    return padded.narrow(-2, padding[0], height).narrow(-1, padding[1], width).contiguous()
