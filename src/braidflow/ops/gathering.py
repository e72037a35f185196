"""Functions that read or write through an index tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from braidflow.core import dtypes, shapes, strides
from braidflow.core.addressing import Addressing
from braidflow.core.shapes import normalize_dim, replaced
from braidflow.ops.creation import empty_like
from braidflow.ops.families import require_tensor
from braidflow.ops.registration import apart, attach, exact_type, public
from braidflow.ops.selection import GATHER, INDEX_SELECT, read, reduced, written
from braidflow.tensor import Tensor
from braidflow.tensor.autocast import widest_precision
from braidflow.tensor.dispatch import is_recording


def _ranked(tensor: Any) -> Any:
    """Here a scalar acts as a vector of one element."""
    return tensor.unsqueeze(0) if isinstance(tensor, Tensor) and not tensor.ndim else tensor


def _like(input: Tensor, result: Tensor) -> Tensor:
    return result if input.ndim else result.squeeze(0)


def _publish_writer(name: str, function: Callable[..., Tensor]) -> None:
    """`function(in_place, input, ...)` as `name` and `name_`."""

    def fresh(input: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        return _like(input, function(False, _ranked(input), *arguments, **keywords))

    def in_place(self: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        if name != "index_fill" and any(size > 1 and not stride for size, stride in zip(self.shape, self.stride())):
            raise RuntimeError(f"{name}_: some elements of this expanded tensor share one memory location; clone() it")
        function(True, _ranked(self), *arguments, **keywords)
        return self

    fresh.__name__, in_place.__name__ = name, name + "_"
    public(out=True)(widest_precision(fresh) if name == "index_copy" else fresh)
    attach(name + "_", in_place)


# An index for every element


def _along(name: str, input: Tensor, dim: int, index: Tensor) -> tuple[Tensor, Addressing]:
    require_tensor(name, index, "index")
    dim, index = normalize_dim(name, dim, input.ndim), _ranked(index)
    if not index.numel():
        index = index if index.ndim == input.ndim else index.view((0,) * input.ndim)
    elif index.ndim != input.ndim or any(
        own > size for own, size in zip(replaced(index.shape, dim), replaced(input.shape, dim))
    ):
        raise RuntimeError(
            f"{name}: the index {list(index.shape)} must have as many dimensions as the input {list(input.shape)}, "
            f"and be no larger apart from dimension {dim}"
        )
    return index, Addressing(name, (dim,), None, error=RuntimeError)


@public(out=[exact_type, apart])
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if sparse_grad:
        raise NotImplementedError("gather: sparse gradients are not supported; leave sparse_grad=False")
    source = _ranked(input)
    ranked, addressing = _along("gather", source, dim, index)
    result = read(source, [ranked], addressing, GATHER)
    return result if ranked is index else result.view(index.shape)


@public(out=True)
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return gather(input.reshape(-1), 0, indices.reshape(-1))
    if input.ndim != indices.ndim or indices.dtype is not dtypes.int64:
        raise RuntimeError(
            f"take_along_dim: the indices must be int64 and have the rank of the input {list(input.shape)}, but got "
            f"{indices._layout.meta}"
        )
    dim = normalize_dim("take_along_dim", dim, input.ndim)
    common = shapes.broadcast("take_along_dim", replaced(input.shape, dim, 1), replaced(indices.shape, dim, 1))
    input, indices = (each.expand(replaced(common, dim, each.size(dim))) for each in (input, indices))
    return read(input, [indices], Addressing("take_along_dim", (dim,), None, True, RuntimeError), GATHER)


def _cut_to(name: str, source: Any, index: Tensor) -> Any:
    """The part of a scatter's source that the index covers."""
    source = _ranked(source)
    if not isinstance(source, Tensor) or source.shape == index.shape:
        return source
    if not index.numel():
        return source.reshape(-1).narrow(0, 0, 0).view(index.shape)
    if source.ndim != index.ndim or any(own > size for own, size in zip(index.shape, source.shape)):
        raise RuntimeError(
            f"{name}: the index {list(index.shape)} must have as many dimensions as src {list(source.shape)}, and be "
            "no larger in any"
        )
    return source[tuple(map(slice, index.shape))]


def _scatter(
    in_place: bool,
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | float | None = None,
    *,
    value: float | None = None,
    reduce: str | None = None,
) -> Tensor:
    actions = {None: "replace", "add": "sum", "multiply": "prod"}
    if reduce not in actions:
        raise RuntimeError(f"scatter: reduce must be 'add' or 'multiply', but got {reduce!r}")
    index, addressing = _along("scatter", input, dim, index)
    values = _cut_to("scatter", value if src is None else src, index)
    return written(input, values, [index], addressing, actions[reduce], in_place)


