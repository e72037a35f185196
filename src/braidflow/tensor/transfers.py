"""Carries out boxing on one rank's piece, with local ops and with two that communicate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from braidflow.core import dtypes
from braidflow.core.meta import Layout, TensorMeta, preserved_layout
from braidflow.core.op import REGISTRY, Op
from braidflow.core.placement import Distribution, piece_device
from braidflow.core.sbp import broadcast, partial_sum
from braidflow.runtime import communicator
from braidflow.sharding import boxing
from braidflow.sharding.bounds import Box, box, overlap, piece_meta, relative, sizes
from braidflow.tensor import execution, memory, staging

Arrays = Callable[[communicator.Channel, boxing.Step, int, Any, Any], None]


def nothing(element: dtypes.dtype) -> Any:
    """What a rank holds of a partial sum to which it adds nothing. Only a negative zero leaves every float as it is."""
    return -0.0 if element.is_floating_point else 0


def _all_reduce(channel: communicator.Channel, step: boxing.Step, rank: int, source: Any, result: Any) -> None:
    channel.all_reduce(np.asarray(source, order="C"), result)


def _exchange(channel: communicator.Channel, step: boxing.Step, rank: int, source: Any, result: Any) -> None:
    _, sends, receives = boxing.route(step, rank)
    held, wanted = box(step.source, rank) or (), box(step.target, rank) or ()
    adds = partial_sum in (*step.source.device.sbp, *step.target.device.sbp)
    places: dict[int, Any] = {other: (*relative(part, wanted), ...) for other, part in receives}
    outgoing = {other: np.asarray(source[(*relative(part, held), ...)], order="C") for other, part in sends}
    direct = {other for other, place in places.items() if not adds and result[place].flags.c_contiguous} - {rank}
    incoming = {
        other: result[places[other]] if other in direct else np.empty(sizes(part), result.dtype)
        for other, part in receives
        if other != rank
    }
    channel.exchange([pair for pair in outgoing.items() if pair[0] != rank], list(incoming.items()))
    parts = {other: outgoing[rank] if other == rank else incoming[other] for other in places if other not in direct}
    if result is not None and adds:
        element = step.source.dtype
        total = np.full(result.shape, nothing(element), dtypes.arithmetic_type(element).numpy)
        with np.errstate(all="ignore"):
            for other, part in parts.items():
                total[places[other]] += part
            result[...] = total
    for other, part in parts.items() if not adds else ():
        result[places[other]] = part


def _infer(piece: TensorMeta | None, step: boxing.Step, rank: int) -> list[TensorMeta]:
    """The result arrives on the CPU. Its upload waits, so it is an op of its own, which a graph can put off."""
    bounds = box(step.target, rank)
    return [] if bounds is None else [TensorMeta(sizes(bounds), step.target.dtype)]


def _collective(kind: boxing.Kind, work: Arrays) -> Op:
    def communication(outputs: Sequence[Layout], step: boxing.Step, rank: int) -> Callable[[Any], Any]:
        ranks, signature = boxing.group(step, rank), f"{step.source} to {step.target.device}"

        def run(inputs: tuple[Any, ...]) -> Any:
            source = None if inputs[0] is None else staging.Staging.source(inputs[0])
            tensors = [source, memory.allocate(outputs[0], kind.value) if outputs else None]
            arrays = [memory.later_array(each) if each is not None else lambda: None for each in tensors]
            read, created = ([] if each is None else [each._storage] for each in tensors)
            communicator.submit(
                kind.value,
                ranks,
                signature,
                lambda channel: work(channel, step, rank, *(array() for array in arrays)),
                read,
                created=created,
            )
            return tensors[1] if outputs else ()

        return run

    return Op(kind.value, ["piece"], ["step", "rank"], infer=_infer, communication=communication)


_OPS = {
    boxing.Kind.ALL_REDUCE: _collective(boxing.Kind.ALL_REDUCE, _all_reduce),
    boxing.Kind.EXCHANGE: _collective(boxing.Kind.EXCHANGE, _exchange),
}


def narrowed(piece: Any, inner: Box, outer: Box) -> Any:
    for dim, part in enumerate(relative(inner, outer)):
        if part.stop - part.start != piece.shape[dim]:
            piece = execution.execute(REGISTRY["slice"], (piece, part.start), (dim, part.stop - part.start, 1))
    return piece


def assign(destination: Any, source: Any) -> None:
    execution.execute_into(REGISTRY["copy"], destination, (source,), (destination._layout,))


def _on_device(piece: Any, meta: TensorMeta) -> Any:
    place = piece_device(meta.device.type)
    if piece.device is place:
        return piece
    return execution.execute(REGISTRY["copy"], (piece,), (preserved_layout(piece._layout, None, place),))


def _locally(piece: Any, step: boxing.Step, rank: int) -> Any:
    old: Any = step.source.device
    held, wanted = box(step.source, rank), box(step.target, rank)
    assert held is not None and wanted is not None
    if old.type != step.target.device.type:
        return _on_device(piece, step.target)
    changes = zip(old.sbp, step.target.device.sbp, old.placement.coordinates(rank))
    is_spare = any(at and before is broadcast and after is partial_sum for before, after, at in changes)
    shared = None if is_spare else overlap(held, wanted)
    if shared == wanted:
        return narrowed(piece, wanted, held)
    layout = Layout(piece_meta(step.target, sizes(wanted)))
    result = execution.execute(REGISTRY["copy"], (nothing(step.target.dtype),), (layout,))
    if shared is not None:
        assign(narrowed(result, shared, wanted), narrowed(piece, shared, held))
    return result


def convert(piece: Any, source: TensorMeta, target: Distribution, rank: int) -> Any:
    """This rank's piece in the new distribution, which may be a view of the old one. It is None outside a placement."""
    for step in boxing.steps(source, target):
        if piece is None and box(step.target, rank) is None:
            continue
        if step.kind is boxing.Kind.LOCAL:
            piece = _locally(piece, step, rank)
        else:
            made = execution.execute(_OPS[step.kind], (piece,), (step, rank))
            piece = None if type(made) is tuple else _on_device(made, step.target)
    return piece
