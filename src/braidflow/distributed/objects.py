"""Collectives on Python objects. They block, and unpickle what the job's other ranks send."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from braidflow.core import world
from braidflow.distributed.groups import ProcessGroup, member
from braidflow.distributed.work import entered, start
from braidflow.runtime.communicator import Channel

__all__ = ["all_gather_object", "broadcast_object_list", "gather_object", "scatter_object_list"]


def _run(name: str, group: ProcessGroup, signature: str, work: Callable[[Channel], list[bytes]]) -> list[Any]:
    """Pickling a tensor runs ops, which the host thread must not do: so it sees only bytes."""
    found: list[bytes] = []
    start(name, group, signature, lambda channel, *_: found.extend(work(channel))).wait()
    return [pickle.loads(each) for each in found]


def _check_list(name: str, argument: str, given: Any, length: int) -> None:
    if not isinstance(given, list) or len(given) != length:
        found = f"one of {len(given)}" if isinstance(given, list) else type(given).__name__
        raise ValueError(f"{name}: {argument} must be a list of {length} items, but got {found}")


def all_gather_object(object_list: list[Any], obj: Any, group: Any = None) -> None:
    if (group := entered("all_gather_object", group)) is not None:
        _check_list("all_gather_object", "object_list", object_list, group.size())
        data = pickle.dumps(obj)
        object_list[:] = _run("all_gather_object", group, "", lambda channel: channel.share(data))


def gather_object(
    obj: Any,
    object_gather_list: Any = None,
    dst: int | None = None,
    group: Any = None,
    group_dst: int | None = None,
) -> None:
    name = "gather_object"
    if (group := entered(name, group)) is None:
        return
    root, data = member(name, group.ranks, dst, group_dst, default=0), pickle.dumps(obj)
    if world.rank() == root:
        _check_list(name, "object_gather_list", object_gather_list, group.size())
    elif object_gather_list:
        raise ValueError(f"{name}: only rank {root} may give the object_gather_list")
    if found := _run(name, group, f"dst={root}", lambda channel: channel.gather(data, root)):
        object_gather_list[:] = found


def broadcast_object_list(
    object_list: list[Any], src: int | None = None, group: Any = None, device: Any = None, group_src: int | None = None
) -> None:
    name = "broadcast_object_list"
    if (group := entered(name, group)) is None:
        return
    root = member(name, group.ranks, src, group_src, default=0)
    data = [pickle.dumps(list(object_list))] * group.size() if world.rank() == root else []

    def work(channel: Channel) -> list[bytes]:
        received = channel.scatter(data, root)
        return [] if data else [received]

    if found := _run(name, group, f"{len(object_list)} objects, src={root}", work):
        object_list[:] = found[0]


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Any = None,
    src: int | None = None,
    group: Any = None,
    group_src: int | None = None,
) -> None:
    name = "scatter_object_list"
    if (group := entered(name, group)) is None:
        return
    if not isinstance(scatter_object_output_list, list) or not scatter_object_output_list:
        raise ValueError(f"{name}: scatter_object_output_list must be a list of at least one item")
    root, data = member(name, group.ranks, src, group_src, default=0), []
    if world.rank() == root:
        _check_list(name, "scatter_object_input_list", scatter_object_input_list, group.size())
        data = [pickle.dumps(each) for each in scatter_object_input_list]
    scatter_object_output_list[0] = _run(name, group, f"src={root}", lambda channel: [channel.scatter(data, root)])[0]
