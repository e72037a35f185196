"""Folds a batch normalization into the layer before it, for inference."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

from braidflow.nn.modules.module import Module
from braidflow.nn.parameter import Parameter
from braidflow.tensor import Tensor
from braidflow.tensor.grad_mode import no_grad

Layer = TypeVar("Layer", bound=Module)


@no_grad()
def fuse_conv_bn_weights(
    conv_w: Tensor,
    conv_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor | None,
    bn_b: Tensor | None,
    transpose: bool = False,
) -> tuple[Parameter, Parameter]:
    """The weight and bias of the folded layer. `transpose` is for a transposed convolution's weight."""
    scale = (bn_rv + bn_eps).rsqrt() * (1 if bn_w is None else bn_w)
    bias = ((0 if conv_b is None else conv_b) - bn_rm) * scale + (0 if bn_b is None else bn_b)
    # A transposed weight is (groups * inputs of a group, outputs of a group, *kernel).
    outputs = conv_w.shape[1 if transpose else 0]
    groups = scale.numel() // outputs if transpose else 1
    factors = scale.view(groups, 1, outputs, 1) if transpose else scale.view(outputs, 1, 1, 1)
    blocks = conv_w.reshape(len(factors), len(conv_w) // len(factors), conv_w.shape[1], -1)
    weight = (blocks * factors).reshape(conv_w.shape)
    return (
        Parameter(weight.to(conv_w.dtype), conv_w.requires_grad),
        Parameter(bias.to((conv_w if conv_b is None else conv_b).dtype), conv_b is not None and conv_b.requires_grad),
    )


def fuse_conv_bn_eval(conv: Layer, bn: Module, transpose: bool = False) -> Layer:
    """A new layer that computes `bn(conv(x))`."""
    if conv.training or bn.training:
        raise AssertionError("fusion is only valid in evaluation mode; call eval() on both layers first")
    if bn.running_mean is None or bn.running_var is None:
        raise AssertionError("fusion needs running statistics, but the normalization has track_running_stats=False")
    fused: Any = copy.deepcopy(conv)
    fused.weight, fused.bias = fuse_conv_bn_weights(
        conv.weight, conv.bias, bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias, transpose
    )
    return fused


def fuse_linear_bn_eval(linear: Layer, bn: Module) -> Layer:
    """A new layer that computes `bn(linear(x))` for x of shape (N, in_features)."""
    return fuse_conv_bn_eval(linear, bn)
