"""PyTorch's collectives on tensors. Each is a host instruction, so it returns at once and overlaps with compute."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from braidflow.core import dtypes, world
from braidflow.distributed.groups import ProcessGroup, member
from braidflow.distributed.work import Arrays, check_tensors, deliver, described, entered, returned, start
from braidflow.runtime.communicator import Channel
from braidflow.runtime.job import DISAGREEMENT
from braidflow.tensor import Tensor

__all__ = [
    "ReduceOp",
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "broadcast",
    "gather",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "scatter",
]


class ReduceOp(enum.Enum):
    SUM = 0
    AVG = 1
    PRODUCT = 2
    MIN = 3
    MAX = 4
    BAND = 5
    BOR = 6
    BXOR = 7


_BITWISE = {ReduceOp.BAND: np.bitwise_and, ReduceOp.BOR: np.bitwise_or, ReduceOp.BXOR: np.bitwise_xor}
_COMBINE: dict[ReduceOp, Any] = {
    ReduceOp.SUM: np.add,
    ReduceOp.AVG: np.add,
    ReduceOp.PRODUCT: np.multiply,
    ReduceOp.MIN: np.minimum,
    ReduceOp.MAX: np.maximum,
    **_BITWISE,
}


def _reduction(name: str, op: ReduceOp, tensor: Tensor) -> str:
    """Checks it, and gives its signature."""
    if not isinstance(op, ReduceOp):
        raise TypeError(f"{name}: op must be a ReduceOp, but got {op!r}")
    if (op in _BITWISE and tensor.dtype.is_floating_point) or (op is ReduceOp.AVG and not tensor.is_floating_point()):
        raise RuntimeError(f"{name}: cannot use {op} with {tensor.dtype}")
    return f"{described(tensor)}, op={op.name}"


def _check_list(name: str, group: ProcessGroup, tensors: Any, like: Tensor | None = None) -> None:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{name}: expected a list of tensors, but got {type(tensors).__name__}")
    if len(tensors) != group.size():
        raise RuntimeError(f"{name}: expected a tensor for each of {group.size()} ranks, but got {len(tensors)}")
    check_tensors(name, *tensors, *([] if like is None else [like]))


def _check_sizes(name: str, tensors: Sequence[Tensor], like: Tensor) -> None:
    for each in tensors:
        if each.numel() != like.numel():
            raise RuntimeError(f"{name}: expected the shape {tuple(like.shape)} in the list, got {tuple(each.shape)}")


def _check_whole(name: str, group: ProcessGroup, whole: Tensor, part: Tensor) -> None:
    check_tensors(name, whole, part)
    if whole.numel() != part.numel() * group.size():
        raise RuntimeError(
            f"{name}: the shape {tuple(whole.shape)} does not hold {group.size()} parts of shape {tuple(part.shape)}"
        )


def _root_list(name: str, group: ProcessGroup, root: int, tensors: Any, like: Tensor) -> list[Tensor]:
    if (world.rank() == root) != bool(tensors):
        raise ValueError(f"{name}: rank {root} must give the {name}_list, and no other rank may")
    check_tensors(name, like)
    if tensors:
        _check_list(name, group, tensors, like)
        _check_sizes(name, tensors, like)
    return list(tensors or ())


def _move(channel: Channel, sends: dict[int, np.ndarray], receives: dict[int, np.ndarray]) -> None:
    own = world.rank()
    # An output may be the memory of an input, which must not change while it is being sent.
    clashes = any(np.may_share_memory(*pair) for pair in itertools.product(_spans(sends), _spans(receives)))
    if clashes:
        copies = {id(array): array.copy() for array in {id(each): each for each in sends.values()}.values()}
        sends = {rank: copies[id(array)] for rank, array in sends.items()}
    channel.exchange(*([pair for pair in side.items() if pair[0] != own] for side in (sends, receives)))
    if own in sends and own in receives:
        receives[own][...] = sends[own].reshape(receives[own].shape)


def _spans(arrays: dict[int, np.ndarray]) -> list[np.ndarray]:
    """The distinct buffers that the arrays lie in."""
    bases = (each.base if isinstance(each.base, np.ndarray) else each for each in arrays.values())
    return list({id(base): base for base in bases}.values())


def _cut(array: np.ndarray, sizes: Sequence[int]) -> Arrays:
    return np.split(array.reshape(-1), list(itertools.accumulate(sizes[:-1])))


def _scatter_reduced(channel: Channel, op: ReduceOp, parts: dict[int, np.ndarray], result: np.ndarray | None) -> None:
    """Each rank that `parts` names combines what all ranks have for it, in the order of the ranks."""
    arrived = {} if result is None else {rank: np.empty_like(result) for rank in channel.ranks}
    _move(channel, parts, arrived)
    if result is not None:
        first, *rest = arrived.values()
        total = first.astype(dtypes.arithmetic_type(dtypes.from_numpy(first.dtype)).numpy, copy=False)
        with np.errstate(all="ignore"):
            for part in rest:
                _COMBINE[op](total, part, out=total)
            result[...] = total / len(arrived) if op is ReduceOp.AVG else total


def _check_pairs(channel: Channel, inputs: Arrays, outputs: Arrays) -> None:
    """Where sizes may differ from pair to pair, no signature covers them."""
    table = channel.share(([each.size for each in inputs], [each.size for each in outputs]))
    sent, expected = np.array([row[0] for row in table]), np.array([row[1] for row in table]).T
    for sender, receiver in np.argwhere(sent != expected):
        raise RuntimeError(
            f"{DISAGREEMENT}: rank {channel.ranks[sender]} sends {sent[sender, receiver]} elements to rank "
            f"{channel.ranks[receiver]}, which expects {expected[sender, receiver]}"
        )


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
    check_tensors("all_reduce", tensor)
    signature = _reduction("all_reduce", op, tensor)
    if (group := entered("all_reduce", group)) is None:
        return None

    def work(channel: Channel, inputs: Arrays, outputs: Arrays) -> None:
        channel.all_reduce(inputs[0], outputs[0], _COMBINE[op], average=op is ReduceOp.AVG)

    return returned(start("all_reduce", group, signature, work, [tensor], [tensor]), async_op)


def broadcast(
    tensor: Tensor, src: int | None = None, group: Any = None, async_op: bool = False, group_src: int | None = None
) -> Any:
    check_tensors("broadcast", tensor)
    if (group := entered("broadcast", group)) is None:
        return None
    root = member("broadcast", group.ranks, src, group_src)

    def work(channel: Channel, inputs: Arrays, outputs: Arrays) -> None:
        if inputs and not np.may_share_memory(inputs[0], outputs[0]):
            outputs[0][...] = inputs[0]
        channel.broadcast(outputs[0], root)

    # The root lists it as an output too, so that a failure reaches its tensor like the others'.
    inputs = [tensor] if world.rank() == root else []
    return returned(start("broadcast", group, f"{described(tensor)}, src={root}", work, inputs, [tensor]), async_op)


def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: ReduceOp = ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Any:
    """The other ranks' tensors stay as they are."""
    check_tensors("reduce", tensor)
    signature = _reduction("reduce", op, tensor)
    if (group := entered("reduce", group)) is None:
        return None
    root = member("reduce", group.ranks, dst, group_dst)

    def work(channel: Channel, inputs: Arrays, outputs: Arrays) -> None:
        result = outputs[0] if outputs else np.empty_like(inputs[0])
        channel.all_reduce(inputs[0], result, _COMBINE[op], average=op is ReduceOp.AVG)

    outputs = [tensor] if world.rank() == root else []
    return returned(start("reduce", group, f"{signature}, dst={root}", work, [tensor], outputs), async_op)


