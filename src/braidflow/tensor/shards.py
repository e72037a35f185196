"""Global tensors in eager mode: ordinary tensors whose storage is `Shards`, with the usual views and autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from braidflow._native import Handle, new_tensor
from braidflow.core import strides, world
from braidflow.core.frames import Frame
from braidflow.core.meta import Layout, TensorMeta, number_meta, preserved_layout
from braidflow.core.op import REGISTRY, Op
from braidflow.core.placement import Distribution, placement
from braidflow.core.sbp import broadcast
from braidflow.runtime import communicator
from braidflow.sharding import signatures, views
from braidflow.sharding.bounds import local_layout
from braidflow.tensor import execution, memory, pieces, transfers


class Shards:
    """A storage spread over ranks. `whole` is dense, and `local` is this rank's piece, if it has one."""

    __slots__ = ("local", "whole")
    aliases = None
    shared = borrowed = pinned = False

    def __init__(self, local: Any, whole: Layout) -> None:
        self.local, self.whole = local, whole

    @property
    def nbytes(self) -> int:
        return self.whole.meta.numel * self.whole.meta.dtype.itemsize

    def wait(self, *arguments: Any) -> NoReturn:
        raise RuntimeError(f"a global tensor ({self.whole.meta}) has no memory of its own; use to_local() or numpy()")

    bytes = to_dlpack = wait
    address = property(wait)


def own_rank(where: Any) -> int:
    """No rank runs anything for a placement of type meta."""
    return -1 if where.type == "meta" else world.rank()


def wrap(piece: Any, layout: Layout) -> Any:
    """A global tensor that owns this piece. The layout is dense."""
    piece = pieces.conformed(piece, local_layout(layout, own_rank(layout.meta.device)))
    return new_tensor(Shards(piece, layout), layout)  # type: ignore[arg-type]


def frame_of(tensor: Any) -> Frame:
    return Frame(tensor._storage.whole, tensor._layout, tensor._offset * tensor.itemsize)


def piece_of(tensor: Any) -> Any:
    """It never communicates. A view that has become a partial sum gives a copy; any other, the memory itself."""
    storage = tensor._storage
    if storage.whole is tensor._layout:
        return storage.local
    return pieces.window(storage.local, frame_of(tensor), own_rank(tensor._layout.meta.device))


def allocate(layout: Layout, op: str) -> Any:
    meta: Any = layout.meta
    if strides.is_dense(meta.shape, layout.strides):
        own = local_layout(layout, own_rank(meta.device))
        return wrap(own and memory.allocate(own, op), Layout(meta, layout.strides))
    return memory.alias(allocate(Layout(TensorMeta((layout.span,), meta.dtype, meta.device.whole)), op), layout)


def from_array(array: np.ndarray, layout: Layout, op: str) -> Any:
    """Every rank has the whole array, and keeps its own piece."""
    meta: Any = layout.meta
    whole, rank = Layout(meta.on(meta.device.whole), layout.strides), own_rank(meta.device)
    own = local_layout(whole, rank)
    result = wrap(own and memory.from_array(array, own, op), whole)
    return result if whole.meta is meta else execution.execute(REGISTRY["copy"], (result,), (layout,))


def whole_array(tensor: Any) -> np.ndarray:
    """Every rank of the job gets the whole value, so each must ask."""
    meta = tensor._layout.meta
    if meta.device.type == "meta":
        raise NotImplementedError("Cannot copy out of meta tensor; no data! Use to_empty() to give it storage")
    everywhere = meta.device.whole.of_type("cpu")
    if len(everywhere.placement.flat) < world.size():
        everywhere = Distribution(placement.all("cpu"), [broadcast])
    return memory.array_view(transfers.convert(piece_of(tensor), meta, everywhere, world.rank()))


def write(destination: Any, source: Any) -> None:
    """The source is a number, or a global tensor that broadcasts to the destination."""
    meta, piece = (source._layout.meta, piece_of(source)) if isinstance(source, Handle) else (None, source)
    rank = own_rank(destination._layout.meta.device)
    pieces.overwrite(destination._storage.local, frame_of(destination), piece, meta or number_meta(source), rank)  # type: ignore[arg-type]


