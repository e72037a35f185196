"""Makes tensors global, converts them between distributions, and takes their pieces."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from braidflow.core import devices, dtypes, world
from braidflow.core import placement as placements
from braidflow.core.meta import Layout, TensorMeta, preserved_layout
from braidflow.core.placement import Distribution, distribution
from braidflow.core.sbp import broadcast, partial_sum
from braidflow.ops.copying import COPY
from braidflow.ops.registration import attach, export, public
from braidflow.runtime import communicator
from braidflow.sharding.bounds import Box, box, local_layout, piece_meta, sizes
from braidflow.tensor import Tensor, apply, history, memory, nodes, shards, transfers
from braidflow.tensor.dispatch import is_recording
from braidflow.tensor.execution import execute
from braidflow.tensor.state import state

export("placement", placements.placement)


def _gradient(grad: Tensor, source_meta: TensorMeta, grad_sbp: Any) -> Tensor:
    where: Any = source_meta.device
    if grad_sbp is not None:
        return moved(grad, where.having(grad_sbp))
    own: Any = grad._layout.meta.device
    if own.placement.shape != where.placement.shape:
        return moved(grad, where.without_partial())
    # A partial sum stays one where it can, so that several are added before they are reduced.
    stays = own.placement is where.placement
    sbp = [
        own if stays and (own, old) == (partial_sum, broadcast) else old
        for own, old in zip(own.sbp, where.without_partial().sbp)
    ]
    return moved(grad, where.having(sbp))


TO_GLOBAL = dataclasses.replace(
    COPY,
    name="to_global",
    attributes=["layout", "grad_sbp"],
    infer=lambda source, layout, grad_sbp: layout.meta,
    strides=lambda result, source, layout, grad_sbp: layout.strides,
    gradient=[_gradient],
    reference=lambda source, layout, grad_sbp: source,
)


def moved(tensor: Tensor, where: Distribution, grad_sbp: Any = None) -> Tensor:
    """A global tensor in this distribution: itself, if it has that already."""
    if tensor._layout.meta.device is where and grad_sbp is None:
        return tensor
    return apply(TO_GLOBAL, (tensor,), (preserved_layout(tensor._layout, None, where), grad_sbp))


def _distribution_of(name: str, tensor: Tensor) -> Distribution:
    where = tensor._layout.meta.device
    if not isinstance(where, Distribution):
        raise _NotGlobal(f"{name}: this is a local tensor; make it global with to_global(placement, sbp)")
    return where


class _NotGlobal(RuntimeError, AttributeError):
    """Also an AttributeError, so that `hasattr` and `inspect` work on local tensors."""


attach("is_global", property(lambda self: self._layout.meta.device.sbp is not None))
attach("is_local", property(lambda self: self._layout.meta.device.sbp is None))
attach("placement", property(lambda self: _distribution_of("placement", self).placement))
attach("sbp", property(lambda self: _distribution_of("sbp", self).sbp))


class _Crossing(nodes.Node):
    """Between a local tensor and a global one."""

    __slots__ = ("_name", "_rule")

    def __init__(self, name: str, source: Tensor, result: Tensor, rule: Callable[[Tensor], Tensor]) -> None:
        super().__init__([history.edge_to(source)], [result._layout.meta])
        self._name, self._rule = name, rule

    def backward(self, grads: nodes.Gradients, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        return [self._rule(grads[0])]

    def name(self) -> str:
        return self._name


def _with_history(name: str, source: Tensor, result: Tensor, rule: Callable[[Tensor], Tensor]) -> Tensor:
    if is_recording(source):
        history.replace_node(result, _Crossing(name, source, result, rule))
    return result


def _refuse_sparse(name: str, tensor: Tensor) -> None:
    if tensor.is_sparse:
        raise NotImplementedError(f"{name} does not take a sparse tensor; use to_dense(), or its indices and values")


def _refuse_in_trace(name: str) -> None:
    if state.tracer is not None:
        state.tracer.refuse(f"calls {name} between a local and a global tensor", "convert the tensor outside it")


@public
def to_local(input: Tensor, *, copy: bool = False) -> Tensor:
    """This rank's piece, on the same memory. It is empty outside the placement, and never communicates."""
    meta = input._layout.meta
    if meta.device.sbp is None:
        return input.clone() if copy else input
    _refuse_sparse("to_local", input)
    _refuse_in_trace("to_local")
    piece, where = shards.piece_of(input), _distribution_of("to_local", input)
    if piece is None:
        own = local_layout(Layout(meta), world.rank()) if where.type == "meta" else None
        place = devices.META if where.type == "meta" else placements.piece_device(where.type)
        result = memory.allocate(Layout(TensorMeta(own.meta.shape if own else (0,), meta.dtype, place)))
    else:
        result = memory.alias(piece.clone() if copy else piece)
        result._counter = None if copy else memory.version_counter(input)
    layout = Layout(meta.on(where.without_partial()))
    return _with_history("ToLocalBackward", input, result, lambda grad: from_piece(grad, layout))


def _back_on(place: devices.device, grad: Tensor) -> Tensor:
    """A local tensor may come from another device than its placement's, and its gradient goes back there."""
    return grad if grad.is_meta or place is devices.META else grad.to(place)


