"""Triangles and diagonals."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np

from braidflow.core import dtypes
from braidflow.core.devices import CPU
from braidflow.core.meta import TensorMeta
from braidflow.core.op import Op
from braidflow.core.placement import Distribution
from braidflow.core.shapes import normalize_dim
from braidflow.ops.creation import ones
from braidflow.ops.exchange import tensor
from braidflow.ops.joining import cat
from braidflow.ops.labels import letters
from braidflow.ops.padding import pad
from braidflow.ops.registration import method, public
from braidflow.ops.reshaping import atleast_2d
from braidflow.tensor import Tensor, apply
from braidflow.tensor.autocast import full_precision


def _infer(input: TensorMeta, diagonal: TensorMeta, upper: bool) -> TensorMeta:
    if input.ndim < 2:
        raise RuntimeError(f"{'triu' if upper else 'tril'} needs at least 2 dimensions, but got {list(input.shape)}")
    return input


TRIANGLE: Op = Op(
    "triangle",
    ["input", "diagonal"],
    ["upper"],
    infer=_infer,
    gradient=[lambda grad, diagonal, upper: apply(TRIANGLE, (grad, diagonal), (upper,)), None],
    labels=lambda input, diagonal, upper: "{0}__,->{0}__".format(letters(input.ndim - 2)),
    linear=[["input"]],
    reference=lambda input, diagonal, upper: (np.triu if upper else np.tril)(input, diagonal),
)


@public(out=True, inplace=True)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    return apply(TRIANGLE, (input, operator.index(diagonal)), (False,))


@public(out=True, inplace=True)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    return apply(TRIANGLE, (input, operator.index(diagonal)), (True,))


def _marked(mask: Tensor, dtype: dtypes.dtype, device: Any) -> Tensor:
    places = mask.nonzero().t()
    return (
        tensor(places.numpy(), dtype=dtype, device=device)
        if isinstance(device, Distribution)
        else places.to(device, dtype)
    )


@public(method=False)
def tril_indices(
    row: int, col: int, offset: int = 0, *, dtype: dtypes.dtype = dtypes.int64, device: Any = None
) -> Tensor:
    return _marked(tril(ones(row, col, dtype=dtypes.bool, device=CPU), offset), dtype, device)


@public(method=False)
def triu_indices(
    row: int, col: int, offset: int = 0, *, dtype: dtypes.dtype = dtypes.int64, device: Any = None
) -> Tensor:
    return _marked(triu(ones(row, col, dtype=dtypes.bool, device=CPU), offset), dtype, device)


@public
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    side = input.size(-1) + abs(offset)
    shape = list(input.shape[:-1])
    for dim in sorted(normalize_dim("diag_embed", each, input.ndim + 1) for each in (dim1, dim2)):
        shape.insert(dim, side)
    result = input.new_zeros(shape)
    result.diagonal(offset, dim1, dim2).copy_(input)
    return result


@public(out=True)
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    if input.ndim not in (1, 2):
        raise RuntimeError(f"diag: expected a vector or a matrix, but the shape is {list(input.shape)}")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


@public
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    return diag_embed(input.reshape(-1), offset)


@public
@full_precision
def trace(input: Tensor) -> Tensor:
    if input.ndim != 2:
        raise RuntimeError(f"trace: expected a matrix, but the shape is {list(input.shape)}")
    return input.diagonal().sum()


@method
def fill_diagonal_(self: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    """With `wrap`, a tall matrix's diagonal starts again after skipping a row."""
    if self.ndim < 2 or (self.ndim > 2 and len(set(self.shape)) > 1):
        raise RuntimeError(f"fill_diagonal_: expected a matrix or equal sizes, but the shape is {list(self.shape)}")
    for start in range(0, self.shape[0], self.shape[1] + 1) if wrap else [0]:
        diagonal = self[start:]
        while diagonal.ndim > 1:
            diagonal = diagonal.diagonal()
        diagonal.fill_(fill_value)
    return self


@public(method=False)
def block_diag(*tensors: Tensor) -> Tensor:
    if any(each.ndim > 2 for each in tensors):
        raise RuntimeError(f"block_diag: expected at most matrices, but got {[list(each.shape) for each in tensors]}")
    if not tensors:
        return ones(1, 0)
    blocks = atleast_2d(tensors)
    width, rows = sum(block.shape[1] for block in blocks), []
    for block, start in zip(blocks, itertools.accumulate((each.shape[1] for each in blocks), initial=0)):
        rows.append(pad(block, (start, width - start - block.shape[1])))
    return cat(rows)
