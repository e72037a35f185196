"""Shard files hold tiles: boxes of a tensor's elements, each with a checksum, so that any part can be read alone."""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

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


def _damaged(path: Path, entry: dict[str, Any], length: int) -> FormatError:
    return FormatError(f"the shard {path} is truncated or damaged, in the {length} bytes from {entry['offset']}")


def check_files(folder: Path, entries: Iterable[dict[str, Any]], itemsize: int, bounds: Box) -> None:
    """A piece is safe to allocate once its tiles are known to lie within their files."""
    for entry in [each for each in entries if overlap(each["box"], bounds) is not None]:
        path, length = folder / entry["file"], math.prod(sizes(entry["box"])) * itemsize
        if not os.path.isfile(path):
            raise FileNotFoundError(f"the shard {path} is missing; every rank must see the whole folder")
        if entry["offset"] + length > path.stat().st_size:
            raise _damaged(path, entry, length)


def _contents(folder: Path, entry: dict[str, Any], length: int) -> bytes:
    with open(path := folder / entry["file"], "rb") as file:
        file.seek(entry["offset"])
        contents = file.read(length)
    if len(contents) != length or zlib.crc32(contents) != entry["checksum"]:
        raise _damaged(path, entry, length)
    return contents


def read(folder: Path, entries: Iterable[dict[str, Any]], piece: np.ndarray, bounds: Box) -> None:
    """Fills a piece from the tiles that overlap it."""
    for entry in entries:
        if (shared := overlap(tile := entry["box"], bounds)) is not None:
            contents = _contents(folder, entry, math.prod(sizes(tile)) * piece.itemsize)
            values = np.frombuffer(contents, piece.dtype).reshape(sizes(tile))
            piece[relative(shared, bounds)] = values[relative(shared, tile)]
