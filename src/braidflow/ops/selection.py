"""The primitives behind all indexing by tensors: reading a selection of elements, and writing one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from braidflow.core import dtypes, strides
from braidflow.core.addressing import Addressing
from braidflow.core.meta import Layout, TensorMeta, preserved_layout
from braidflow.core.op import REGISTRY, Op
from braidflow.core.shapes import MOST_DIMENSIONS, Shape
from braidflow.ops.copying import check_representable
from braidflow.ops.labels import is_split, letters
from braidflow.ops.spreading import along
from braidflow.tensor import Tensor, apply
from braidflow.tensor.dispatch import is_recording
from braidflow.tensor.execution import execute
from braidflow.tensor.pieces import Piece
from braidflow.tensor.transfers import nothing

INDEX_TYPES = (dtypes.int64, dtypes.int32)
_UFUNCS = {"sum": np.add, "prod": np.multiply, "amax": np.maximum, "amin": np.minimum}


def _selection(input: TensorMeta, indices: Sequence[TensorMeta], addressing: Addressing) -> Shape:
    for index in indices:
        if index.is_number:
            raise TypeError(f"{addressing.name}: the index must be a Tensor, not a number")
        if index.dtype not in INDEX_TYPES and index.numel:
            raise RuntimeError(f"{addressing.name}: Expected dtype int32 or int64 for index, but got {index.dtype}")
    return addressing.selection(input.shape, [index.shape for index in indices])


def _numpy_key(shape: Shape, indices: Sequence[np.ndarray], addressing: Addressing) -> tuple[np.ndarray, ...]:
    """An index array for every dimension, which leaves NumPy no choice of placement."""
    selection = addressing.selection(shape, [index.shape for index in indices])
    walked = addressing.walked_strides(range(1, len(shape) + 1), len(selection))
    key = {dim - 1: grid for dim, grid in zip(walked, np.indices(selection, sparse=True)) if dim}
    for dim, index in zip(addressing.dims, indices):
        key[dim] = index.reshape(addressing.aligned(index.shape, len(shape), 1))
    return tuple(key[dim] for dim in range(len(shape)))


def infer_read(input: TensorMeta, *arguments: Any) -> TensorMeta:
    return input.like(_selection(input, arguments[:-1], arguments[-1]))


def _read_strides(result: TensorMeta, input: Layout, *arguments: Any) -> Shape | None:
    *indices, addressing = arguments
    if not addressing.keeps_order:
        return None
    shape, rank = tuple(result.shape), input.meta.ndim
    operands = [(shape, addressing.walked_strides(input.strides, result.ndim))]
    for index in indices:
        own = addressing.aligned(index.meta.shape, rank, 1)
        own = (1,) * (len(shape) - len(own)) + own
        operands.append((own, strides.for_view(tuple(index.meta.shape), index.strides, own) or ()))
    return strides.for_elementwise(shape, operands)


def _terms(input: TensorMeta, indices: Sequence[TensorMeta], addressing: Addressing) -> tuple[list[str], str]:
    """The labels of the input and of each index, and those of the selection. Indexed dimensions are pinned."""
    shape = _selection(input, indices, addressing)
    result = letters(len(shape))
    walked = addressing.walked_strides(range(1, input.ndim + 1), len(shape))
    # Where only part of an input dimension is walked, pieces of the input and of the result would not line up.
    pieces = zip(walked, result, shape)
    result = "".join("_" if dim and input.shape[dim - 1] != size else label for dim, label, size in pieces)
    by_dim = {dim - 1: label for dim, label in zip(walked, result) if dim}
    terms = ["".join(by_dim.get(dim, "_") for dim in range(input.ndim))]
    for index in indices:
        first = len(shape) - len(addressing.aligned(index.shape, input.ndim, 1))
        terms.append("".join("_" if size == 1 else label for size, label in zip(index.shape, result[first:])))
    return terms, result


def _with_rows(term: str, addressing: Addressing) -> str:
    """Labels the indexed dimensions too."""
    return "".join(
        letters(1, MOST_DIMENSIONS + dim) if dim in addressing.dims else label for dim, label in enumerate(term)
    )


def read_labels(input: TensorMeta, *arguments: Any) -> str:
    """The indices can be cut anywhere. Ranks that share an indexed dimension each give what they have of it."""
    (own, *terms), result = _terms(input, arguments[:-1], arguments[-1])
    return f"{','.join([_with_rows(own, arguments[-1]), *terms])}->{result}"


def _own_places(piece: Piece, indices: Sequence[Tensor], addressing: Addressing) -> tuple[list[Tensor], Tensor]:
    """Where the indices lead in this rank's piece, and a mask of the selection where they lead elsewhere."""
    whole: Any = piece.inputs[0]
    places, masks = [], []
    for dim, index in zip(addressing.dims, indices):
        size, (start, stop) = whole.shape[dim], piece.box(whole)[dim]
        # Reading zeros checks the index against the whole size, on every rank.
        zeros = index.new_zeros((), dtype=dtypes.int64).expand(*[1] * dim, size)
        index = index.long() + read(zeros, [index], addressing._replace(dims=(dim,), position=0)).reshape(index.shape)
        own = (index % size if addressing.wraps and size else index) - start
        outside = (own < 0) | (own >= stop - start)
        places.append(own.masked_fill(outside, 0))
        masks.append(outside.reshape(addressing.aligned(index.shape, whole.ndim, 1)))
    return places, functools.reduce(operator.or_, masks)


