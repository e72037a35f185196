"""Batch and instance normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from braidflow.core import dtypes, strides
from braidflow.core.meta import Layout, TensorMeta
from braidflow.core.op import Op, Rule
from braidflow.core.shapes import Shape
from braidflow.ops import batch_norm_stages as stages
from braidflow.ops.batch_norm_stages import along_channels, checked_statistic, other_dims, track
from braidflow.ops.labels import is_split, letters
from braidflow.ops.reductions import widened
from braidflow.ops.registration import functional
from braidflow.ops.spreading import settled
from braidflow.tensor import Tensor, apply
from braidflow.tensor.state import state


def _strides(result: TensorMeta, input: Layout, *rest: Any) -> Shape:
    last = not input.contiguous and strides.looks_channels_last(result.shape, input.strides)
    return strides.dense(result.shape, strides.channels_last_order(result.ndim) if last else None)


def _affine(normalized: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = normalized if weight is None else normalized * along_channels(weight, normalized)
    return scaled if bias is None else scaled + along_channels(bias, normalized)


def _moments(input: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    mean = settled(widened(input).mean(other_dims(input)))
    centered = input - along_channels(mean, input)
    variance = settled((centered * centered).mean(other_dims(input)))
    return mean, (variance + eps).rsqrt(), variance


def _training(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, ...]:
    mean, inverse_deviation, variance = _moments(input, eps)
    result = _affine((input - along_channels(mean, input)) * along_channels(inverse_deviation, input), weight, bias)
    count = input.numel() // input.shape[1]
    return result.to(input.dtype), mean, inverse_deviation, variance * count / (count - 1)


def _inference(
    input: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    inverse_deviation = (widened(variance) + eps).rsqrt()
    normalized = (widened(input) - along_channels(mean, input)) * along_channels(inverse_deviation, input)
    return _affine(normalized, weight, bias).to(input.dtype)


def _backward(
    incoming: Tensor, input: Tensor, weight: Tensor | None, mean: Tensor, inverse_deviation: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    normalized = (input - along_channels(mean, input)) * along_channels(inverse_deviation, input)
    weight_grad, bias_grad = (incoming * normalized).sum(other_dims(input)), widened(incoming).sum(other_dims(input))
    explained = _affine(normalized, weight_grad, bias_grad) / (input.numel() // input.shape[1])
    input_grad = _affine((incoming - explained) * along_channels(inverse_deviation, input), weight, None)
    return input_grad.to(input.dtype), weight_grad, bias_grad


def _training_gradient(
    grad: Tensor, input: Tensor, weight: Tensor | None, eps: float, statistics: Sequence[Tensor]
) -> tuple[Any, ...]:
    # For a second derivative, the statistics need their own history.
    mean, inverse_deviation, _ = _moments(input, eps) if state.grad_enabled else statistics
    return (*apply(BACKWARD, (grad, input, weight, mean, inverse_deviation)), None)


def _scaled(grad: Tensor, variance: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    scale = (widened(variance) + eps).rsqrt()
    return grad * along_channels(scale if weight is None else scale * weight, grad)


def _labels(results: int) -> Any:
    """An op that has statistics among its results needs all of a channel."""

    def labels(*arguments: TensorMeta | None) -> str:
        assert arguments[0] is not None
        rank = arguments[0].ndim
        image = "_c".ljust(rank, "_") if results else "Nc" + letters(rank - 2, 3)
        terms = ["" if each.is_number else "c" if each.ndim == 1 else image for each in arguments if each is not None]
        return f"{','.join(terms)}->{','.join([image] + ['c'] * results)}"

    return labels


def _shares_channels(input: TensorMeta) -> bool:
    return is_split(input, other_dims(input))


def _spread_training(input: TensorMeta, *rest: Any) -> Rule | None:
    if not _shares_channels(input):
        return None
    return _training if input.dtype is dtypes.float64 else stages.training


# Its results: the output, the mean, the inverse standard deviation, and the unbiased variance.
TRAINING = Op(
    "batch_norm",
    ["input", "weight", "bias", "eps"],
    infer=lambda input, weight, bias, eps: [input, *[checked_statistic(input, weight=weight, bias=bias)] * 3],
    strides=_strides,
    gradient=_training_gradient,
    differentiable_outputs=1,
    labels=_labels(3),
    spread=_spread_training,
    decomposition=_training,
    stages=stages.training,
)
BACKWARD = Op(
    "batch_norm_backward",
    ["incoming", "input", "weight", "mean", "inverse_deviation"],
    infer=lambda incoming, input, weight, mean, inverse_deviation: [input, mean, mean],
    strides=lambda result, incoming, input, *rest: _strides(result, input),
    labels=_labels(2),
    linear=[["incoming"]],
    spread=lambda incoming, input, *rest: stages.backward if _shares_channels(input) else None,
    decomposition=_backward,
    stages=stages.backward,
)


def _infer_inference(input: TensorMeta, *others: Any) -> TensorMeta:
    checked_statistic(input, **dict(zip(("running_mean", "running_var", "weight", "bias"), others)))
    return input


INFERENCE = Op(
    "batch_norm_inference",
    ["input", "mean", "variance", "weight", "bias", "eps"],
    infer=_infer_inference,
    strides=_strides,
    gradient=[
        _scaled,
        None,
        None,
        lambda grad, input, mean, variance, eps: (grad * _inference(input, mean, variance, None, None, eps)).sum(
            other_dims(grad)
        ),
        lambda grad: grad.sum(other_dims(grad)),
        None,
    ],
    labels=_labels(0),
    decomposition=_inference,
    stages=stages.inference,
)


@functional
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    meta = input._layout.meta
    if meta.shape == (0,):
        return input.clone()
    if meta.ndim < 2:
        raise IndexError(f"batch_norm: the input needs a batch and a channel dimension, but it is {list(meta.shape)}")
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"batch_norm: eps must be positive, but got {eps}")
    if not training:
        if running_mean is None or running_var is None:
            raise RuntimeError("batch_norm: running_mean and running_var must be defined in evaluation mode")
        if state.grad_enabled and (running_mean.requires_grad or running_var.requires_grad):
            raise RuntimeError("batch_norm is not differentiable with respect to its running statistics; detach them")
        return apply(INFERENCE, (input, running_mean, running_var, weight, bias, eps))
    if meta.numel <= meta.shape[1]:
        if meta.shape[0] * math.prod(meta.shape[2:]) == 1:
            raise ValueError(f"Expected more than 1 value per channel when training, got input size {meta.shape}")
        return _affine(input.clone(), weight, bias).to(meta.dtype)
    result, mean, _, variance = apply(TRAINING, (input, weight, bias, eps))
    for name, average in (("running_mean", running_mean), ("running_var", running_var)):
        if average is not None and average._layout.meta is not mean._layout.meta:
            checked_statistic(meta, **{name: average._layout.meta})
    track(running_mean, mean, momentum)
    track(running_var, variance, momentum)
    return result


@functional
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps).contiguous()
    if math.prod(input.shape[2:]) == 1:
        raise ValueError(f"Expected more than 1 spatial element when training, got input size {input.shape}")
    vectors = {"running_mean": running_mean, "running_var": running_var, "weight": weight, "bias": bias}
    checked_statistic(
        input._layout.meta, **{name: each._layout.meta for name, each in vectors.items() if each is not None}
    )
    if not input.numel():
        return _affine(input.clone(), weight, bias).to(input.dtype)
    # Each image's channels become channels of one batch.
    images, channels = input.shape[:2]
    weight, bias = (None if each is None else each.expand(images, channels).reshape(-1) for each in (weight, bias))
    result, mean, _, variance = apply(TRAINING, (input.reshape(1, images * channels, -1), weight, bias, eps))
    for average, value in ((running_mean, mean), (running_var, variance)):
        if average is not None:
            track(average, value.view(images, channels).mean(0), momentum)
    return result.view(input.shape)
