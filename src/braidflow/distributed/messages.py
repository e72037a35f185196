"""Sending from one rank to another. A send is buffered: it completes without waiting for its receiver."""

from __future__ import annotations

import collections
import operator
import pickle
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np

from braidflow.core import world
from braidflow.distributed.groups import ProcessGroup, member
from braidflow.distributed.work import Work, check_tensors, deliver, described, entered
from braidflow.runtime import communicator, job, sites
from braidflow.runtime.attendance import Call
from braidflow.tensor import Tensor, memory
from braidflow.tensor.staging import Staging

__all__ = ["P2POp", "batch_isend_irecv", "irecv", "isend", "recv", "recv_object_list", "send", "send_object_list"]

_OBJECTS = "objects"


class _Receipt(Work):
    """It enters the host's queue only when it is needed: waiting there, it would hold up the sends behind it."""

    def __init__(self, call: Call, subject: Hashable, accept: Callable[..., None], outputs: Sequence[Tensor]) -> None:
        super().__init__(outputs)
        job.require(call.name)
        self._call, self._subject, self._accept = call, subject, accept
        stand_ins = [self._staging.target(each) for each in outputs]
        self._updated = [each._storage for each in stand_ins]
        self._arrays = [memory.later_array(each) for each in stand_ins]
        self._senders = tuple(rank for rank in call.ranks if rank != world.rank())
        self._sender: list[int] = []
        self._line = _unqueued[self._senders, subject]
        self._line.append(self)

    def _queue(self) -> None:
        """Earlier receipts of the same kind go first, as they get the earlier messages."""
        while self in self._line:
            self._line.popleft()._submit()

    def _submit(self) -> None:
        accept, found, arrays = self._accept, self._sender, self._arrays

        def arrived(sender: int, site: sites.Site, value: Any) -> None:
            found.append(sender)
            accept(sender, site, value, *(array() for array in arrays))

        self._is_done = communicator.submit_receive(self._call, self._subject, arrived, self._updated, self._token)

    def is_completed(self) -> bool:
        if self in self._line and communicator.has_messages(self._senders, self._subject, self._line.index(self) + 1):
            self._queue()
        return super().is_completed()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not timeout:
            self._queue()
        return super().wait(timeout)

    def source_rank(self) -> int:
        self.wait()
        return self._sender[0]


_unqueued: dict[Hashable, collections.deque[_Receipt]] = collections.defaultdict(collections.deque)


def _peer(name: str, group: ProcessGroup, rank: int | None, position: int | None) -> int:
    if (peer := member(name, group.ranks, rank, position)) == world.rank():
        raise ValueError(f"{name}: the other rank must not be this one, {peer}")
    return peer


def _send(
    name: str, group: ProcessGroup, peer: int, tag: Hashable, value: Callable[[], Any], inputs: Sequence[Tensor] = ()
) -> Work:
    handle, read = Work(), [each._storage for each in inputs]
    handle._is_done = communicator.submit_send(name, peer, (hash(group.ranks), tag), value, read, handle._token)
    return handle


def _receive(
    name: str,
    group: ProcessGroup,
    source: tuple[int | None, int | None],
    tag: Hashable,
    accept: Callable[..., None],
    outputs: Sequence[Tensor] = (),
) -> _Receipt:
    ranks = group.ranks if source == (None, None) else sorted([world.rank(), _peer(name, group, *source)])
    if len(ranks) == 1:
        raise ValueError(f"{name}: the group has no other rank to receive from")
    call = Call(name, ranks, ", ".join([*map(described, outputs), f"tag={tag}"]), sites.call_site(), group.timeout)
    return _Receipt(call, (hash(group.ranks), tag), accept, outputs)


def isend(tensor: Tensor, dst: int | None = None, group: Any = None, tag: int = 0, group_dst: int | None = None) -> Any:
    check_tensors("send", tensor)
    if (group := entered("send", group)) is None:
        return None
    deliver([tensor])
    tensor = Staging.source(tensor)
    array, facts = memory.later_array(tensor), (tensor.numel(), str(tensor.dtype), described(tensor))

    def value() -> tuple[Any, ...]:
        return *facts, np.ascontiguousarray(array()).reshape(-1).view(np.uint8)

    return _send("send", group, _peer("send", group, dst, group_dst), operator.index(tag), value, [tensor])


def irecv(tensor: Tensor, src: int | None = None, group: Any = None, tag: int = 0, group_src: int | None = None) -> Any:
    """The tensor has its new values only after `wait`, or once `is_completed` is true."""
    check_tensors("recv", tensor)
    if (group := entered("recv", group)) is None:
        return None
    deliver([tensor])
    wanted, own = (tensor.numel(), str(tensor.dtype)), described(tensor)
    here = sites.call_site()

    def accept(sender: int, site: sites.Site, value: tuple[Any, ...], place: np.ndarray) -> None:
        if value[:2] != wanted:
            raise RuntimeError(
                f"{job.DISAGREEMENT}:\n  rank {sender}: send({value[2]}) at {site}\n"
                f"  rank {world.rank()}: recv({own}) at {here}\n"
            )
        place[...] = value[3].view(place.dtype).reshape(place.shape)

    return _receive("recv", group, (src, group_src), operator.index(tag), accept, [tensor])


def send(tensor: Tensor, dst: int | None = None, group: Any = None, tag: int = 0, group_dst: int | None = None) -> None:
    isend(tensor, dst, group, tag, group_dst)


def recv(tensor: Tensor, src: int | None = None, group: Any = None, tag: int = 0, group_src: int | None = None) -> int:
    """Returns the sender's rank. Without `src`, any rank may be that."""
    receipt = irecv(tensor, src, group, tag, group_src)
    return -1 if receipt is None else receipt.source_rank()


def send_object_list(
    object_list: list[Any], dst: int | None = None, group: Any = None, device: Any = None, group_dst: int | None = None
) -> None:
    name = "send_object_list"
    if (group := entered(name, group)) is not None:
        data = pickle.dumps(list(object_list))
        _send(name, group, _peer(name, group, dst, group_dst), _OBJECTS, lambda: data)


def recv_object_list(
    object_list: list[Any], src: int | None = None, group: Any = None, device: Any = None, group_src: int | None = None
) -> int:
    name = "recv_object_list"
    if (group := entered(name, group)) is None:
        return -1
    found: list[bytes] = []
    sender = _receive(name, group, (src, group_src), _OBJECTS, lambda _, __, data: found.append(data)).source_rank()
    if len(objects := pickle.loads(found[0])) != len(object_list):
        raise RuntimeError(f"{name}: rank {sender} sent {len(objects)} objects, but the list holds {len(object_list)}")
    object_list[:] = objects
    return sender


class P2POp:
    def __init__(
        self,
        op: Callable[..., Any],
        tensor: Tensor,
        peer: int | None = None,
        group: Any = None,
        tag: int = 0,
        group_peer: int | None = None,
    ) -> None:
        if getattr(op, "__wrapped__", op) not in (isend, irecv):
            raise ValueError(f"P2POp: op must be distributed.isend or distributed.irecv, but got {op!r}")
        self.op, self.tensor, self.peer = op, tensor, peer
        self.group, self.tag, self.group_peer = group, tag, group_peer


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    return [each.op(each.tensor, each.peer, each.group, each.tag, each.group_peer) for each in p2p_op_list]
