"""Dropout of elements and of channels, and the Gumbel-softmax sample."""

from __future__ import annotations

from typing import Any

from braidflow.core import devices, dtypes
from braidflow.core.meta import TensorMeta
from braidflow.core.numbering import Numbering
from braidflow.core.op import Op
from braidflow.ops.generator import next_key
from braidflow.ops.labels import broadcast_labels
from braidflow.ops.registration import functional
from braidflow.tensor import Tensor, apply, apply_into
from braidflow.tensor.execution import elementwise_strides, execute
from braidflow.tensor.pieces import Piece

# The value that SELU approaches for very negative inputs, which alpha dropout gives to dropped elements.
_SELU_FLOOR = -1.7580993408473766


def _infer(input: TensorMeta, *numbers: Any) -> TensorMeta:
    if not input.dtype.is_floating_point:
        raise RuntimeError(f"dropout: expected a floating point tensor, but got {input.dtype}")
    return input


def _gradient(grad: Tensor, seed: int, counter: int, threshold: int, scale: float) -> Tensor:
    return apply(DROPOUT, (grad, seed, counter, threshold, scale), (None,))


def _drop_piece(piece: Piece, *arguments: Any) -> Tensor:
    whole = piece.outputs[0]
    return execute(DROPOUT, arguments[:-1], (Numbering.of(whole.shape, piece.box(whole)),))


# Drops an element whose random word is below the threshold. The gradient draws the mask again, so none is saved.
DROPOUT = Op(
    "dropout",
    ["input", "seed", "counter", "threshold", "scale"],
    ["numbering"],
    infer=_infer,
    strides=elementwise_strides,
    gradient=[_gradient, None, None, None, None],
    labels=broadcast_labels,
    linear=[["input"]],
    piece=_drop_piece,
)


def _is_active(input: Tensor, p: float, training: bool) -> bool:
    if not 0 <= p <= 1:
        raise (ValueError if p == p else RuntimeError)(f"dropout probability has to be between 0 and 1, but got {p}")
    return bool(training and p > 0 and input.numel())


def dropout_arguments(p: float, device: devices.device) -> tuple[int, int, int, float]:
    """A fresh seed and counter, the threshold, and the scale of what is kept."""
    return *next_key(None, device), round(p * 2**32), 1 / (1 - p) if p < 1 else 0.0


@functional
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not _is_active(input, p, training):
        return input
    inputs = (input, *dropout_arguments(float(p), input.device))
    return apply_into(DROPOUT, input, inputs, (None,)) if inplace else apply(DROPOUT, inputs, (None,))


def _channel_shape(input: Tensor, leading: int = 2) -> tuple[int, ...]:
    if input.ndim < leading:
        raise RuntimeError(f"dropout of channels needs at least 2 dimensions, but the shape is {list(input.shape)}")
    return (*input.shape[:leading], *[1] * (input.ndim - leading))


def _drop_channels(input: Tensor, p: float, training: bool, inplace: bool, batched: bool) -> Tensor:
    if not _is_active(input, p, training):
        return input
    factors = dropout(input.new_ones(_channel_shape(input, 2 if batched else 1)), p)
    return input.mul_(factors) if inplace else input * factors


@functional
def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if input.ndim not in (2, 3):
        raise RuntimeError(f"dropout1d: Expected 2D or 3D input, but the shape is {list(input.shape)}")
    return _drop_channels(input, p, training, inplace, input.ndim == 3)


@functional
def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """As in PyTorch, three dimensions mean a batch of sequences, and not one image."""
    return _drop_channels(input, p, training, inplace, True)


@functional
def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _drop_channels(input, p, training, inplace, input.ndim == 5)


def _alpha_drop(input: Tensor, p: float, shape: tuple[int, ...], inplace: bool) -> Tensor:
    """Moves dropped elements to SELU's floor, then restores a mean of zero and a variance of one."""
    scale = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5 if p < 1 else 0.0
    kept = input.new_empty(shape).bernoulli_(1 - p)
    factors, shifts = kept * scale, ((1 - p) - kept) * (scale * _SELU_FLOOR)
    return input.mul_(factors).add_(shifts) if inplace else input * factors + shifts


@functional
def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    return _alpha_drop(input, p, input.shape, inplace) if _is_active(input, p, training) else input


@functional
def feature_alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    return _alpha_drop(input, p, _channel_shape(input), inplace) if _is_active(input, p, training) else input


@functional
def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    """With `hard` the values are one-hot, and the gradient is the soft sample's. `eps` has no effect in PyTorch."""
    noise = logits.new_empty(logits.shape, dtype=dtypes.arithmetic_type(logits.dtype)).exponential_().log()
    soft = ((logits - noise) / tau).softmax(dim).to(logits.dtype)
    if not hard:
        return soft
    return soft.new_zeros(soft.shape).scatter_(dim, soft.argmax(dim, keepdim=True), 1.0) + (soft - soft.detach())
