"""Normalizations whose statistics come from one sample alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from braidflow.core import dtypes, shapes, strides
from braidflow.core.meta import Layout, TensorMeta
from braidflow.core.op import REGISTRY, Op
from braidflow.core.shapes import Shape
from braidflow.ops import functional_namespace as F
from braidflow.ops import namespace
from braidflow.ops.labels import equation, letters
from braidflow.ops.reductions import require_floating, widened
from braidflow.ops.registration import functional, public
from braidflow.tensor import Tensor, apply
from braidflow.tensor.execution import execute
from braidflow.tensor.pieces import Piece

# The input is seen in `shape` and standardized over `dims`; the weight and the bias are seen in `parameter_shape`.
_FRAME = ["shape", "parameter_shape", "dims"]


def _standardized(input: Tensor, eps: float, shape: Shape, dims: Shape, centred: bool) -> tuple[Tensor, Tensor]:
    """The input with a mean square of one, about its mean if `centred`, and the factor that gave it that."""
    values = widened(input).reshape(shape)
    values = values - values.mean(dims, True) if centred else values
    scale = (values.square().mean(dims, True) + eps).rsqrt()
    return values * scale, scale


def _forward(
    centred: bool, input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *frame: Shape
) -> Tensor:
    shape, parameter_shape, dims = frame
    result = _standardized(input, eps, shape, dims, centred)[0]
    if weight is not None:
        result = result * weight.reshape(parameter_shape)
    if bias is not None:
        result = result + bias.reshape(parameter_shape)
    return result.reshape(input.shape).to(input.dtype)


def _backward(
    centred: bool, incoming: Tensor, input: Tensor, weight: Tensor | None, eps: float, *frame: Shape
) -> tuple[Tensor, ...]:
    shape, parameter_shape, dims = frame
    standard, scale = _standardized(input, eps, shape, dims, centred)
    grad = widened(incoming).reshape(shape)
    inner = grad if weight is None else grad * weight.reshape(parameter_shape)
    mean = inner.mean(dims, True) if centred else 0
    of_input = (inner - mean - standard * (inner * standard).mean(dims, True)) * scale
    of_parameters = (each.sum_to_size(parameter_shape) for each in (grad * standard, grad))
    return of_input.reshape(input.shape).to(input.dtype), *of_parameters


def _infer_backward(incoming: TensorMeta, input: TensorMeta, *rest: Any) -> tuple[TensorMeta, ...]:
    parameter = input.like(rest[-2], dtypes.arithmetic_type(input.dtype))
    return input, parameter, parameter


def _samples(input: TensorMeta | Tensor, shape: Shape, dims: Shape) -> int:
    """How many leading dimensions count samples. Groups, which make the frame longer, are not among them."""
    return dims[0] - (len(shape) - input.ndim)


def _term(input: TensorMeta, shape: Shape, parameter_shape: Shape, dims: Shape) -> str:
    return letters(_samples(input, shape, dims)).ljust(input.ndim, "_")


def _pinned(parameter: TensorMeta | None) -> str:
    return "_" * (parameter.ndim if parameter else 0)


def _labels(input: TensorMeta, weight: Any, bias: Any, eps: TensorMeta, *frame: Shape) -> str:
    term = _term(input, *frame)
    return equation((input, weight, bias, eps), (term, _pinned(weight), _pinned(bias)), term)


def _backward_labels(incoming: TensorMeta, input: TensorMeta, weight: Any, eps: TensorMeta, *frame: Shape) -> str:
    term = _term(input, *frame)
    return equation((incoming, input, weight, eps), (term, term, _pinned(weight)), f"{term},{'_' * len(frame[1])}")


def _on_piece(name: str, piece: Piece, first: Tensor, *arguments: Any) -> Any:
    *others, shape, parameter_shape, dims = arguments
    count = _samples(first, shape, dims)
    return execute(REGISTRY[name], (first, *others), ((*first.shape[:count], *shape[count:]), parameter_shape, dims))


def _record(name: str, keeps_format: bool, centred: bool = True) -> Op:
    backward = Op(
        f"{name}_backward",
        ["incoming", "input", "weight", "eps"],
        _FRAME,
        infer=_infer_backward,
        labels=_backward_labels,
        linear=[["incoming"]],
        piece=functools.partial(_on_piece, f"{name}_backward"),
        decomposition=functools.partial(_backward, centred),
    )

    def infer(input: TensorMeta, weight: TensorMeta | None, bias: TensorMeta | None, *rest: Any) -> TensorMeta:
        require_floating(name, input.dtype, NotImplementedError)
        for each in filter(None, (weight, bias)):
            if each.dtype not in (input.dtype, dtypes.arithmetic_type(input.dtype)):
                raise RuntimeError(f"{name}: the parameters are {each.dtype}, but the input is {input.dtype}")
        return input

    def output_strides(result: TensorMeta, input: Layout, *rest: Any) -> Shape:
        follows = keeps_format and strides.looks_channels_last(result.shape, input.strides)
        return strides.dense(result.shape, strides.channels_last_order(result.ndim) if follows else None)

    def gradient(
        grad: Tensor,
        input: Tensor,
        weight: Tensor | None,
        weight_meta: TensorMeta | None,
        bias_meta: TensorMeta | None,
        eps: float,
        shape: Shape,
        parameter_shape: Shape,
        dims: Shape,
    ) -> list[Tensor | None]:
        of_input, *others = apply(backward, (grad, input, weight, eps), (shape, parameter_shape, dims))
        return [
            of_input,
            *(each.view(meta.shape) if meta else None for each, meta in zip(others, (weight_meta, bias_meta))),
            None,
        ]

    return Op(
        name,
        ["input", "weight", "bias", "eps"],
        _FRAME,
        infer=infer,
        strides=output_strides,
        gradient=gradient,
        labels=_labels,
        piece=functools.partial(_on_piece, name),
        decomposition=functools.partial(_forward, centred),
    )


LAYER_NORM, GROUP_NORM = _record("layer_norm", False), _record("group_norm", True)
RMS_NORM = _record("rms_norm", True, centred=False)


def _check_parameters(name: str, shape: Shape, *parameters: Tensor | None) -> None:
    for each in parameters:
        if each is not None and each.shape != shape:
            raise RuntimeError(f"{name}: Expected weight and bias of shape {list(shape)}, but got {list(each.shape)}")


def _last_dims(name: str, input: Tensor, normalized_shape: Sequence[int], *parameters: Tensor | None) -> Shape:
    shape = shapes.integers(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise RuntimeError(
            f"{name}: Given normalized_shape={list(shape)}, expected an input that ends in those sizes, one at least, "
            f"but got input of size {list(input.shape)}"
        )
    _check_parameters(name, shape, *parameters)
    return tuple(range(input.ndim - len(shape), input.ndim))


@functional
@public(method=False)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    dims, shape = _last_dims("layer_norm", input, normalized_shape, weight, bias), tuple(input.shape)
    return apply(LAYER_NORM, (input, weight, bias, float(eps)), (shape, (1,) * dims[0] + shape[dims[0] :], dims))


@functional
@public(method=False)
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    if input.ndim < 2 or num_groups < 1 or input.shape[1] % num_groups:
        raise RuntimeError(
            f"group_norm: Expected an input (N, C, ...) with C divisible by {num_groups=}, but got {list(input.shape)}"
        )
    batch, channels, *spatial = input.shape
    if batch * channels * math.prod(spatial) == num_groups:
        raise ValueError(f"group_norm: Expected more than 1 value per group, but got input size {list(input.shape)}")
    _check_parameters("group_norm", (channels,), weight, bias)
    split = (num_groups, channels // num_groups)
    frame = ((batch, *split, *spatial), (1, *split, *(1 for _ in spatial)), tuple(range(2, input.ndim + 1)))
    return apply(GROUP_NORM, (input, weight, bias, float(eps)), frame)


@functional
@public(method=False)
def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    dims, shape = _last_dims("rms_norm", input, normalized_shape, weight), tuple(input.shape)
    element = dtypes.arithmetic_type(require_floating("rms_norm", input.dtype, NotImplementedError))
    eps = namespace.finfo(element).eps if eps is None else float(eps)
    weight = weight if weight is None or weight.dtype is input.dtype else weight.to(element)
    return apply(RMS_NORM, (input, weight, None, eps), (shape, (1,) * dims[0] + shape[dims[0] :], dims))


@functional
def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """Divides each element by a power of the mean square of `size` neighbouring channels."""
    if input.ndim < 3:
        raise ValueError(f"local_response_norm: Expected an input (N, C, ...), but got {list(input.shape)}")
    if size < 1:
        raise RuntimeError(f"local_response_norm: size must be positive, but got {size}")
    squares = F.pad(widened(input).square(), (0, 0) * (input.ndim - 2) + (size // 2, (size - 1) // 2))
    first, *others = (squares.narrow(1, start, input.shape[1]) for start in range(size))
    return (input / (sum(others, first) * (alpha / size) + k).pow(beta)).to(input.dtype)
