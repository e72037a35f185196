"""What one rank does for an op, a view or a write on global tensors. Eager code runs it, and graphs trace it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from braidflow.core import strides
from braidflow.core.frames import Frame
from braidflow.core.meta import Layout, TensorMeta
from braidflow.core.op import REGISTRY, Op
from braidflow.core.placement import Distribution
from braidflow.core.sbp import broadcast, partial_sum
from braidflow.sharding import signatures, views
from braidflow.sharding.bounds import Box, box, local_layout, overlap
from braidflow.tensor import execution, layouts, memory, transfers

# From an input's position, piece, meta and wanted distribution to its new piece.
Converter = Callable[[int, Any, TensorMeta, Distribution], Any]


class Piece(NamedTuple):
    """What an op's `piece` rule is told. Inputs that are no tensors have None."""

    # The global metas, in the distributions of the chosen signature.
    inputs: Sequence[TensorMeta | None]
    outputs: Sequence[TensorMeta]
    # The layouts that this rank's results should have.
    layouts: Sequence[Layout]
    rank: int

    def box(self, meta: TensorMeta) -> Box:
        return box(meta, self.rank)  # type: ignore[return-value]


def conformed(piece: Any, layout: Layout | None) -> Any:
    """The piece with these logical strides."""
    if layout is None or piece is None or piece._layout is layout:
        return piece
    assert piece._layout.meta is layout.meta, f"a rank's piece has {piece._layout.meta}, and not {layout.meta}"
    if strides.equivalent(layout.meta.shape, piece._layout.strides, layout.strides):
        return piece
    return execution.execute(REGISTRY["copy"], (piece,), (layout,))


class Call:
    """An op on global tensors with given layouts, as one rank runs it. Without `outputs`, the data decide them."""

    def __init__(
        self, op: Op, metas: Sequence[Any], attributes: tuple[Any, ...], outputs: Sequence[Layout] | None, rank: int
    ) -> None:
        self.op, self.metas, self.attributes, self.outputs, self.rank = op, metas, attributes, outputs, rank
        signature = signatures.choose(
            op, metas, attributes, None if outputs is None else [each.meta for each in outputs]
        )
        taken: list[Any] = [where and meta.on(where) for meta, where in zip(metas, signature.inputs)]
        computed = [Layout(each.meta.on(where), each.strides) for each, where in zip(outputs or (), signature.outputs)]
        self.changed = {at: meta for at, meta in enumerate(taken) if meta is not None and meta is not metas[at]}
        self.updated = op.updates(len(metas), *attributes) if op.updates else ()
        self.placement = next(filter(None, [*signature.outputs, *signature.inputs])).placement
        self.is_inside = self.placement.coordinates(rank) is not None
        own: list[Any] = [local_layout(each, rank) for each in computed]
        self.piece = Piece(taken, [each.meta for each in computed], own, rank)

    @property
    def is_plain(self) -> bool:
        """Whether it is just the op itself on the pieces as they are."""
        is_special = self.changed or self.updated or self.op.piece or signatures.dictated(self.attributes)
        return self.is_inside and not is_special and not self._is_empty

    @property
    def _is_empty(self) -> bool:
        """Some ops refuse empty inputs, which only the split has made so."""
        is_cut = any(meta.numel for meta in self.piece.outputs)
        return is_cut and not self.updated and not any(each.meta.numel for each in self.piece.layouts)

    def run(self, pieces: Sequence[Any], convert: Converter | None = None) -> tuple[list[Any], list[Any]]:
        """The results' pieces, and those of the inputs that the op changes. The latter may be new tensors."""
        inputs = list(pieces)
        for at, meta in self.changed.items():
            if convert is None or at in self.updated:
                inputs[at] = transfers.convert(pieces[at], self.metas[at], meta.device, self.rank)
            else:
                inputs[at] = convert(at, pieces[at], self.metas[at], meta.device)
        results = self._compute(inputs) if self.is_inside else [None] * len(self.piece.outputs)
        for at, (layout, meta) in enumerate(zip(self.outputs or (), self.piece.outputs)):
            results[at] = transfers.convert(results[at], meta, layout.meta.device, self.rank)  # type: ignore[arg-type]
        return results, [
            transfers.convert(inputs[at], self.changed.get(at, self.metas[at]), self.metas[at].device, self.rank)
            for at in self.updated
        ]

    def _compute(self, inputs: Sequence[Any]) -> list[Any]:
        if self._is_empty:
            return [memory.allocate(layout, self.op.name) for layout in self.piece.layouts]
        if self.op.piece is not None:
            made = self.op.piece(self.piece, *inputs, *self.attributes)
        else:
            own = {Layout: self.piece.layouts, TensorMeta: [each.meta for each in self.piece.layouts]}
            attributes = [own[type(each)][0] if type(each) in own else each for each in self.attributes]
            made = execution.execute(self.op, tuple(inputs), tuple(attributes))
        return list(made) if isinstance(made, tuple | list) else [made]


def _view(piece: Any, frame: Frame) -> Any:
    if not frame.layout.meta.numel:
        return memory.allocate(Layout(frame.layout.meta))
    found = frame.within(piece._layout)
    if found is None:
        layouts.restore(piece)
    layout, offset = found or frame[1:]
    itemsize = layout.meta.dtype.itemsize
    return memory.alias(piece, layout, offset // itemsize, frame.offset // itemsize)


def _shared(piece: Any, padded: Any, frame: Frame, rank: int) -> list[Any]:
    """The elements that the rank has of its extent, as a view of each. Empty if there are none."""
    held, extent = box(frame.whole.meta, rank) or (), views.extent(frame, rank)
    part = overlap(held, extent)
    return [] if part is None else [transfers.narrowed(piece, part, held), transfers.narrowed(padded, part, extent)]


def _padded(piece: Any, frame: Frame, rank: int) -> Any:
    if views.is_direct(frame):
        return piece
    layout = views.local_frame(frame, rank).whole
    padded = execution.execute(REGISTRY["copy"], (transfers.nothing(layout.meta.dtype),), (layout,))
    if pair := _shared(piece, padded, frame, rank):
        transfers.assign(*reversed(pair))
    return padded


def window(piece: Any, frame: Frame, rank: int) -> Any:
    """This rank's piece of a view, from its piece of the storage."""
    if piece is None:
        return None
    if not frame.layout.meta.numel:
        return memory.allocate(local_layout(frame.layout, rank))  # type: ignore[arg-type]
    return _view(_padded(piece, frame, rank), views.local_frame(frame, rank))


def _source_layout(frame: Frame) -> Layout:
    """The layout in which a write takes its source: the view's, but whole where the view is only padded."""
    old, own = frame.whole.meta.device.sbp, frame.layout.meta.device
    sbp = [broadcast if each is partial_sum and before is not each else each for before, each in zip(old, own.sbp)]
    return Layout(frame.layout.meta.on(own.having(sbp)))  # type: ignore[attr-defined]


def overwrite(piece: Any, frame: Frame, source: Any, meta: TensorMeta, rank: int) -> None:
    """Writes a number, or a piece of a tensor with this meta, into the view's part of the storage's piece."""
    if not frame.layout.meta.numel:
        return
    taken = _source_layout(frame)
    if taken.meta is not meta:
        (source,), _ = Call(REGISTRY["copy"], [meta], (taken,), [taken], rank).run([source])
    if piece is None:
        return
    padded = _padded(piece, frame, rank)
    transfers.assign(_view(padded, views.local_frame(frame, rank)), source)
    if padded is not piece and (pair := _shared(piece, padded, frame, rank)):
        transfers.assign(*pair)
