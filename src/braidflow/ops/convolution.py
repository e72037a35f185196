"""Convolution. It and its two gradients are one trilinear form, so each one's gradients are the other two."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from braidflow.core import dtypes, strides
from braidflow.core.convolution import Convolution
from braidflow.core.meta import Layout, TensorMeta
from braidflow.core.op import Op
from braidflow.core.shapes import Shape, per_dimension
from braidflow.ops import functional_namespace
from braidflow.ops.registration import functional, public
from braidflow.tensor import Tensor, apply, layouts
from braidflow.tensor.autocast import cast
from braidflow.tensor.state import state

Sizes = int | Sequence[int]


def _check(name: str, input: TensorMeta, weight: TensorMeta, bias: TensorMeta | None, form: Convolution) -> None:
    if min(form.stride) < 1 or min(form.dilation) < 1 or min(form.padding) < 0 or form.groups < 1:
        raise RuntimeError(f"{name}: stride, dilation and groups must be positive and padding not negative: {form}")
    if weight.shape[0] < form.groups or weight.shape[0] % form.groups or 0 in weight.shape[2:]:
        raise RuntimeError(
            f"{name}: Given groups={form.groups}, expected a weight that is not empty and whose dimension 0 is "
            f"divisible by {form.groups}, but got weight of size {list(weight.shape)}"
        )
    for role, other in (("weight", weight), ("bias", bias)):
        if other is not None and other.dtype is not input.dtype:
            raise RuntimeError(
                f"{name}: Input type ({input.dtype}) and {role} type ({other.dtype}) should be the same; "
                "convert one with .to()"
            )
    if input.dtype is dtypes.bool:
        raise NotImplementedError(f"{name} is not implemented for bool tensors; convert them with .float()")
    if 0 in input.shape[2:] and input.shape[0] and input.shape[1]:
        raise RuntimeError(f"{name}: only the batch or the channels may be empty, but the input is {list(input.shape)}")


def _check_channels(name: str, input: TensorMeta, weight: TensorMeta, bias: TensorMeta | None, channels: Shape) -> None:
    if input.shape[1] != channels[0]:
        raise RuntimeError(
            f"{name}: Given a weight of size {list(weight.shape)} and its groups, expected input{list(input.shape)} "
            f"to have {channels[0]} channels, but got {input.shape[1]} channels instead"
        )
    if bias is not None and bias.shape != channels[1:]:
        raise RuntimeError(f"{name}: expected a bias of size [{channels[1]}], but got {list(bias.shape)}")


def _infer(input: TensorMeta, weight: TensorMeta, bias: TensorMeta | None, form: Convolution) -> TensorMeta:
    name = f"conv{len(form.stride)}d"
    _check(name, input, weight, bias, form)
    _check_channels(name, input, weight, bias, (weight.shape[1] * form.groups, weight.shape[0]))
    size = form.output_size(input.shape[2:], weight.shape[2:])
    if min(size) < 1:
        raise RuntimeError(
            f"{name}: Kernel size can't be greater than actual input size: the kernel spans "
            f"{form.reach(weight.shape[2:])} and the input is {list(input.shape)} with padding {form.padding}"
        )
    return input.like((input.shape[0], weight.shape[0], *size))


def _infer_transposed(
    input: TensorMeta, weight: TensorMeta, bias: TensorMeta | None, form: Convolution, size: Shape
) -> TensorMeta:
    name = f"conv_transpose{len(size)}d"
    _check(name, input, weight, bias, form)
    _check_channels(name, input, weight, bias, (weight.shape[0], weight.shape[1] * form.groups))
    return input.like((input.shape[0], weight.shape[1] * form.groups, *size))


def _strides(result: TensorMeta, first: Layout, second: Layout, *rest: Any) -> Shape:
    last = any(strides.looks_channels_last(each.meta.shape, each.strides) for each in (first, second))
    return strides.dense(result.shape, strides.channels_last_order(result.ndim) if last else None)


def _labels(first: str, second: str, result: str) -> Callable[..., str]:
    """Channels can be cut only without groups."""

    def labels(*arguments: Any) -> str:
        form = next(each for each in arguments if isinstance(each, Convolution))
        has_bias = isinstance(arguments[2], TensorMeta)
        terms = [term + "_" * len(form.stride) for term in (first, second, result)]
        equation = ",".join(terms[:2] + [result[1]] * has_bias) + "->" + terms[2]
        pinned = "io" if form.groups > 1 else ""
        return equation.translate(dict.fromkeys(map(ord, pinned), "_"))

    return labels


def _taps(kernel: Sequence[int], size: Sequence[int], form: Convolution) -> Iterator[tuple[Any, Any]]:
    """For each tap: the index of its weights, and of the padded input's pixels that it reads."""
    for position in itertools.product(*map(range, kernel)):
        starts = [index * step for index, step in zip(position, form.dilation)]
        pixels = [slice(start, start + count * step, step) for start, count, step in zip(starts, size, form.stride)]
        yield (..., *position), (..., *pixels)