def from_piece(piece: Tensor, layout: Layout) -> Tensor:
    """A global tensor from pieces that are known to fit it. Nothing is checked or sent, and the piece is copied."""
    own = local_layout(layout, shards.own_rank(layout.meta.device))
    result = shards.wrap(own and execute(COPY, (piece,), (own,)), layout)
    where, meta = _distribution_of("to_global", result), piece._layout.meta

    def rule(grad: Tensor) -> Tensor:
        piece = to_local(moved(grad, where.without_partial()))
        return _back_on(meta.device, piece if own else piece.new_zeros(meta.shape))

    return _with_history("ToGlobalBackward", piece, result, rule)


def _assembled(where: Distribution, described: Sequence[tuple[Any, dtypes.dtype]]) -> tuple[TensorMeta, dict[int, Box]]:
    """The meta that the ranks' local tensors make together, and the box that each stands for."""
    place = where.placement

    def join(ranks: np.ndarray, axis: int) -> tuple[list[int], dict[int, Box]]:
        if axis == len(place.shape):
            shape = described[int(ranks)][0]
            return list(shape), {int(ranks): tuple([(0, size) for size in shape])}
        parts, dim = [join(each, axis + 1) for each in ranks], where.sbp[axis].dim
        shape, boxes, start = list(parts[0][0]), {}, 0
        for own, inner in parts:
            if [size for at, size in enumerate(own) if at != dim] != [
                size for at, size in enumerate(shape) if at != dim
            ]:
                raise RuntimeError(f"to_global: the local tensors do not fit together as {where}: {listed}")
            for rank, bounds in inner.items():
                boxes[rank] = tuple(
                    [(a + start, b + start) if at == dim else (a, b) for at, (a, b) in enumerate(bounds)]
                )
            start += 0 if dim is None else own[dim]
        return [start if at == dim else size for at, size in enumerate(shape)], boxes

    listed = ", ".join(
        f"rank {rank} has {described[rank][1].name}{list(described[rank][0])}" for rank in place.flat[:16]
    )
    if len({(len(described[rank][0]), described[rank][1]) for rank in place.flat}) > 1:
        raise RuntimeError(f"to_global: the local tensors must agree in dtype and in dimensions, but {listed}")
    first, element = described[place.flat[0]]
    placements.check_dims("to_global", where, len(first))
    shape, boxes = join(place.ranks, 0)
    return TensorMeta(shape, element, where), boxes


def _from_local(input: Tensor, where: Distribution, grad_sbp: Any) -> Tensor:
    _refuse_in_trace("to_global")
    own, origin = (tuple(input.shape), input.dtype), input.device
    if input.is_meta or where.type == "meta":
        where = Distribution(where.placement.of_type("meta"), where.sbp)
        meta, _ = _assembled(where, [own] * world.size())
        return from_piece(input, Layout(meta))
    answers = communicator.share("to_global", range(world.size()), (own, str(where)))
    if len({asked for _, asked in answers}) > 1:
        asked = "; ".join(f"rank {rank} asks for {each}" for rank, (_, each) in enumerate(answers))
        raise RuntimeError(f"to_global: every rank must give the same placement and sbp, but {asked}")
    meta, boxes = _assembled(where, [each for each, _ in answers])
    # Only the first rank of a broadcast axis counts. Pieces that are cut otherwise are padded, and cut again.
    is_even = all(bounds == box(meta, rank) for rank, bounds in boxes.items())
    start = where.having([each if is_even and each.dim is not None else partial_sum for each in where.sbp])
    rank, piece = world.rank(), None
    if rank in boxes:
        held: Any = box(meta.on(start), rank)
        piece = execute(COPY, (transfers.nothing(meta.dtype),), (Layout(piece_meta(meta, sizes(held))),))
        if not any(at for each, at in zip(where.sbp, where.placement.coordinates(rank) or ()) if each is broadcast):
            transfers.assign(transfers.narrowed(piece, boxes[rank], held), input)
    result = shards.wrap(transfers.convert(piece, meta.on(start), where, rank), Layout(meta))

    def rule(grad: Tensor) -> Tensor:
        grad = grad if grad_sbp is None else moved(grad, where.having(grad_sbp))
        grad = moved(grad, where.without_partial() if is_even else where.whole)
        if rank not in boxes:
            return _back_on(origin, to_local(grad).new_zeros(own[0]))
        piece = to_local(grad)
        return _back_on(origin, piece if is_even else piece[tuple([slice(*bounds) for bounds in boxes[rank]])])

    return _with_history("ToGlobalBackward", input, result, rule)


@public
def to_global(
    input: Tensor, placement: Any = None, sbp: Any = None, *, grad_sbp: Any = None, copy: bool = False
) -> Tensor:
    """The tensor in another distribution. Every rank must call it.

    Of local tensors, a split joins the ranks' pieces, a broadcast takes the first rank's, and a partial sum adds them.
    """
    _refuse_sparse("to_global", input)
    old: Any = input._layout.meta.device
    if old.sbp is None:
        if placement is None or sbp is None:
            raise ValueError("to_global: a local tensor needs both a placement and an sbp")
        where = distribution("to_global", placement, sbp)
        return _from_local(
            input, where, None if grad_sbp is None else distribution("to_global", placement, grad_sbp).sbp
        )
    place = old.placement if placement is None else placement
    where = distribution("to_global", place, old.sbp if sbp is None else sbp, input.ndim)
    if old.type == "meta":
        where = Distribution(place.of_type("meta"), where.sbp)
    wanted = None if grad_sbp is None else distribution("to_global", old.placement, grad_sbp, input.ndim).sbp
    result = moved(input, where, wanted)
    return result.clone() if copy and result is input else result
