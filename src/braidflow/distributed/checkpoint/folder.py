"""A checkpoint's folder: an index, and the shard files of the save that wrote it."""

from __future__ import annotations

import json
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from braidflow.core import world
from braidflow.distributed import groups
from braidflow.distributed.checkpoint.index import SHARD, check
from braidflow.serialization.files import FileName, FormatError, replacing

INDEX, FORMAT, VERSION = "index.json", "braidflow sharded checkpoint", 1
# What `replacing` leaves of our files when its process is killed.
_UNFINISHED = re.compile(rf"\.({SHARD.pattern}|{re.escape(INDEX)})\.[0-9a-f]+\.tmp")


class FileSystemReader:
    """PyTorch's longer way to name the folder."""

    def __init__(self, path: FileName) -> None:
        self.path = path


class FileSystemWriter(FileSystemReader):
    """PyTorch's longer way to name the folder."""


def named(name: str, checkpoint_id: FileName | None, storage: FileSystemReader | None) -> Path:
    path = getattr(storage, "path", None) if checkpoint_id is None else checkpoint_id
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name}: checkpoint_id must be the path of a folder, but got {path!r}")
    return Path(path)


def participants(process_group: Any, no_dist: bool) -> Sequence[int]:
    if no_dist:
        return [world.rank()]
    return groups.get_process_group_ranks(process_group)


def shard_name(save_id: str, rank: int) -> str:
    return f"{save_id}-rank{rank}.shard"


def _checksum(contents: Any) -> int:
    return zlib.crc32(json.dumps(contents, separators=(",", ":")).encode())


def commit(folder: Path, save_id: str, contents: dict[str, Any]) -> None:
    """Replacing the index is the one step that makes the new checkpoint count. Only then do older shards go."""
    index = {"format": FORMAT, "version": VERSION, "checksum": _checksum(contents), "contents": contents}
    with replacing(folder / INDEX) as temporary:
        temporary.write_text(json.dumps(index, separators=(",", ":")) + "\n")
    for path in folder.iterdir():
        if (SHARD.fullmatch(path.name) and not path.name.startswith(save_id)) or _UNFINISHED.fullmatch(path.name):
            path.unlink()


def read_index(folder: Path) -> dict[str, Any]:
    path = folder / INDEX
    if not path.is_file():
        remedy = "read a single file with braidflow.load" if folder.is_file() else "no save to it has finished"
        raise FileNotFoundError(f"{folder} is not a sharded checkpoint, as it has no {INDEX}: {remedy}")
    try:
        index = json.loads(path.read_bytes())
        checksum = _checksum(index.get("contents")) if isinstance(index, dict) else None
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is truncated or damaged: {error}") from error
    if not isinstance(index, dict) or index.get("format") != FORMAT:
        raise FormatError(f"{path} is not the index of a {FORMAT}")
    if index.get("version") != VERSION:
        raise FormatError(
            f"{path} has version {index.get('version')!r} of the format, not {VERSION}; upgrade braidflow"
        )
    if index.get("checksum") != checksum:
        raise FormatError(f"{path} is damaged: its checksum does not match")
    try:
        check(index.get("contents"))
    except ValueError as error:
        raise FormatError(f"{path} is damaged: {error}") from None
    return index["contents"]
