"""Many tensors in one collective. Large ones travel from where they lie, and small ones are packed together."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

import numpy as np

from braidflow.core import world
from braidflow.distributed.groups import ProcessGroup
from braidflow.runtime import communicator
from braidflow.tensor import Tensor, memory
from braidflow.tensor.staging import Staging

NAME = "DistributedDataParallel"
# Below this, two copies cost less than a collective of its own.
_LARGE_BYTES = 1 << 18


def _packed(arrays: Sequence[np.ndarray], change: Callable[[np.ndarray], None], writes: bool = True) -> None:
    """Applies `change`, which works in place on a flat array, to all the elements. Only sizes decide the calls."""
    packs = collections.defaultdict(list)
    for at, array in enumerate(arrays):
        packs[at if array.nbytes >= _LARGE_BYTES else str(array.dtype)].append(array)
    for pack in packs.values():
        is_direct = len(pack) == 1 and pack[0].flags.c_contiguous
        flat, start = pack[0].reshape(-1) if is_direct else np.concatenate(pack, axis=None), 0
        change(flat)
        for array in pack if writes and not is_direct else ():
            array[...] = flat[start : start + array.size].reshape(array.shape)
            start += array.size


def broadcast(group: ProcessGroup, what: str, tensors: Sequence[Tensor]) -> None:
    """Gives the tensors the values of the group's first rank. As in PyTorch, their versions stay."""
    root, staging = group.ranks[0], Staging()
    receives = world.rank() != root
    tensors = [staging.target(each) if receives else staging.source(each) for each in tensors]
    arrays, storages = [memory.later_array(each) for each in tensors], list({each._storage for each in tensors})

    def work(channel: communicator.Channel) -> None:
        _packed([array() for array in arrays], lambda flat: channel.broadcast(flat, root), receives)

    signature = f"{len(tensors)} {what} of {sum(each.nbytes for each in tensors)} bytes"
    read, updated = ([], storages) if receives else (storages, [])
    communicator.submit(f"{NAME}'s broadcast", group.ranks, signature, work, read, updated, timeout=group.timeout)
    staging.deliver()


def _memory_order(array: np.ndarray) -> tuple[int, ...]:
    return tuple(sorted(range(array.ndim), key=lambda dim: -array.strides[dim] * (array.shape[dim] > 1)))


class Averaging:
    """Queues the averaging of one bucket's gradients, in place. Those that no rank has `used` are left alone.

    After `wait`, `used_somewhere`, `used_everywhere` and `is_stale` say what the ranks have told each other.
    An accelerator's gradients change only at `staging.deliver()`.
    """

    def __init__(
        self, group: ProcessGroup, signature: str, gradients: Sequence[Tensor], used: Sequence[bool], is_stale: bool
    ) -> None:
        self.gradients, self.is_stale = gradients, is_stale
        self.used_somewhere = self.used_everywhere = used
        self.staging = Staging()
        self._stand_ins = [self.staging.target(each, is_read=True) for each in gradients if group.size() > 1]
        self._arrays = [memory.later_array(each) for each in self._stand_ins]
        if group.size() > 1:
            storages = list({each._storage for each in self._stand_ins})
            communicator.submit(
                f"{NAME}'s all_reduce", group.ranks, signature, self._run, updated=storages, timeout=group.timeout
            )

    def _run(self, channel: communicator.Channel) -> None:
        arrays = [array() for array in self._arrays]
        # Private layouts may differ between ranks, as when one alone has read a weight through NumPy.
        orders = [_memory_order(each) for each in arrays]
        facts = np.array([self.used_somewhere, [hash(each) >> 1 for each in orders], [self.is_stale] * len(arrays)])
        extremes = np.concatenate([facts, -facts], axis=None)
        channel.all_reduce(extremes, extremes, np.maximum)
        most, least = extremes.reshape(2, 3, -1)
        self.used_somewhere, self.used_everywhere = (most[0] > 0).tolist(), (least[0] < 0).tolist()
        self.is_stale = bool(most[2, 0])
        views = [
            array.transpose(order) if agreed else array
            for array, order, agreed, used in zip(arrays, orders, most[1] == -least[1], self.used_somewhere)
            if used
        ]
        _packed(views, lambda flat: channel.all_reduce(flat, flat, average=True))

    def wait(self) -> None:
        for gradient in self._stand_ins:
            gradient._storage.wait(False)