def _gathering(cut: Callable[[Arrays], Arrays]) -> Callable[[Channel, Arrays, Arrays], None]:
    return lambda channel, inputs, outputs: _move(
        channel, dict.fromkeys(channel.ranks, inputs[0]), dict(zip(channel.ranks, cut(outputs)))
    )


def all_gather(tensor_list: list[Tensor], tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
    """The ranks' tensors may differ in shape, if every rank's list has those shapes."""
    if (group := entered("all_gather", group)) is None:
        return None
    _check_list("all_gather", group, tensor_list, tensor)
    _check_sizes("all_gather", [tensor_list[group.rank()]], tensor)
    shapes = [tuple(each.shape) for each in tensor_list]
    signature = described(tensor_list[0]) if len(set(shapes)) == 1 else f"shapes={shapes}, dtype={tensor.dtype}"
    return returned(start("all_gather", group, signature, _gathering(list), [tensor], tensor_list), async_op)


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False
) -> Any:
    name = "all_gather_into_tensor"
    if (group := entered(name, group)) is None:
        return None
    _check_whole(name, group, output_tensor, input_tensor)
    sizes = [input_tensor.numel()] * group.size()
    work = _gathering(lambda outputs: _cut(outputs[0], sizes))
    return returned(start(name, group, described(input_tensor), work, [input_tensor], [output_tensor]), async_op)


