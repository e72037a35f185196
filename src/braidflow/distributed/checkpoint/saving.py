"""Writes a sharded checkpoint."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from braidflow.core import world
from braidflow.core.sbp import broadcast
from braidflow.distributed.checkpoint import folder as folders
from braidflow.distributed.checkpoint import outline, tiles
from braidflow.ops.global_tensors import moved
from braidflow.serialization.files import FileName, replacing
from braidflow.serialization.ranks import together
from braidflow.sharding.bounds import Box, box
from braidflow.tensor import Tensor, memory

_NAME = "checkpoint.save"


def save(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: FileName | None = None,
    storage_writer: folders.FileSystemWriter | None = None,
    process_group: Any = None,
    no_dist: bool = False,
) -> None:
    """Saves tensors, plain data and `Stateful` objects in a folder that all ranks see. Every rank must call it.

    What is not a global tensor is taken from the first rank that has its key. The folder holds its old checkpoint
    until the new one is whole, and a failure on one rank raises on all.
    """
    world.refuse_if_imagined(_NAME)
    ranks = folders.participants(process_group, no_dist)
    folder = folders.named(_NAME, checkpoint_id, storage_writer)
    outliner = outline.Outliner()

    def survey() -> dict[str, Any]:
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"{_NAME}: expected a dict, like {{'model': model}}, not {type(state_dict).__name__}")
        state = outliner.node(state_dict)
        spread = {name: each for name, each in outliner.tensors.items() if each.is_global}
        for name, tensor in spread.items():
            if not {*tensor.placement.flat} <= {*ranks}:
                raise RuntimeError(f"{_NAME}: {name} is on {tensor.placement}, but only ranks {[*ranks]} are saving")
        folder.mkdir(parents=True, exist_ok=True)
        return {
            "state": state,
            "global": {name: str(tensor._layout.meta) for name, tensor in spread.items()},
            "local": {*outliner.tensors} - {*spread},
            "id": os.urandom(8).hex(),
        }

    surveys = together(_NAME, ranks, survey)
    _check_agreement(ranks, [each["global"] for each in surveys])
    state = functools.reduce(outline.merged, [each["state"] for each in surveys])
    save_id, earlier = surveys[0]["id"], surveys[: ranks.index(world.rank())]
    tensors = {name: each for name, each in outliner.tensors.items() if not any(name in at["local"] for at in earlier)}
    # Every rank must add up partial sums in the same order.
    for name in surveys[0]["global"]:
        tensors[name] = moved(tensors[name], _distribution(tensors[name]).without_partial())
    turns = {name: turn for turn, name in enumerate(surveys[0]["global"])}
    path = folder / folders.shard_name(save_id, world.rank())
    try:
        written = together(_NAME, ranks, lambda: _write_shard(path, tensors, turns))
    except Exception:
        path.unlink(missing_ok=True)
        raise
    together(_NAME, ranks, lambda: _commit(folder, save_id, state, written) if world.rank() == ranks[0] else None)


def _distribution(tensor: Tensor) -> Any:
    return tensor._layout.meta.device


def _check_agreement(ranks: Sequence[int], found: list[dict[str, str]]) -> None:
    for rank, own in zip(ranks, found):
        for name in sorted({*own, *found[0]}):
            if own.get(name) != found[0].get(name):
                first, second = (each.get(name, "no such global tensor") for each in (found[0], own))
                raise RuntimeError(f"{_NAME}: as {name}, rank {ranks[0]} has {first}, but rank {rank} has {second}")


def _own_box(tensor: Tensor, turn: int) -> Box | None:
    """What this rank writes. The ranks that hold copies take turns."""
    if tensor.is_local:
        return tuple([(0, size) for size in tensor.shape])
    place = tensor.placement
    if (coordinates := place.coordinates(world.rank())) is None:
        return None
    holders = place.line(coordinates, [axis for axis, each in enumerate(tensor.sbp) if each is broadcast])
    return box(tensor._layout.meta, world.rank()) if holders[turn % len(holders)] == world.rank() else None


def _write_shard(path: Path, tensors: dict[str, Tensor], turns: dict[str, int]) -> dict[str, Any]:
    """Returns this rank's part of the index."""
    entries = {}
    with replacing(path) as temporary, open(temporary, "wb") as file:
        for name, tensor in tensors.items():
            if (bounds := _own_box(tensor, turns.get(name, 0))) is not None:
                entries[name] = {
                    "dtype": tensor.dtype.name,
                    "shape": list(tensor.shape),
                    "global": tensor.is_global,
                    "tiles": tiles.write(file, path.name, memory.array_view(tensor.to_local()), bounds),
                }
    return entries


def _commit(folder: Path, save_id: str, state: Any, written: list[dict[str, Any]]) -> None:
    tensors: dict[str, Any] = {}
    for entries in written:
        for name, entry in entries.items():
            tensors.setdefault(name, entry | {"tiles": []})["tiles"] += entry["tiles"]
    for name in sorted({tile["file"] for entry in tensors.values() for tile in entry["tiles"]}):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{_NAME}: {name} is not in {folder}; all ranks must save to one shared folder")
    folders.commit(folder, save_id, {"state": state, "tensors": tensors})