def _shares_rows(piece: Piece, addressing: Addressing) -> bool:
    return is_split(piece.inputs[0], addressing.dims)


def read_piece(op: Op, piece: Piece, input: Tensor, *arguments: Any) -> Tensor:
    """The op's first attribute is its addressing."""
    indices, attributes = arguments[: -len(op.attributes)], arguments[-len(op.attributes) :]
    addressing = attributes[0]
    if not _shares_rows(piece, addressing):
        return execute(op, (input, *indices), attributes)
    places, absent = _own_places(piece, indices, addressing)
    if not input.numel():
        input = input.new_zeros([1 if dim in addressing.dims else size for dim, size in enumerate(input.shape)])
    return execute(op, (input, *places), attributes).masked_fill(absent, nothing(input.dtype))


def _read_gradient(
    grad: Tensor, input_meta: TensorMeta, indices: Sequence[Tensor], addressing: Addressing
) -> list[Tensor | None]:
    return [summed(input_meta, grad, indices, addressing), *[None] * len(indices)]


def _reader(name: str) -> Op:
    return Op(
        name,
        ["input", "*indices"],
        ["addressing"],
        infer=infer_read,
        strides=_read_strides,
        gradient=_read_gradient,
        labels=read_labels,
        linear=[["input"]],
        piece=lambda *arguments: read_piece(REGISTRY[name], *arguments),
        reference=lambda input, *arguments: input[_numpy_key(input.shape, arguments[:-1], arguments[-1])],
    )


# One operation, under the names by which users know it in profiles and as `grad_fn`.
INDEX, INDEX_SELECT, GATHER = map(_reader, ("index", "index_select", "gather"))


def read(input: Tensor, indices: Sequence[Tensor], addressing: Addressing, op: Op = INDEX) -> Tensor:
    return apply(op, (input, *indices), (addressing,))


def _infer_write(input: TensorMeta, values: TensorMeta, *arguments: Any) -> TensorMeta:
    *indices, addressing, _ = arguments
    shape = _selection(input, indices, addressing)
    if not values.is_number and values.dtype is not input.dtype:
        raise RuntimeError(
            f"{addressing.name}: the source and destination dtypes must match, but got {input.dtype} for the "
            f"destination and {values.dtype} for the source; convert one with .to()"
        )
    if values.ndim > len(shape) or any(own not in (1, size) for own, size in zip(values.shape[::-1], shape[::-1])):
        raise RuntimeError(
            f"{addressing.name}: shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to "
            f"indexing result of shape {list(shape)}"
        )
    return input


def _infer_in_place(*arguments: Any) -> list[TensorMeta]:
    _infer_write(*arguments)
    return []


def _write_reference(input: np.ndarray, values: Any, *arguments: Any) -> np.ndarray:
    *indices, addressing, action = arguments
    result, key = input.copy(), _numpy_key(input.shape, indices, addressing)
    if action == "replace":
        result[key] = values
    else:
        _UFUNCS[action].at(result, key, values)
    return result


def _write_labels(input: TensorMeta, values: TensorMeta, *arguments: Any) -> str:
    """Only sums can be taken in parts: over the indices, or each rank into its own part of the indexed dimension."""
    *indices, addressing, action = arguments
    (own, *terms), selection = _terms(input, indices, addressing)
    aligned = selection[len(selection) - values.ndim :]
    given = "".join("_" if size == 1 else label for size, label in zip(values.shape, aligned))
    free = own + given if action == "sum" else own
    given, *terms = ("".join(label if label in free else "_" for label in term) for term in (given, *terms))
    own = _with_rows(own, addressing) if action == "sum" and not values.is_number else own
    return f"{','.join([own, given, *terms])}->{own}"


def _put_piece(piece: Piece, input: Tensor, values: Any, *arguments: Any) -> Tensor:
    *indices, addressing, action = arguments
    if _shares_rows(piece, addressing):
        indices, absent = _own_places(piece, indices, addressing)
        values = values.where(~absent, values.new_full((), nothing(values.dtype)))
    return execute(INDEX_PUT, (input, values, *indices), (addressing, action))