def _grouped(array: np.ndarray, dim: int, form: Convolution) -> np.ndarray:
    shape = (*array.shape[:dim], form.groups, array.shape[dim] // form.groups, *array.shape[dim + 1 :])
    return array.astype(np.float64).reshape(shape)


def _padded(array: np.ndarray, form: Convolution) -> np.ndarray:
    return np.pad(_grouped(array, 1, form), [(0, 0)] * 3 + [(pad, pad) for pad in form.padding])


def _ungrouped(result: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    result = result.reshape(len(result), result.shape[1] * result.shape[2], *result.shape[3:])
    return result if bias is None else result + bias.reshape(-1, *[1] * (result.ndim - 2))


def _reference(input: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, form: Convolution) -> np.ndarray:
    image, filters = _padded(input, form), _grouped(weight, 0, form)
    taps = _taps(weight.shape[2:], form.output_size(input.shape[2:], weight.shape[2:]), form)
    terms = [np.einsum("ngi...,goi->ngo...", image[pixels], filters[tap]) for tap, pixels in taps]
    return _ungrouped(np.sum(terms, axis=0), bias)


def _transposed_reference(
    input: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, form: Convolution, size: Shape
) -> np.ndarray:
    image = _padded(np.zeros((len(input), weight.shape[1] * form.groups, *size)), form)
    for tap, pixels in _taps(weight.shape[2:], input.shape[2:], form):
        image[pixels] += np.einsum("ngo...,goi->ngi...", _grouped(input, 1, form), _grouped(weight, 0, form)[tap])
    inside: Any = (..., *(slice(pad, pad + own) for pad, own in zip(form.padding, size)))
    return _ungrouped(image[inside], bias)


def _weight_reference(incoming: np.ndarray, input: np.ndarray, form: Convolution, size: Shape) -> np.ndarray:
    image, grad = _padded(input, form), _grouped(incoming, 1, form)
    result = np.zeros((*grad.shape[1:3], image.shape[2], *size))
    spatial = "xyz"[: len(size)]
    for tap, pixels in _taps(size, incoming.shape[2:], form):
        result[tap] = np.einsum(f"ngo{spatial},ngi{spatial}->goi", grad, image[pixels])
    return result.reshape(incoming.shape[1], *result.shape[2:])


def _convolved(input: Tensor, weight: Tensor, form: Convolution, like: TensorMeta) -> Tensor:
    result = apply(CONVOLUTION, (input, weight, None), (form,))
    # An output padding as large as the stride leaves room for windows that the transposed input never had.
    for dim, size in enumerate(like.shape):
        result = result if result.shape[dim] == size else result.narrow(dim, 0, size)
    return result


def _spread(input: Tensor, weight: Tensor, form: Convolution, like: TensorMeta) -> Tensor:
    return apply(TRANSPOSED, (input, weight, None), (form, like.shape[2:]))


def _correlated(incoming: Tensor, input: Tensor, form: Convolution, like: TensorMeta) -> Tensor:
    return apply(WEIGHT_GRAD, (incoming, input), (form, like.shape[2:]))


def _bias_gradient(grad: Tensor) -> Tensor:
    return grad.sum((0, *range(2, grad.ndim)))


CONVOLUTION: Op = Op(
    "convolution",
    ["input", "weight", "bias"],
    ["form"],
    infer=_infer,
    strides=_strides,
    gradient=[
        lambda grad, weight, form, input_meta: _spread(grad, weight, form, input_meta),
        lambda grad, input, form, weight_meta: _correlated(grad, input, form, weight_meta),
        _bias_gradient,
    ],
    labels=_labels("ni", "oi", "no"),
    linear=[["input", "bias"], ["weight", "bias"]],
    reference=_reference,
)
TRANSPOSED: Op = Op(
    "transposed_convolution",
    ["input", "weight", "bias"],
    ["form", "size"],
    infer=_infer_transposed,
    strides=_strides,
    gradient=[
        lambda grad, weight, form, input_meta: _convolved(grad, weight, form, input_meta),
        lambda grad, input, form, weight_meta: _correlated(input, grad, form, weight_meta),
        _bias_gradient,
    ],
    labels=_labels("no", "oi", "ni"),
    linear=[["input", "bias"], ["weight", "bias"]],
    reference=_transposed_reference,
)
WEIGHT_GRAD: Op = Op(
    "convolution_weight_grad",
    ["incoming", "input"],
    ["form", "size"],
    infer=lambda incoming, input, form, size: input.like((incoming.shape[1], input.shape[1] // form.groups, *size)),
    strides=_strides,
    gradient=[
        lambda grad, input, form, incoming_meta: _convolved(input, grad, form, incoming_meta),
        lambda grad, incoming, form, input_meta: _spread(incoming, grad, form, input_meta),
    ],
    labels=_labels("no", "ni", "oi"),
    linear=[["incoming"], ["input"]],
    reference=_weight_reference,
)


def _prepared(name: str, rank: int, input: Tensor, weight: Tensor) -> Tensor:
    """Checks the ranks, and gives the input a batch dimension."""
    if input.ndim not in (rank + 1, rank + 2) or weight.ndim != rank + 2:
        raise RuntimeError(
            f"Expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input to {name} and a {rank + 2}D weight, "
            f"but got input of size {list(input.shape)} and weight of size {list(weight.shape)}"
        )
    layout = weight._layout
    if layout.physical[1] != 1 and layout.meta.shape[1] > 1 and weight.is_leaf:
        # Kept channels-last, a weight needs no reordering in any direction, and nor do its gradient and momentum.
        layouts.rearrange(weight, strides.channels_last_order(rank + 2))
    return input if input.ndim == rank + 2 else input.unsqueeze(0)


def _operands(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    """Autocast comes after `_prepared`, so that it is the weight that is rearranged, once, and not each cast of it."""
    return tensors if state.autocast is None else tuple([cast(each, state.autocast) for each in tensors])


def _form(name: str, rank: int, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int) -> Convolution:
    return Convolution(
        per_dimension(name, "stride", stride, rank),
        per_dimension(name, "padding", padding, rank),
        per_dimension(name, "dilation", dilation, rank),
        groups,
    )


def _padded_by_name(
    name: str, input: Tensor, weight: Tensor, form: Convolution, padding: str
) -> tuple[Tensor, Convolution]:
    if padding == "valid":
        return input, form
    if padding != "same" or math.prod(form.stride) != 1:
        raise RuntimeError(
            f"{name}: padding is 'valid', or 'same' with a stride of 1; got {padding!r} and {form.stride}"
        )
    totals = [reach - 1 for reach in form.reach(weight.shape[2:])]
    if any(total % 2 for total in totals):
        input = functional_namespace.pad(input, [side for total in reversed(totals) for side in (0, total % 2)])
    return input, form._replace(padding=tuple(total // 2 for total in totals))


def _functions(rank: int) -> tuple[Callable[..., Tensor], ...]:
    def convolve(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: int | Sequence[int] = 1,
        padding: str | int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> Tensor:
        name = convolve.__name__
        batch = _prepared(name, rank, input, weight)
        form = _form(name, rank, stride, 0 if isinstance(padding, str) else padding, dilation, groups)
        if isinstance(padding, str):
            batch, form = _padded_by_name(name, batch, weight, form, padding)
        result = apply(CONVOLUTION, _operands(batch, weight, bias), (form,))
        return result if input.ndim == rank + 2 else result.squeeze(0)

    def transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        output_padding: int | Sequence[int] = 0,
        groups: int = 1,
        dilation: int | Sequence[int] = 1,
    ) -> Tensor:
        name = transpose.__name__
        batch, form = _prepared(name, rank, input, weight), _form(name, rank, stride, padding, dilation, groups)
        extra = per_dimension(name, "output_padding", output_padding, rank)
        if any(not 0 <= own < max(pair) for own, *pair in zip(extra, form.stride, form.dilation)):
            raise RuntimeError(f"{name}: output padding {extra} must be smaller than either stride or dilation: {form}")
        size = tuple(
            (own - 1) * step - 2 * pad + reach + more
            for own, step, pad, reach, more in zip(
                batch.shape[2:], form.stride, form.padding, form.reach(weight.shape[2:]), extra
            )
        )
        if min(size) < 1:
            raise RuntimeError(f"{name}: the output size {list(size)} is too small; use less padding than {padding}")
        result = apply(TRANSPOSED, _operands(batch, weight, bias), (form, size))
        return result if input.ndim == rank + 2 else result.squeeze(0)

    convolve.__name__, transpose.__name__ = f"conv{rank}d", f"conv_transpose{rank}d"
    return tuple(public(method=False)(functional(function)) for function in (convolve, transpose))


conv1d, conv_transpose1d = _functions(1)
conv2d, conv_transpose2d = _functions(2)
conv3d, conv_transpose3d = _functions(3)
