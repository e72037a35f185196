"""Losses that ask for a margin between scores or distances."""

from __future__ import annotations

from collections.abc import Callable

from braidflow.core import dtypes
from braidflow.ops import functional_namespace as F
from braidflow.ops import namespace
from braidflow.ops.checks import within
from braidflow.ops.losses import chosen_reduction, reduced
from braidflow.ops.registration import functional
from braidflow.ops.vector_distances import pairwise_distance
from braidflow.tensor import Tensor
from braidflow.tensor.autocast import full_precision


def _check_ranks(name: str, *tensors: Tensor) -> None:
    if len({each.ndim for each in tensors}) > 1:
        raise RuntimeError(
            f"{name}: the inputs need one rank, but have shapes {[list(each.shape) for each in tensors]}"
        )


@functional
@full_precision
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    _check_ranks("margin_ranking_loss", input1, input2, target)
    losses = (margin - target * (input1 - input2)).clamp(min=0)
    return reduced(losses, chosen_reduction(size_average, reduce, reduction))


@functional
@full_precision
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    losses = namespace.where(target == -1, 0, input) + namespace.where(target == 1, 0, (margin - input).clamp(min=0))
    return reduced(losses, chosen_reduction(size_average, reduce, reduction))


@functional
@full_precision
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    if target.ndim > 1 or not input1.ndim == input2.ndim == target.ndim + 1:
        raise RuntimeError(
            "cosine_embedding_loss: expected inputs (N, D) with a target (N), or (D) with a scalar, but got "
            f"{list(input1.shape)}, {list(input2.shape)} and {list(target.shape)}"
        )
    first, second = (each.square().sum(-1) + 1e-12 for each in (input1, input2))
    cosine = (input1 * input2).sum(-1) / (first * second).sqrt()
    losses = namespace.where(target == 1, 1 - cosine, namespace.where(target == -1, (cosine - margin).clamp(min=0), 0))
    return reduced(losses, chosen_reduction(size_average, reduce, reduction))


@functional
@full_precision
def soft_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    losses = -F.logsigmoid(input * target.expand(input.shape))
    return reduced(losses, chosen_reduction(size_average, reduce, reduction)).to(input.dtype)


@functional
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    losses = (target - 1) * F.logsigmoid(-input) - target * F.logsigmoid(input)
    losses = losses if weight is None else losses * weight
    return reduced(losses.mean(-1), chosen_reduction(size_average, reduce, reduction))


@functional
@full_precision
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    if p not in (1, 2):
        raise ValueError(f"multi_margin_loss: p must be 1 or 2, but got {p}")
    input = input if input.ndim else input.unsqueeze(0)
    fits = input.ndim in (1, 2) and target.ndim < 2 and target.numel() == input.shape[:-1].numel()
    if not fits or not input.shape[-1] or (weight is not None and weight.shape != input.shape[-1:]):
        raise RuntimeError(
            "multi_margin_loss: expected scores (N, C) or (C), a label for each row and a weight for each class, but "
            f"got {list(input.shape)}, {list(target.shape)} and {None if weight is None else list(weight.shape)}"
        )
    labels = target.reshape(*input.shape[:-1], 1)
    losses = (margin - input.gather(-1, labels) + input).relu().pow(p).scatter(-1, labels, 0).mean(-1)
    losses = losses.reshape(target.shape) if weight is None else losses * weight[target]
    return reduced(losses, chosen_reduction(size_average, reduce, reduction))


@functional
@full_precision
def multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    """Each row of `target` lists classes, up to its first -1."""
    if input.ndim > 2 or 0 in input.shape[-1:] or target.dtype is not dtypes.int64:
        raise RuntimeError(
            "multilabel_margin_loss: expected scores (N, C) or (C) and int64 targets, but got "
            f"{list(input.shape)} and {target.dtype}"
        )
    scores, labels = (each if each.ndim else each.unsqueeze(0) for each in (input, target))
    if scores.shape != labels.shape:
        raise RuntimeError(f"multilabel_margin_loss: the target {list(target.shape)} must match {list(input.shape)}")
    classes = scores.shape[-1]
    labels = within(labels, -1, classes - 1, f"multilabel_margin_loss: targets must be from -1 to {classes - 1}")
    unlisted, labels = (labels < 0).cumsum(-1) > 0, labels.clamp(min=0)
    is_target = namespace.zeros_like(labels).scatter_add(-1, labels, (~unlisted).long()) > 0
    hinges = 1 - scores.gather(-1, labels).unsqueeze(-1) + scores.unsqueeze(-2)
    hinges = hinges.where((hinges > 0) & ~(unlisted.unsqueeze(-1) | is_target.unsqueeze(-2)), 0)
    return reduced(hinges.sum((-2, -1)) / classes, chosen_reduction(size_average, reduce, reduction))


@functional
def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    if margin <= 0:
        raise ValueError(f"triplet_margin_loss: margin must be greater than 0, but got {margin}")
    _check_ranks("triplet_margin_loss", anchor, positive, negative)
    distance = distance_function or pairwise_distance
    far = distance(anchor, negative).minimum(distance(positive, negative)) if swap else distance(anchor, negative)
    return reduced((margin + distance(anchor, positive) - far).clamp(min=0), reduction)


@functional
@full_precision
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    return triplet_margin_with_distance_loss(
        anchor,
        positive,
        negative,
        distance_function=lambda first, second: pairwise_distance(first, second, p, eps),
        margin=margin,
        swap=swap,
        reduction=chosen_reduction(size_average, reduce, reduction),
    )