def _put_gradient(
    grad: Tensor, indices: Sequence[Tensor], addressing: Addressing, action: str, needs: Sequence[bool]
) -> list[Tensor | None]:
    return [
        written(grad, 0, indices, addressing) if needs[0] and action == "replace" else grad,
        read(grad, indices, addressing) if needs[1] else None,
        *[None] * len(indices),
    ]


def _reduce_gradient(
    grad: Tensor,
    input: Tensor,
    values: Any,
    indices: Sequence[Tensor],
    result: Tensor,
    addressing: Addressing,
    action: str,
) -> list[Tensor | None]:
    values = values if isinstance(values, Tensor) else input.new_full((), values)

    def picked(tensor: Tensor) -> Tensor:
        return read(tensor, indices, addressing)

    def counted(own: Tensor, arriving: Tensor) -> Tensor:
        return written(own.long(), arriving.long(), indices, addressing, "sum")

    if action == "prod":
        # A factor's gradient is the product of the others, so zeros are counted instead of multiplied in.
        own_zero, zero = input == 0, values == 0
        own, arriving = input + own_zero, values + zero
        scaled, zeros = grad * written(own, arriving, indices, addressing, "prod"), counted(own_zero, zero)
        gradients = [scaled / own * (zeros == own_zero), picked(scaled) / arriving * (picked(zeros) == zero)]
    else:
        # Ties share the gradient evenly.
        own_wins, wins = input == result, values == picked(result)
        share = grad / counted(own_wins, wins)
        gradients = [share * own_wins, picked(share) * wins]
    return [*gradients, *[None] * len(indices)]


def _writer(name: str, gradient: Any, **fields: Any) -> Op:
    return Op(
        name,
        ["input", "values", "*indices"],
        ["addressing", "action"],
        infer=_infer_write,
        strides=lambda result, input, *rest: preserved_layout(input).strides if rest[-2].keeps_order else None,
        gradient=gradient,
        labels=_write_labels,
        reference=_write_reference,
        **fields,
    )


# The action is "replace" or "sum" for the first, and "prod", "amax" or "amin" for the second; the third takes any.
INDEX_PUT = _writer("index_put", _put_gradient, linear=[["input", "values"]], piece=_put_piece)
INDEX_REDUCE = _writer("index_reduce", _reduce_gradient)
INDEX_PUT_IN_PLACE = Op(
    "index_put_", INDEX_PUT.inputs, INDEX_PUT.attributes, infer=_infer_in_place, updates=lambda *arguments: [0]
)


def written(
    input: Tensor,
    values: Tensor | float,
    indices: Sequence[Tensor],
    addressing: Addressing,
    action: str = "replace",
    in_place: bool = False,
) -> Tensor:
    """`input`, or a copy of it, with the values combined into the selection. Of several replacements the last wins."""
    if not isinstance(values, Tensor):
        check_representable(addressing.name, values, input.dtype)
    # A global result may come out in another SBP than the input's.
    if in_place and input.is_local and not is_recording(input, values):
        # What is read must not change under the write, least of all indices that have been checked.
        others = [
            each.clone() if isinstance(each, Tensor) and each._storage is input._storage else each
            for each in (values, *indices)
        ]
        apply(INDEX_PUT_IN_PLACE, (input, *others), (addressing, action))
        return input
    op, source = INDEX_PUT, input
    if action not in ("replace", "sum"):
        op, source = INDEX_REDUCE, input.clone() if in_place else input
    result = apply(op, (source, values, *indices), (addressing, action))
    return input.copy_(result) if in_place else result


def summed(like: TensorMeta, values: Tensor, indices: Sequence[Tensor], addressing: Addressing) -> Tensor:
    """Zeros of this shape and split, with the values added into the selection: the transpose of `read`."""
    in_place = values.is_local and not is_recording(values)
    return written(
        values.new_zeros(like.shape, device=along(like, range(like.ndim))), values, indices, addressing, "sum", in_place
    )


def reduced(
    input: Tensor, values: Tensor, index: Tensor, addressing: Addressing, action: str, include_self: bool
) -> Tensor:
    """`written` with PyTorch's named reductions, which may leave out what the selected places held."""
    if action not in ("mean", *_UFUNCS):
        raise RuntimeError(f"{addressing.name}: reduce must be sum, prod, mean, amax or amin, but got {action!r}")
    if not include_self:
        lowest, highest = dtypes.value_range(input.dtype)
        input = written(input, {"prod": 1, "amax": lowest, "amin": highest}.get(action, 0), [index], addressing)
    if action != "mean":
        return written(input, values, [index], addressing, action)
    total = written(input, values, [index], addressing, "sum")
    # Ones that depend on the total, so that a bad index is one error and not two.
    counts = total.detach().real.long().clamp(1, 1)
    if not include_self:
        written(counts, 0, [index], addressing, in_place=True)
    written(counts, 1, [index], addressing, "sum", in_place=True)
    return total / counts if total.dtype.is_differentiable else (total // counts).to(total.dtype)
