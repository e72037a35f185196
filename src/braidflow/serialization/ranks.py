"""Saving and loading on many ranks: they succeed or fail together, and one of them may hold the file for all."""

from __future__ import annotations

import builtins
import io
import pickle
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from braidflow.core import devices, world
from braidflow.core.meta import Layout, TensorMeta
from braidflow.core.placement import Distribution, placement
from braidflow.core.sbp import broadcast
from braidflow.ops.adoption import identity
from braidflow.ops.global_tensors import from_piece, moved
from braidflow.runtime import communicator
from braidflow.serialization.files import FormatError
from braidflow.tensor import Tensor, memory


def together(name: str, ranks: Sequence[int], work: Callable[[], Any]) -> list[Any]:
    """What `work`, which must not communicate, returns on each rank. If it raises on one, this raises on all."""
    try:
        result = work()
    except Exception as error:
        kinds = type(error).__mro__
        kind = next(each for each in kinds if each is FormatError or getattr(builtins, each.__name__, None) is each)
        is_plain = kind is not Exception and not issubclass(kind, UnicodeError)
        communicator.share(name, ranks, (kind if is_plain else RuntimeError, str(error)))
        raise
    answers = communicator.share(name, ranks, (None, result))
    for rank, (failure, message) in zip(ranks, answers):
        if failure is not None:
            raise failure(f"{name} failed on rank {rank}: {message}")
    return [value for _, value in answers]


def _only_on(name: str, rank: int) -> Distribution:
    """Checks that all ranks name the same one."""
    asked = communicator.share(name, range(world.size()), rank)
    if any(each != rank for each in asked):
        raise ValueError(f"{name} must be the same on every rank, but they give {asked}")
    if type(rank) is not int or not 0 <= rank < world.size():
        raise ValueError(f"{name} must be a rank from 0 to {world.size() - 1}, but got {rank!r}")
    return Distribution(placement("cpu", [rank]), [broadcast])


def refuse_global(tensor: Tensor) -> Tensor:
    if tensor.is_global:
        raise RuntimeError(
            f"save: found a global tensor ({tensor._layout.meta}). Call save(..., global_dst_rank=0) on every rank "
            "for one file, or distributed.checkpoint.save for a piece from each rank."
        )
    return tensor


def save_on(rank: int, prepare: Callable[[Callable[[Tensor], Tensor]], Callable[[], None]]) -> None:
    """`prepare` gets what gives a local stand-in for each tensor, and returns what writes once those are filled."""
    where, everyone = _only_on("save: global_dst_rank", rank), range(world.size())
    writes = world.rank() == rank
    pairs: dict[Hashable, tuple[Tensor, Tensor]] = {}
    write = None

    def stand_in(tensor: Tensor) -> Tensor:
        if tensor.is_local:
            return tensor
        if identity(tensor) not in pairs:
            device = devices.CPU if writes and not tensor.is_meta else devices.META
            pairs[identity(tensor)] = tensor.detach(), memory.allocate(Layout(tensor._layout.meta.on(device)), "save")
        return pairs[identity(tensor)][1].detach().requires_grad_(tensor.requires_grad)

    def survey() -> list[str]:
        nonlocal write
        write = prepare(stand_in)
        return [str(tensor._layout.meta) for tensor, _ in pairs.values()]

    found = together("save", everyone, survey)
    for other, metas in enumerate(found):
        if metas != found[0]:
            first, second = next(pair for pair in zip([*found[0], "no more"], [*metas, "no more"]) if len({*pair}) > 1)
            raise RuntimeError(
                f"save: every rank must give the same global tensors, but rank 0 has {first} where rank {other} has "
                f"{second}"
            )
    for tensor, local in pairs.values():
        if not tensor.is_meta:
            whole = moved(tensor, where).to_local()
            if writes:
                local.copy_(whole)
    together("save", everyone, lambda: write() if write and writes else None)


class _Outliner(pickle.Pickler):
    """Pickles all but the tensors' values, which stay in `values`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.values: dict[Hashable, tuple[int, Tensor]] = {}

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, Tensor):
            return None
        index, _ = self.values.setdefault(identity(obj), (len(self.values), obj))
        return id(obj), index, type(obj), obj.requires_grad, vars(obj)


def load_on(rank: int, read: Callable[[], Any]) -> Any:
    """What `read` gives on one rank, on all of them, with tensors that are global and live on that rank."""
    where = _only_on("load: global_src_rank", rank)
    pieces: list[Tensor] = []

    def outline() -> tuple[bytes, list[Any]] | None:
        if world.rank() != rank:
            return None
        outliner = _Outliner(file := io.BytesIO())
        outliner.dump(read())
        pieces.extend(tensor.detach() for _, tensor in outliner.values.values())
        return file.getvalue(), [(tuple(each.shape), each.dtype, each.device.type) for each in pieces]

    pickled, described = together("load", range(world.size()), outline)[rank]
    # Each piece is dropped as soon as it has been copied.
    pieces.reverse()
    values = []
    for shape, element, kind in described:
        meta = TensorMeta(shape, element, Distribution(where.placement.of_type(kind), where.sbp))
        piece = pieces.pop() if pieces else memory.allocate(Layout(meta.on(devices.META)))
        values.append(from_piece(piece, Layout(meta)))
    made: dict[int, Tensor] = {}

    class Filler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Tensor:
            key, index, cls, requires_grad, attributes = reference
            if key not in made:
                made[key] = Tensor._make_subclass(cls, values[index], requires_grad)
                vars(made[key]).update(attributes)
            return made[key]

    return Filler(io.BytesIO(pickled)).load()
