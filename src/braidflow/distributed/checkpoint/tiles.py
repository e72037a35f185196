"""Shard files hold tiles: boxes of a tensor's elements, each with a checksum, so that any part can be read alone."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from braidflow.distributed.checkpoint.folder import SHARD
from braidflow.serialization.files import FormatError
from braidflow.sharding.bounds import Box, overlap, relative, sizes

TILE_BYTES = 1 << 20


def _cut(bounds: Box, itemsize: int) -> Iterator[Box]:
    """Halving the longest side keeps tiles near cubes, so a reader wastes little whichever dimension it splits."""
    shape = sizes(bounds)
    if math.prod(shape) * itemsize <= TILE_BYTES:
        yield from [bounds] if all(shape) else []
        return
    dim = shape.index(max(shape))
    start, stop = bounds[dim]
    for half in ((start, (start + stop) // 2), ((start + stop) // 2, stop)):
        yield from _cut((*bounds[:dim], half, *bounds[dim + 1 :]), itemsize)


def write(file: IO[bytes], name: str, piece: np.ndarray, bounds: Box) -> list[dict[str, Any]]:
    """Appends a piece, and returns its tiles' entries for the index."""
    entries = []
    for tile in _cut(bounds, piece.itemsize):
        contents = piece[relative(tile, bounds)].tobytes()
        entries.append({"box": tile, "file": name, "offset": file.tell(), "checksum": zlib.crc32(contents)})
        file.write(contents)
    return entries


def _contents(folder: Path, entry: dict[str, Any], length: int) -> bytes:
    if not SHARD.fullmatch(entry["file"]):
        raise FormatError(f"the index in {folder} names {entry['file']!r}, which is no shard's name")
    path = folder / entry["file"]
    if not path.is_file():
        raise FileNotFoundError(f"the shard {path} is missing; every rank must see the whole folder")
    with open(path, "rb") as file:
        file.seek(entry["offset"])
        contents = file.read(length)
    if len(contents) != length or zlib.crc32(contents) != entry["checksum"]:
        raise FormatError(f"the shard {path} is truncated or damaged, in the {length} bytes from {entry['offset']}")
    return contents


def read(folder: Path, entries: Iterable[dict[str, Any]], piece: np.ndarray, bounds: Box) -> None:
    """Fills a piece from the tiles that overlap it."""
    filled = 0
    for entry in entries:
        tile = tuple(map(tuple, entry["box"]))
        if (shared := overlap(tile, bounds)) is not None:
            contents = _contents(folder, entry, math.prod(sizes(tile)) * piece.itemsize)
            values = np.frombuffer(contents, piece.dtype).reshape(sizes(tile))
            piece[relative(shared, bounds)] = values[relative(shared, tile)]
            filled += math.prod(sizes(shared))
    if filled != piece.size:
        raise FormatError(f"the index in {folder} is damaged: its tiles give {filled} of {piece.size} elements")
