"""The primitive views, and the functions that map straight onto them."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from braidflow._native import Storage
from braidflow.core import dtypes, shapes, strides
from braidflow.core.meta import Layout, TensorMeta
from braidflow.core.op import REGISTRY, Op, Rule
from braidflow.core.shapes import Shape, normalize_dim, replaced
from braidflow.ops.copying import COPY
from braidflow.ops.registration import attach, method, public
from braidflow.tensor import Tensor, apply, layouts, memory

Geometry = tuple[Shape, Shape | None, int]


def view_op(name: str, inputs: Sequence[str], attributes: Sequence[str], geometry: Rule, gradient: Any) -> Op:
    """The record of a view, whose geometry also validates and gives the shape."""

    def infer(input: TensorMeta, *arguments: Any) -> Any:
        result = geometry(tuple(input.shape), strides.dense(input.shape), *arguments[len(inputs) - 1 :])
        return [input.like(piece[0]) for piece in result] if isinstance(result, list) else input.like(result[0])

    return Op(name, inputs, attributes, infer=infer, geometry=geometry, gradient=gradient, linear=[["input"]])


@functools.lru_cache(maxsize=1024)
def resolve_shape(name: str, shape: Shape, size: Shape) -> Shape:
    """`size` with its -1 worked out."""
    count, known = math.prod(shape), math.prod(each for each in size if each != -1)
    if size.count(-1) == 1 and known > 0:
        size = replaced(size, size.index(-1), count // known)
    if min(size, default=0) < 0 or math.prod(size) != count:
        raise RuntimeError(f"{name}: shape '{list(size)}' is invalid for input of size {count}, shape {list(shape)}")
    return size


def _view(shape: Shape, steps: Shape, size: Shape) -> Geometry | None:
    result = strides.for_view(shape, steps, size)
    return None if result is None else (size, result, 0)


def _permute(shape: Shape, steps: Shape, dims: Shape) -> Geometry:
    return tuple(shape[dim] for dim in dims), tuple(steps[dim] for dim in dims), 0


def _expand(shape: Shape, steps: Shape, size: Shape) -> Geometry:
    extra = len(size) - len(shape)
    if extra >= 0:
        size = (*size[:extra], *(own if new == -1 else new for own, new in zip(shape, size[extra:])))
    if extra < 0 or any(own not in (1, new) for own, new in zip(shape, size[extra:])):
        raise RuntimeError(f"expand: shape {list(shape)} cannot expand to {list(size)}; only sizes of 1 can change")
    return size, strides.broadcast(shape, steps, size), 0


def _slice(shape: Shape, steps: Shape, dim: int, length: int, step: int) -> Geometry:
    return replaced(shape, dim, length), replaced(steps, dim, steps[dim] * step), steps[dim]


def _select(shape: Shape, steps: Shape, dim: int) -> Geometry:
    return replaced(shape, dim), replaced(steps, dim), steps[dim]


def _unsqueeze(shape: Shape, steps: Shape, dim: int) -> Geometry:
    stride = shape[dim] * steps[dim] if dim < len(shape) else 1
    return (*shape[:dim], 1, *shape[dim:]), (*steps[:dim], stride, *steps[dim:]), 0


def _squeeze(shape: Shape, steps: Shape, dims: Shape) -> Geometry:
    return _permute(shape, steps, tuple(dim for dim, size in enumerate(shape) if size != 1 or dim not in dims))


def _split(shape: Shape, steps: Shape, dim: int, sizes: Shape) -> list[Geometry]:
    starts = itertools.accumulate(sizes, initial=0)
    return [(replaced(shape, dim, size), steps, start * steps[dim]) for size, start in zip(sizes, starts)]


def _unbind(shape: Shape, steps: Shape, dim: int) -> list[Geometry]:
    return [(replaced(shape, dim), replaced(steps, dim), index * steps[dim]) for index in range(shape[dim])]


def _diagonal(shape: Shape, steps: Shape, offset: int, first: int, second: int) -> Geometry:
    row, column = max(-offset, 0), max(offset, 0)
    length = max(min(shape[first] - row, shape[second] - column), 0)
    others = [dim for dim in range(len(shape)) if dim not in (first, second)]
    return (
        (*(shape[dim] for dim in others), length),
        (*(steps[dim] for dim in others), steps[first] + steps[second]),
        row * steps[first] + column * steps[second] if length else 0,
    )


def _placed(meta: TensorMeta, pieces: Sequence[Tensor | None], op: Op, inputs: Any, attributes: Any) -> Tensor:
    """Zeros of this shape, with the pieces copied into the views that `op` takes of them."""
    first = next(piece for piece in pieces if piece is not None)._layout
    follows = first.private and first.meta.ndim == meta.ndim and 0 not in first.physical
    physical = strides.dense(meta.shape, strides.order_of(first.physical)) if follows else None
    like = first.meta.like(meta.shape)
    like = like if meta.device.sbp is None else like.on(meta.device.without_partial())  # type: ignore[attr-defined]
    whole = apply(COPY, (0,), (Layout(like, None, physical),))
    windows = apply(op, (whole, *inputs), attributes)
    for window, piece in zip(windows if isinstance(windows, tuple) else [windows], pieces):
        if piece is not None:
            window.copy_(piece)
    return whole


def _joined(meta: TensorMeta, pieces: Sequence[Tensor | None], op: Op, attributes: Any) -> Tensor:
    if any(piece is None for piece in pieces):
        return _placed(meta, pieces, op, [], attributes)
    return apply(REGISTRY["cat"], tuple(pieces), (attributes[0], op is UNBIND))


def _reshaped_back(grad: Tensor, input_meta: TensorMeta) -> Tensor:
    layout = grad._layout
    if layout.private and strides.for_view(grad.shape, layout.physical, input_meta.shape) is None:
        # Nobody needs this to alias the gradient, whose other users keep their layout.
        grad = apply(COPY, (grad,), (Layout(layout.meta),))
    return reshape(grad, input_meta.shape)


VIEW = view_op("view", ["input"], ["size"], _view, [_reshaped_back])
UNSQUEEZE = view_op("unsqueeze", ["input"], ["dim"], _unsqueeze, [_reshaped_back])
SQUEEZE = view_op("squeeze", ["input"], ["dims"], _squeeze, [_reshaped_back])
EXPAND = view_op("expand", ["input"], ["size"], _expand, [lambda grad: grad])
PERMUTE = view_op(
    "permute",
    ["input"],
    ["dims"],
    _permute,
    [lambda grad, dims: grad.permute([dims.index(dim) for dim in range(len(dims))])],
)
# Starts and indices are inputs, so that a loop over rows reuses one plan. Callers have checked them.
SLICE: Op = view_op(
    "slice",
    ["input", "start"],
    ["dim", "length", "step"],
    _slice,
    [
        lambda grad, input_meta, start, dim, length, step: _placed(
            input_meta, [grad], SLICE, [start], (dim, length, step)
        ),
        None,
    ],
)
SELECT: Op = view_op(
    "select",
    ["input", "index"],
    ["dim"],
    _select,
    [lambda grad, input_meta, index, dim: _placed(input_meta, [grad], SELECT, [index], (dim,)), None],
)
SPLIT: Op = view_op(
    "split",
    ["input"],
    ["dim", "sizes"],
    _split,
    [lambda grads, input_meta, dim, sizes: _joined(input_meta, grads, SPLIT, (dim, sizes))],
)
UNBIND: Op = view_op(
    "unbind",
    ["input"],
    ["dim"],
    _unbind,
    [lambda grads, input_meta, dim: _joined(input_meta, grads, UNBIND, (dim,))],
)
DIAGONAL: Op = view_op(
    "diagonal",
    ["input"],
    ["offset", "dim1", "dim2"],
    _diagonal,
    [lambda grad, input_meta, offset, dim1, dim2: _placed(input_meta, [grad], DIAGONAL, [], (offset, dim1, dim2))],
)


def _dim_of(name: str, input: Tensor, dim: int) -> int:
    if not input.ndim:
        raise (IndexError if name in ("select", "unbind") else RuntimeError)(f"{name}() needs at least one dimension")
    return normalize_dim(name, dim, input.ndim)


@method
def view(self: Tensor, *sizes: Any, size: Sequence[int] | None = None, dtype: dtypes.dtype | None = None) -> Tensor:
    if dtype is not None or (sizes and isinstance(sizes[0], dtypes.dtype)):
        return _reinterpreted(self, dtype or sizes[0])
    return apply(VIEW, (self,), (resolve_shape("view", self.shape, shapes.integers(sizes if size is None else size)),))


def _reinterpreted(input: Tensor, element: dtypes.dtype) -> Tensor:
    """The same bytes as another dtype; the last dimension takes up a change of item size."""
    if element is input.dtype:
        return view(input, input.shape)
    layouts.restore(input)
    shape, steps, offset = tuple(input.shape), input._layout.strides, input._offset
    if element.itemsize != input.itemsize:
        byte_counts = [each * input.itemsize for each in (offset, *shape[-1:], *steps[:-1])]
        if steps[-1:] != (1,) or any(each % element.itemsize for each in byte_counts):
            raise RuntimeError(
                f"view: a tensor with {input._layout} and offset {offset} cannot be seen as {element}: the last stride "
                f"must be 1, and rows must start and end on multiples of {element.itemsize} bytes"
            )
        storage = input._storage
        if isinstance(storage, Storage) and storage.borrowed and storage.address % element.itemsize:
            # Older safetensors files put floats at odd addresses, which kernels cannot read.
            return _reinterpreted(input.clone(memory_format=strides.memory_format.contiguous_format), element)
        offset, length, *outer = (each // element.itemsize for each in byte_counts)
        shape, steps = (*shape[:-1], length), (*outer, 1)
    shift = offset - input._offset
    return memory.alias(input, Layout(input._layout.meta.like(shape, element), steps), shift, shift)


@public
def reshape(input: Tensor, *size: Any, shape: Sequence[int] | None = None) -> Tensor:
    target = resolve_shape("reshape", input.shape, shapes.integers(size if shape is None else shape))
    if not input._layout.contiguous and strides.for_view(input.shape, input._layout.strides, target) is None:
        input = input.contiguous()
    return apply(VIEW, (input,), (target,))


@public
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape = tuple(input.shape)
    first, last = normalize_dim("flatten", start_dim, len(shape)), normalize_dim("flatten", end_dim, len(shape))
    if first > last:
        raise RuntimeError(f"flatten: start_dim {start_dim} cannot come after end_dim {end_dim}")
    if first == last and input.ndim:
        return input
    return reshape(input, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


@public
def permute(input: Tensor, *order: Any, dims: Sequence[int] | None = None) -> Tensor:
    return apply(PERMUTE, (input,), (_checked_order(input.shape, shapes.integers(order if dims is None else dims)),))


@functools.lru_cache(maxsize=1024)
def _checked_order(shape: Shape, given: Shape) -> Shape:
    if len(given) == len(shape):
        given = tuple([normalize_dim("permute", dim, len(shape)) for dim in given])
    if sorted(given) != list(range(len(shape))):
        raise RuntimeError(f"permute: {list(given)} is not an order of the dimensions of shape {list(shape)}")
    return given


@public(aliases=["swapaxes", "swapdims"])
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    return apply(PERMUTE, (input,), (_swapped_order(input.ndim, operator.index(dim0), operator.index(dim1)),))


@functools.lru_cache(maxsize=1024)
def _swapped_order(rank: int, dim0: int, dim1: int) -> Shape:
    first, second = normalize_dim("transpose", dim0, rank), normalize_dim("transpose", dim1, rank)
    return tuple([second if dim == first else first if dim == second else dim for dim in range(rank)])


@public
def t(input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise RuntimeError(f"t() expects a tensor with <= 2 dimensions, but the shape is {list(input.shape)}")
    return transpose(input, 0, -1)


@method
def expand(self: Tensor, *sizes: Any, size: Sequence[int] | None = None) -> Tensor:
    return apply(EXPAND, (self,), (shapes.integers(sizes if size is None else size),))


@public
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    return apply(UNSQUEEZE, (input,), (normalize_dim("unsqueeze", dim, input.ndim + 1),))


@public
def squeeze(input: Tensor, *dims: Any, dim: int | Sequence[int] | None = None) -> Tensor:
    given = range(input.ndim) if dim is None and not dims else shapes.integers(dims if dim is None else dim)
    return apply(SQUEEZE, (input,), (shapes.normalize_dims("squeeze", given, input.ndim) if given else (),))


@public
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    if isinstance(start, Tensor) and (start.ndim or start.dtype.category is not dtypes.Category.INTEGER):
        raise RuntimeError(f"narrow: start must be an 0-dim integral Tensor, but got {start._layout.meta}")
    dim, start, length = _dim_of("narrow", input, dim), operator.index(start), operator.index(length)
    size = input.shape[dim]
    if not -size <= start <= size:
        raise IndexError(f"narrow: start out of range (expected to be in range of [{-size}, {size}], but got {start})")
    start += size if start < 0 else 0
    if not 0 <= length <= size - start:
        raise RuntimeError(f"narrow: start ({start}) + length ({length}) must lie within dimension size ({size})")
    return apply(SLICE, (input, start), (dim, length, 1))


@public
def select(input: Tensor, dim: int, index: int) -> Tensor:
    dim, index = _dim_of("select", input, dim), operator.index(index)
    size = input.shape[dim]
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for dimension {dim} with size {size}")
    return apply(SELECT, (input, index % size), (dim,))


@public(method=False)
def split(tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    dim = _dim_of("split", tensor, dim)
    size, sizes = tensor.shape[dim], shapes.integers(split_size_or_sections)
    if not isinstance(split_size_or_sections, Sequence) and len(sizes) == 1 and sizes[0] > 0:
        sizes = tuple(min(sizes[0], size - start) for start in range(0, size or 1, sizes[0]))
    if sum(sizes) != size or min(sizes, default=0) < 0:
        raise RuntimeError(f"split: sizes {list(sizes)} must be >= 0 and sum to {size}, the size of dimension {dim}")
    return apply(SPLIT, (tensor,), (dim, sizes))


attach("split", lambda self, split_size, dim=0: split(self, split_size, dim))


@public
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return apply(UNBIND, (input,), (_dim_of("unbind", input, dim),))


@public
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    first, second = normalize_dim("diagonal", dim1, input.ndim), normalize_dim("diagonal", dim2, input.ndim)
    if first == second:
        raise RuntimeError(f"diagonal: the dimensions cannot be identical, but got {dim1} and {dim2}")
    return apply(DIAGONAL, (input,), (operator.index(offset), first, second))