def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Any:
    if (group := entered("gather", group)) is None:
        return None
    root = member("gather", group.ranks, dst, group_dst, default=0)
    parts = _root_list("gather", group, root, gather_list, tensor)

    def work(channel: Channel, inputs: Arrays, outputs: Arrays) -> None:
        _move(channel, {root: inputs[0]}, dict(zip(channel.ranks, outputs)))

    return returned(start("gather", group, f"{described(tensor)}, dst={root}", work, [tensor], parts), async_op)


def scatter(
    tensor: Tensor,
    scatter_list: list[Tensor] | None = None,
    src: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Any:
    if (group := entered("scatter", group)) is None:
        return None
    root = member("scatter", group.ranks, src, group_src, default=0)
    parts = _root_list("scatter", group, root, scatter_list, tensor)

    def work(channel: Channel, inputs: Arrays, outputs: Arrays) -> None:
        _move(channel, dict(zip(channel.ranks, inputs)), {root: outputs[0]})

    return returned(start("scatter", group, f"{described(tensor)}, src={root}", work, parts, [tensor]), async_op)


def reduce_scatter(
    output: Tensor, input_list: list[Tensor], op: ReduceOp = ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Any:
    name = "reduce_scatter"
    if (group := entered(name, group)) is None:
        return None
    _check_list(name, group, input_list, output)
    _check_sizes(name, [input_list[group.rank()]], output)
    signature = f"{_reduction(name, op, input_list[0])}, sizes={[each.numel() for each in input_list]}"

    def work(channel: Channel, inputs: Arrays, outputs: Arrays) -> None:
        _scatter_reduced(channel, op, dict(zip(channel.ranks, inputs)), outputs[0])

    return returned(start(name, group, signature, work, input_list, [output]), async_op)


def reduce_scatter_tensor(
    output: Tensor, input: Tensor, op: ReduceOp = ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Any:
    name = "reduce_scatter_tensor"
    if (group := entered(name, group)) is None:
        return None
    _check_whole(name, group, input, output)
    sizes = [output.numel()] * group.size()

    def work(channel: Channel, inputs: Arrays, outputs: Arrays) -> None:
        _scatter_reduced(channel, op, dict(zip(channel.ranks, _cut(inputs[0], sizes))), outputs[0])

    return returned(start(name, group, _reduction(name, op, output), work, [input], [output]), async_op)


def _all_to_all(channel: Channel, inputs: Arrays, outputs: Arrays) -> None:
    _check_pairs(channel, inputs, outputs)
    _move(channel, dict(zip(channel.ranks, inputs)), dict(zip(channel.ranks, outputs)))


def all_to_all(
    output_tensor_list: list[Tensor], input_tensor_list: list[Tensor], group: Any = None, async_op: bool = False
) -> Any:
    if (group := entered("all_to_all", group)) is None:
        return None
    _check_list("all_to_all", group, input_tensor_list)
    _check_list("all_to_all", group, output_tensor_list, input_tensor_list[0])
    signature = f"dtype={input_tensor_list[0].dtype}"
    handle = start("all_to_all", group, signature, _all_to_all, input_tensor_list, output_tensor_list)
    return returned(handle, async_op)


def _part_sizes(tensor: Tensor, rows: Sequence[int] | None, count: int) -> list[int]:
    length = tensor.shape[0] if tensor.ndim else -1
    rows = list(rows or [length // count] * count)
    if len(rows) != count or sum(rows) != length or min(rows) < 0:
        raise RuntimeError(
            f"all_to_all_single: cannot cut the shape {tuple(tensor.shape)} for {count} ranks into the rows {rows}"
        )
    return [each * math.prod(tensor.shape[1:]) for each in rows]


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    name = "all_to_all_single"
    check_tensors(name, output, input)
    if (group := entered(name, group)) is None:
        return None
    sent = _part_sizes(input, input_split_sizes, group.size())
    received = _part_sizes(output, output_split_sizes, group.size())

    def work(channel: Channel, inputs: Arrays, outputs: Arrays) -> None:
        _all_to_all(channel, _cut(inputs[0], sent), _cut(outputs[0], received))

    return returned(start(name, group, f"dtype={input.dtype}", work, [input], [output]), async_op)


def barrier(group: Any = None, async_op: bool = False, device_ids: Any = None) -> Any:
    """Blocks until every rank has called it, and the collectives before it are done."""
    if (group := entered("barrier", group)) is None or world.is_imagined:
        return None
    # The ranks' handshake is all there is to do.
    handle = start("barrier", group, "", lambda *_: None)
    if not async_op:
        handle.wait()
        deliver()
    return returned(handle, async_op)
