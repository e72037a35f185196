"""Matrix products, and the functions that come down to one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from braidflow.core import dtypes, shapes
from braidflow.core.meta import TensorMeta
from braidflow.core.op import Op
from braidflow.ops.labels import broadcast_labels, equation, letters
from braidflow.ops.registration import attach, functional, public
from braidflow.tensor import Tensor, apply
from braidflow.tensor.autocast import call_in, lower_precision, own_precision
from braidflow.tensor.state import state


def _check_types(name: str, first: TensorMeta, *others: TensorMeta | None) -> None:
    for other in others:
        if other is not None and other.dtype is not first.dtype:
            raise RuntimeError(
                f"{name}: mat1 and mat2 must have the same dtype, but got {first.dtype} and {other.dtype}; "
                "convert one with .to()"
            )
    if first.dtype is dtypes.bool:
        raise NotImplementedError(f"{name} is not implemented for bool tensors; convert them with .float()")


def _mismatch(name: str, left: Sequence[int], right: Sequence[int]) -> RuntimeError:
    sizes = " and ".join("x".join(map(str, shape)) for shape in (left, right))
    return RuntimeError(f"{name}: mat1 and mat2 shapes cannot be multiplied ({sizes})")


def _infer(left: TensorMeta, right: TensorMeta) -> TensorMeta:
    if left.shape[-1] != right.shape[-2]:
        raise _mismatch("matmul", left.shape, right.shape)
    _check_types("matmul", left, right)
    return left.like((*shapes.broadcast("matmul", left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1]))


def _labels(left: TensorMeta, right: TensorMeta) -> str:
    inputs, result = broadcast_labels(left.like(left.shape[:-2]), right.like(right.shape[:-2])).split("->")
    first, second = inputs.split(",")
    return f"{first}MK,{second}KN->{result}MN"


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _infer_linear(input: TensorMeta, weight: TensorMeta, bias: TensorMeta | None) -> TensorMeta:
    if input.shape[-1] != weight.shape[1]:
        raise _mismatch("linear", (math.prod(input.shape[:-1]), input.shape[-1]), weight.shape[::-1])
    _check_types("linear", input, weight, bias)
    return input.like((*input.shape[:-1], weight.shape[0]))


def _linear_labels(input: TensorMeta, weight: TensorMeta, bias: TensorMeta | None) -> str:
    rows = letters(input.ndim - 1)
    return equation((input, weight, bias), (f"{rows}K", "NK", "N"), f"{rows}N")


def _over_rows(left: Tensor, right: Tensor) -> Tensor:
    """The sum of the outer products of corresponding rows."""
    if left.ndim > 2 and left.is_global:
        return apply(OUTER_SUM, (left, right))
    return apply(MATMUL, (_rows(left).t(), _rows(right)))


MATMUL: Op = Op(
    "matmul",
    ["left", "right"],
    infer=_infer,
    gradient=[
        lambda grad, right: apply(MATMUL, (grad, right.transpose(-1, -2))),
        lambda grad, left: apply(MATMUL, (left.transpose(-1, -2), grad)),
    ],
    labels=_labels,
    linear=[["left"], ["right"]],
    reference=np.matmul,
)
LINEAR: Op = Op(
    "linear",
    ["input", "weight", "bias"],
    infer=_infer_linear,
    gradient=[
        lambda grad, weight: apply(LINEAR, (grad, weight.t(), None)),
        lambda grad, input: _over_rows(grad, input),
        lambda grad: grad,
    ],
    labels=_linear_labels,
    linear=[["input", "bias"], ["weight", "bias"]],
    reference=lambda input, weight, bias: input @ weight.T + (0 if bias is None else bias),
)
# For global tensors, whose rows may be cut in ways that no single dimension of rows could be.
OUTER_SUM: Op = Op(
    "outer_sum",
    ["left", "right"],
    infer=lambda left, right: left.like((left.shape[-1], right.shape[-1])),
    gradient=[
        lambda grad, right: apply(LINEAR, (right, grad, None)),
        lambda grad, left: apply(LINEAR, (left, grad.t(), None)),
    ],
    labels=lambda left, right: "{0}M,{0}N->MN".format(letters(left.ndim - 1)),
    linear=[["left"], ["right"]],
    piece=lambda piece, left, right: _over_rows(left, right),
    reference=lambda left, right: np.tensordot(left, right, (range(left.ndim - 1), range(left.ndim - 1))),
)


def _require_ranks(name: str, *pairs: tuple[Tensor, int]) -> None:
    if any(tensor.ndim != rank for tensor, rank in pairs):
        wanted = " and ".join(f"{rank}-D" for _, rank in pairs)
        raise RuntimeError(f"{name}: expected {wanted} tensors, but got {[list(each.shape) for each, _ in pairs]}")


@public(out=True)
def matmul(input: Tensor, other: Tensor) -> Tensor:
    if state.autocast is not None:
        return call_in(state.autocast, matmul, input, other)
    if not input.ndim or not other.ndim:
        raise RuntimeError(
            f"matmul: both arguments must be at least 1-D, but they are {input.ndim}-D and {other.ndim}-D"
        )
    if other.ndim == 1:
        return dot(input, other) if input.ndim == 1 else matmul(input, other.unsqueeze(1)).squeeze(-1)
    if other.ndim == 2 and input.ndim != 2:
        # One tall product, whose weight gradient needs no sum over a batch.
        return apply(LINEAR, (input, other.t(), None))
    if input.ndim == 1:
        return apply(MATMUL, (input.unsqueeze(0), other)).squeeze(-2)
    return apply(MATMUL, (input, other))


attach("__matmul__", lambda self, other: matmul(self, other) if isinstance(other, Tensor) else NotImplemented)
attach("__rmatmul__", lambda self, other: matmul(other, self) if isinstance(other, Tensor) else NotImplemented)


@functional
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # As `lower_precision`, without the cost of a wrapper while autocast is off.
    if state.autocast is not None:
        return call_in(state.autocast, linear, input, weight, bias)
    if not input.ndim or weight.ndim not in (1, 2):
        raise RuntimeError(f"linear: cannot apply a weight of shape {list(weight.shape)} to shape {list(input.shape)}")
    if weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return apply(LINEAR, (input, weight, bias))
    product = matmul(input, weight.t())
    return product if bias is None else product + bias.expand(product.shape)


@functional
@own_precision
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    _require_ranks("bilinear", (weight, 3))
    if input1.shape[:-1] != input2.shape[:-1] or (input1.shape[-1], input2.shape[-1]) != weight.shape[1:]:
        found = [list(each.shape) for each in (input1, input2, weight)]
        raise RuntimeError(f"bilinear: expected shapes (*, a), (*, b) and (out, a, b), but got {found}")
    return linear((input1.unsqueeze(-1) * input2.unsqueeze(-2)).flatten(-2), weight.flatten(1), bias)


@public(out=True)
@lower_precision
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    _require_ranks("mm", (input, 2), (mat2, 2))
    return apply(MATMUL, (input, mat2))


@public(out=True)
@lower_precision
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    _require_ranks("bmm", (input, 3), (mat2, 3))
    if input.shape[0] != mat2.shape[0]:
        raise _mismatch("bmm", input.shape, mat2.shape)
    return apply(MATMUL, (input, mat2))


@public(out=True)
@own_precision
def mv(input: Tensor, vec: Tensor) -> Tensor:
    _require_ranks("mv", (input, 2), (vec, 1))
    return matmul(input, vec)


@public(out=True)
def vdot(input: Tensor, other: Tensor) -> Tensor:
    return dot(input.conj(), other)


@public(out=True)
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    _require_ranks("dot", (input, 1), (tensor, 1))
    if input.shape != tensor.shape:
        raise _mismatch("dot", input.shape, tensor.shape)
    _check_types("dot", input._layout.meta, tensor._layout.meta)
    wide = dtypes.arithmetic_type(input.dtype)
    return (input.to(wide) * tensor.to(wide)).sum().to(input.dtype)


@public(out=True, aliases=["ger"])
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    _require_ranks("outer", (input, 1), (vec2, 1))
    return input.unsqueeze(1) * vec2


@public(out=True)
def inner(input: Tensor, other: Tensor) -> Tensor:
    return tensordot(input, other, ([-1], [-1])) if input.ndim and other.ndim else input * other


@public(method=False, out=True)
def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    if isinstance(dims, int) and not 0 <= dims <= min(a.ndim, b.ndim):
        raise RuntimeError(f"tensordot: cannot contract {dims} dimensions of {list(a.shape)} and {list(b.shape)}")
    pair = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    summed = [[shapes.normalize_dim("tensordot", dim, each.ndim) for dim in own] for each, own in zip((a, b), pair)]
    for own, other in zip(*summed):
        # Against a size of one, a dimension is simply summed.
        if b.shape[other] == 1 != a.shape[own]:
            a = a.sum(own, True, dtype=a.dtype)
        elif a.shape[own] == 1 != b.shape[other]:
            b = b.sum(other, True, dtype=b.dtype)
    if [a.shape[dim] for dim in summed[0]] != [b.shape[dim] for dim in summed[1]]:
        raise RuntimeError(f"tensordot: dimensions {summed} of {list(a.shape)} and {list(b.shape)} do not match")
    kept = [[dim for dim in range(each.ndim) if dim not in own] for each, own in zip((a, b), summed)]
    rows, columns = ([each.shape[dim] for dim in own] for each, own in zip((a, b), kept))
    depth = math.prod(a.shape[dim] for dim in summed[0])
    left = a.permute(kept[0] + summed[0]).reshape(math.prod(rows), depth)
    right = b.permute(summed[1] + kept[1]).reshape(depth, math.prod(columns))
    return mm(left, right).view(rows + columns)


def _blend(name: str, input: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    _check_types(name, input._layout.meta, product._layout.meta)
    addend = input.expand(product.shape)
    product = product if alpha == 1 else product * alpha
    # With beta zero the input is ignored, NaNs and all.
    return product.add(addend.masked_fill(addend.isfinite().logical_not(), 0) if beta == 0 else addend, alpha=beta)


@public(out=True, inplace=True)
@lower_precision
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta == alpha == 1 and mat1.ndim == mat2.ndim == 2 and input.shape == mat2.shape[1:]:
        return apply(LINEAR, (mat1, mat2.t(), input))
    return _blend("addmm", input, mm(mat1, mat2), beta, alpha)


@public(out=True, inplace=True)
@own_precision
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _blend("addmv", input, mv(mat, vec), beta, alpha)


@public(out=True, inplace=True)
@lower_precision
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _blend("baddbmm", input, bmm(batch1, batch2), beta, alpha)


@public(out=True, inplace=True)
@lower_precision
def addbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    _require_ranks("addbmm", (batch1, 3), (batch2, 3))
    if (batch1.shape[0], batch1.shape[2]) != batch2.shape[:2]:
        raise _mismatch("addbmm", batch1.shape, batch2.shape)
    return _blend("addbmm", input, tensordot(batch1, batch2, ([0, 2], [0, 1])), beta, alpha)


@public(out=True, inplace=True)
def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = outer(vec1, vec2)
    common = dtypes.promote_types(input.dtype, product.dtype)
    if common is dtypes.bool:
        return (input.expand(product.shape) & bool(beta)) | (product & bool(alpha))
    if not common.is_differentiable and float in (type(beta), type(alpha)):
        raise RuntimeError(f"addr: for {common}, beta and alpha must be integers, but got {beta} and {alpha}")
    return _blend("addr", input.to(common), product.to(common), beta, alpha)
