"""Pools over one to three spatial dimensions."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from braidflow.core import dtypes, shapes
from braidflow.core.shapes import Shape, per_dimension
from braidflow.core.windows import Adaptive, Sliding, Windows
from braidflow.ops import functional_namespace
from braidflow.ops.families import require_tensor
from braidflow.ops.registration import export
from braidflow.ops.windows import MAX_POOL, RESAMPLE
from braidflow.tensor import Tensor, apply
from braidflow.tensor.autocast import full_precision
from braidflow.tensor.dispatch import is_recording

Sizes = int | Sequence[int]
OutputSizes = int | Sequence[int | None]

_LARGEST_ARGUMENT = 2**31 - 1


def spatial_sizes(name: str, input: Tensor, rank: int, channels_may_be_empty: bool = False) -> Shape:
    shape = tuple(require_tensor(name, input).shape)
    if len(shape) - rank not in (1, 2) or 0 in shape[-rank - (not channels_may_be_empty) :]:
        raise RuntimeError(
            f"{name}: expected a {rank + 1}D or {rank + 2}D (batch mode) tensor in which only the batch may be empty, "
            f"but the shape is {list(shape)}"
        )
    return shape[-rank:]


def _window_arguments(name: str, rank: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes) -> list[Shape]:
    if stride is None or (isinstance(stride, tuple | list) and not stride):
        stride = kernel_size
    named = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    return [per_dimension(name, argument, value, rank) for argument, value in named.items()]


@functools.lru_cache(maxsize=1024)
def _sliding(
    name: str,
    size: int,
    kernel: int,
    stride: int,
    padding: int,
    dilation: int,
    divisor: int | None,
    ceil_mode: bool,
    counts_padding: bool = False,
) -> Sliding:
    if not all(0 < each <= _LARGEST_ARGUMENT for each in (kernel, stride, dilation)):
        raise RuntimeError(
            f"{name}: kernel_size, stride and dilation must be greater than zero and fit in 32 bits, "
            f"but got {kernel}, {stride} and {dilation}"
        )
    if not 0 <= padding <= kernel // 2:
        raise RuntimeError(f"{name}: pad should be from 0 to half of the kernel size {kernel}, but got {padding}")
    room = size + 2 * padding - dilation * (kernel - 1) - 1
    output = 1 + (shapes.ceil_divide(room, stride) if ceil_mode else room // stride)
    # Rounding up must not add a window that starts beyond the input.
    if ceil_mode and (output - 1) * stride >= size + padding:
        output -= 1
    if output < 1:
        raise RuntimeError(
            f"{name}: Output size is too small: a kernel of size {kernel} with dilation {dilation} does not fit "
            f"an input of size {size} with padding {padding}"
        )
    return Sliding(size, output, kernel, stride, padding, dilation, counts_padding, divisor, ceil_mode)


def _maxima_and_indices(input: Tensor, axes: Sequence[Windows]) -> tuple[Tensor, Tensor]:
    maxima, indices = apply(MAX_POOL, (input,), (axes, dtypes.int64))
    # The gradient keeps the op's own indices, which the caller must not be able to change.
    return maxima, indices.clone() if maxima.requires_grad else indices


def _max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    name = f"max_pool{rank}d"
    arguments = _window_arguments(name, rank, kernel_size, stride, padding)
    dimensions = zip(spatial_sizes(name, input, rank), *arguments, per_dimension(name, "dilation", dilation, rank))
    axes = tuple([_sliding(name, *each, None, bool(ceil_mode)) for each in dimensions])
    if return_indices:
        return _maxima_and_indices(input, axes)
    if not is_recording(input):
        return apply(MAX_POOL, (input,), (axes, None))
    places = math.prod(arguments[0])
    tag_type = dtypes.uint8 if places <= 2**8 else dtypes.int32 if places <= 2**31 else dtypes.int64
    return apply(MAX_POOL, (input,), (axes, tag_type))[0]


def _avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    name = f"avg_pool{rank}d"
    if divisor_override == 0:
        raise RuntimeError(f"{name}: divisor must be not zero")
    divisors = [None] * rank if divisor_override is None else [operator.index(divisor_override), *[1] * (rank - 1)]
    arguments = _window_arguments(name, rank, kernel_size, stride, padding)
    dimensions = zip(spatial_sizes(name, input, rank), *arguments, [1] * rank, divisors)
    axes = tuple([_sliding(name, *each, bool(ceil_mode), bool(count_include_pad)) for each in dimensions])
    if rank == 3 and any(axis.size < axis.kernel for axis in axes):
        raise RuntimeError(f"{name}: the input {list(input.shape)} is smaller than the kernel {list(arguments[0])}")
    if input.dtype is not dtypes.int64:
        return apply(RESAMPLE, (input,), (axes, False))
    # Integer averages round toward zero, which a product with a rounded reciprocal could miss.
    summing = tuple(replace(axis, divisor=1) for axis in axes)
    sums = apply(RESAMPLE, (input.double(),), (summing, False)).long()
    counts = sums.new_tensor(
        functools.reduce(np.multiply.outer, [axis.divisors() for axis in axes]), dtype=dtypes.int64
    )
    return sums.div(counts, rounding_mode="trunc")


def _adaptive(name: str, sizes: Shape, output_size: OutputSizes) -> tuple[Adaptive, ...]:
    wanted: Any = output_size if isinstance(output_size, tuple | list) else [output_size] * len(sizes)
    if len(wanted) != len(sizes):
        error = ValueError if len(wanted) > len(sizes) + 1 else RuntimeError
        raise error(f"{name}: output_size must be one integer or {len(sizes)} of them, but got {list(wanted)}")
    outputs = [size if each is None else operator.index(each) for size, each in zip(sizes, wanted)]
    if min(outputs) < 0:
        raise RuntimeError(f"{name}: elements of output_size must be greater than or equal to 0, but got {outputs}")
    return tuple(map(Adaptive, sizes, outputs))


def adaptive_avg_pool(rank: int, input: Tensor, output_size: OutputSizes) -> Tensor:
    name = f"adaptive_avg_pool{rank}d"
    if isinstance(input, Tensor) and input.ndim - rank in (1, 2) and not input.numel():
        # PyTorch takes a global pool for a mean, which accepts any empty input.
        if all(axis.output == 1 for axis in _adaptive(name, input.shape[-rank:], output_size)):
            return input.mean(tuple(range(-rank, 0)), keepdim=True)
    sizes = spatial_sizes(name, input, rank, channels_may_be_empty=rank < 3)
    return apply(RESAMPLE, (input,), (_adaptive(name, sizes, output_size), False))


def _adaptive_max_pool(rank: int, input: Tensor, output_size: OutputSizes, return_indices: bool = False) -> Any:
    name = f"adaptive_max_pool{rank}d"
    axes = _adaptive(name, spatial_sizes(name, input, rank), output_size)
    if return_indices:
        return _maxima_and_indices(input, axes)
    if not is_recording(input):
        return apply(MAX_POOL, (input,), (axes, None))
    return apply(MAX_POOL, (input,), (axes, dtypes.int64))[0]


def _lp_pool(
    rank: int,
    input: Tensor,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    if norm_type == 0:
        raise ZeroDivisionError(f"lp_pool{rank}d: norm_type must not be zero")
    if math.isinf(norm_type):
        sign = math.copysign(1, norm_type)
        return _max_pool(rank, input.abs() * sign, kernel_size, stride, ceil_mode=ceil_mode) * sign
    means = _avg_pool(rank, input.pow(norm_type), kernel_size, stride, ceil_mode=ceil_mode)
    count = math.prod(per_dimension(f"lp_pool{rank}d", "kernel_size", kernel_size, rank))
    # The root's slope is infinite at zero; a window of zeros gets a zero gradient instead.
    return (means.masked_fill(means == 0, 0) * count).pow(1 / norm_type)


def _max_unpool(
    rank: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    name = f"max_unpool{rank}d"
    kernels, steps, pads = _window_arguments(name, rank, kernel_size, stride, padding)
    dimensions = zip(spatial_sizes(name, input, rank), kernels, steps, pads)
    sizes = tuple((size - 1) * step + kernel - 2 * pad for size, kernel, step, pad in dimensions)
    if output_size is not None:
        wanted = shapes.integers(output_size)
        near = all(abs(own - size) < step for own, size, step in zip(wanted[-rank:], sizes, steps))
        if len(wanted) not in (rank, rank + 2) or not near:
            raise ValueError(f"{name}: output_size {list(wanted)} must be less than a stride away from {list(sizes)}")
        sizes = wanted[-rank:]
    if indices.shape != input.shape or indices.dtype is not dtypes.int64:
        raise RuntimeError(f"{name}: expected int64 indices of shape {list(input.shape)}, not {indices._layout.meta}")
    result = input.new_zeros((*input.shape[:-rank], *sizes))
    return result.flatten(-rank).scatter(-1, indices.flatten(-rank), input.flatten(-rank)).view(result.shape)


def with_indices(pool: Any) -> Any:
    """The form of a max pool that gives its indices, whatever `return_indices` says."""
    signature = inspect.signature(pool)

    @functools.wraps(pool)
    def function(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
        return pool(**signature.bind(*arguments, **keywords).arguments | {"return_indices": True})

    function.__name__ = function.__qualname__ = f"{pool.__name__}_with_indices"
    return function


for _function in (_max_pool, _avg_pool, adaptive_avg_pool, _adaptive_max_pool, _lp_pool, _max_unpool):
    for _rank in (1, 2, 3):
        _bound: Any = functools.partial(_function, _rank)
        _bound.__name__ = _bound.__qualname__ = f"{_function.__name__.lstrip('_')}{_rank}d"
        if _rank == 3 or _function is _max_unpool:
            _bound = full_precision(_bound)
        export(_bound.__name__, _bound, functional_namespace)
        if _function in (_max_pool, _adaptive_max_pool):
            export(f"{_bound.__name__}_with_indices", with_indices(_bound), functional_namespace)