def _scatter_add(in_place: bool, input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    require_tensor("scatter_add", src, "src")
    index, addressing = _along("scatter_add", input, dim, index)
    return written(input, _cut_to("scatter_add", src, index), [index], addressing, "sum", in_place)


@public(out=True, inplace=True)
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    target = _ranked(input)
    index, addressing = _along("scatter_reduce", target, dim, index)
    action = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    return _like(input, reduced(target, _cut_to("scatter_reduce", src, index), index, addressing, action, include_self))


# An index for every slice


def _slices(name: str, input: Tensor, dim: int, index: Tensor, **options: Any) -> tuple[Tensor, Addressing]:
    require_tensor(name, index, "index")
    dim = normalize_dim(name, dim, input.ndim)
    if index.ndim > 1:
        error = RuntimeError if name == "index_fill" else IndexError
        raise error(f"{name}: Index is supposed to be a vector, but its shape is {list(index.shape)}")
    return _ranked(index), Addressing(name, (dim,), dim, **options)


def _slices_from(input: Tensor, source: Tensor, index: Tensor, addressing: Addressing) -> Tensor:
    require_tensor(addressing.name, source, "source")
    source, wanted = _ranked(source), addressing.selection(input.shape, [index.shape])
    if source.shape != wanted:
        others_agree = replaced(source.shape, addressing.dims[0]) == replaced(wanted, addressing.dims[0])
        by_index = addressing.name == "index_copy" and (others_agree or source.ndim != input.ndim)
        raise (IndexError if by_index else RuntimeError)(
            f"{addressing.name}: the source must have shape {list(wanted)}, a slice for each index, but got "
            f"{list(source.shape)}"
        )
    return source


@public(out=[exact_type, apart])
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    source = _ranked(input)
    index, addressing = _slices("index_select", source, dim, index)
    if not input.ndim and index.numel() != 1:
        raise RuntimeError(f"index_select: an index into a scalar must have one value, but got {index.numel()}")
    if addressing.dims == (1,) or not source.shape[addressing.dims[0]]:
        # PyTorch's exception type depends on the dimension.
        addressing = addressing._replace(error=RuntimeError)
    return _like(input, read(source, [index], addressing, INDEX_SELECT))


def _index_add(in_place: bool, input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    index, addressing = _slices("index_add", input, dim, index)
    source = _slices_from(input, source, index, addressing)
    if input.ndim > 1 and addressing.dims[0] in (0, input.ndim - 1) and alpha == 1 and index.dtype is dtypes.int64:
        # PyTorch treats these calls as scatters, down to the exception type.
        addressing = addressing._replace(error=RuntimeError)
    scaled = source if alpha == 1 else (source * alpha).to(source.dtype)
    return written(input, scaled, [index], addressing, "sum", in_place)


def _index_copy(in_place: bool, input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    index, addressing = _slices("index_copy", input, dim, index)
    return written(input, _slices_from(input, source, index, addressing), [index], addressing, in_place=in_place)


def _index_fill(in_place: bool, input: Tensor, dim: int, index: Tensor, value: Tensor | float) -> Tensor:
    index, addressing = _slices("index_fill", input, dim, index, wraps=True, keeps_order=True)
    if isinstance(value, Tensor):
        if value.ndim:
            raise RuntimeError(f"index_fill: the value must have no dimensions, but its shape is {list(value.shape)}")
        value = value.to(input.dtype)
        if is_recording(value):
            # A place that is named twice is filled once, and counts once in the value's gradient.
            marks = written(input.new_zeros(input.shape, dtype=dtypes.bool), True, [index], addressing)
            result = input.masked_fill(marks, value)
            return input.copy_(result) if in_place else empty_like(input).copy_(result)
    return written(input, value, [index], addressing, in_place=in_place)


@public(out=True, inplace=True)
def index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    target = _ranked(input)
    index, addressing = _slices("index_reduce", target, dim, index)
    source = _slices_from(target, source, index, addressing)
    return _like(input, reduced(target, source, index, addressing, reduce, include_self))


_publish_writer("scatter", _scatter)
_publish_writer("scatter_add", _scatter_add)
_publish_writer("index_add", _index_add)
_publish_writer("index_copy", _index_copy)
_publish_writer("index_fill", _index_fill)


# Indices into the flattened tensor


@public(out=[exact_type, apart])
def take(input: Tensor, index: Tensor) -> Tensor:
    return read(input.reshape(-1), [index], Addressing("take", (0,), 0, wraps=True))


@public(inplace=True)
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    if index.numel() != source.numel():
        raise IndexError(f"put: got {index.numel()} indices for {source.numel()} values")
    addressing, action = Addressing("put", (0,), 0, wraps=True), "sum" if accumulate else "replace"
    result = written(input.reshape(-1), source.reshape(-1), [index.reshape(-1)], addressing, action).view(input.shape)
    return result if input.is_contiguous() else empty_like(input).copy_(result)


@public(method=False)
def unravel_index(indices: Tensor, shape: int | Sequence[int]) -> tuple[Tensor, ...]:
    sizes = shapes.integers(shape)
    if indices.dtype.category is not dtypes.Category.INTEGER:
        raise TypeError(f"unravel_index: the indices must be integers, but got {indices.dtype}")
    if min(sizes, default=0) < 0:
        raise ValueError(f"unravel_index: sizes cannot be negative, but got {list(sizes)}")
    return tuple(indices.long() // step % size for size, step in zip(sizes, strides.dense(sizes)))