def _pieces(inputs: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([piece_of(each) if isinstance(each, Handle) else each for each in inputs])


def _call(op: Op, described: Sequence[Any], attributes: tuple[Any, ...], outputs: Any) -> pieces.Call:
    metas = execution.metas_of(described)
    devices = [each.meta.device for each in (*(outputs or ()), *described) if type(each) is Layout]
    return pieces.Call(op, metas, attributes, outputs, own_rank(devices[0]))


def make_plan(
    op: Op, described: Sequence[Any], attributes: Any, outputs: Sequence[Layout] | None
) -> Callable[..., Any]:
    call = _call(op, described, attributes, outputs)
    if outputs is None:
        return lambda inputs: _run_unsized(call, inputs)
    if call.is_plain and len(outputs) == 1:
        return _plain_plan(call, outputs[0])

    def run(inputs: tuple[Any, ...]) -> Any:
        given = _pieces(inputs)
        results, updated = call.run(given)
        for at, piece in zip(call.updated, updated):
            tensor = inputs[at]
            if at in call.changed or not views.is_direct(frame_of(tensor)):
                write(tensor, wrap(piece, preserved_layout(tensor._layout)))
        storages = [each._storage for each in given if isinstance(each, Handle)]
        return execution.unpacked([wrap(_owned(piece, storages), layout) for piece, layout in zip(results, outputs)])

    return run


def _owned(piece: Any, storages: Sequence[Any]) -> Any:
    """A result must share no memory with an input, and keep no larger block alive."""
    if piece is None or (piece._storage not in storages and piece._storage.nbytes == piece.nbytes):
        return piece
    return execution.execute(REGISTRY["copy"], (piece,), (preserved_layout(piece._layout),))


def _plain_plan(call: pieces.Call, layout: Layout) -> Callable[..., Any]:
    """For small ops, whose time is all overhead."""
    execute, op, attributes, own = execution.execute, call.op, call.attributes, call.piece.layouts[0]
    tensors = [at for at, meta in enumerate(call.piece.inputs) if meta is not None]

    def run(inputs: tuple[Any, ...]) -> Any:
        given = list(inputs)
        for at in tensors:
            storage = inputs[at]._storage
            given[at] = storage.local if storage.whole is inputs[at]._layout else piece_of(inputs[at])
        piece = execute(op, tuple(given), attributes)
        piece = piece if piece._layout is own else pieces.conformed(piece, own)
        return new_tensor(Shards(piece, layout), layout)  # type: ignore[arg-type]

    return run


def _run_unsized(call: pieces.Call, inputs: tuple[Any, ...]) -> Any:
    """Ranks outside the placement learn the results' shapes from its first."""
    place = call.placement
    if place.type == "meta":
        raise NotImplementedError(f"{call.op.name}: the result's shape depends on the data, which meta tensors lack")
    results, _ = call.run(_pieces(inputs))
    metas = [(tuple(each.shape), each.dtype) for each in results]
    if outsiders := sorted({*range(world.size())} - {*place.flat}):
        if world.rank() in (place.flat[0], *outsiders):
            metas = communicator.announce(call.op.name, [place.flat[0], *outsiders], metas)
    where = Distribution(place, [broadcast] * len(place.shape))
    layouts = [Layout(TensorMeta(*meta, where)) for meta in metas]
    return execution.unpacked([wrap(*pair) for pair in zip(results or [None] * len(metas), layouts)])


def make_plan_into(op: Op, described: Sequence[Any], attributes: Any, destination: Layout) -> Callable[..., Any]:
    if op.name in ("copy", "assign"):
        return lambda operands: write(operands[-1], operands[-2]) or ()  # type: ignore[func-returns-value]
    told = signatures.dictated(attributes)
    attributes = tuple([preserved_layout(each) if type(each) is Layout else each for each in attributes])
    outputs = execution.infer(op, described, attributes)
    assert outputs is not None
    is_plain = outputs[0].meta is destination.meta and _call(op, described, attributes, outputs).is_plain

    def run(operands: tuple[Any, ...]) -> Any:
        *inputs, tensor = operands
        if is_plain and told is None and (tensor._storage.whole is destination or views.is_direct(frame_of(tensor))):
            execution.execute_into(op, piece_of(tensor), _pieces(inputs), attributes)
        else:
            write(tensor, execution.execute(op, tuple(inputs), attributes))
        return ()

    return run
