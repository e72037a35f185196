"""Checks the contents of an index before any of it is believed. Each fault is a `ValueError` that names its place."""

from __future__ import annotations

import math
import re
import reprlib
import zlib
from typing import Any

from braidflow.core import dtypes
from braidflow.core.meta import overflows
from braidflow.core.shapes import MOST_DIMENSIONS

SHARD = re.compile(r"[0-9a-f]{16}-rank\d+\.shard")


def _members(value: Any, what: str, **types: type) -> list[Any]:
    for key, kind in types.items():
        if type(value) is not dict or type(value.get(key)) is not kind:
            raise ValueError(f"{what} has no {key!r} of type {kind.__name__}")
    return [value[key] for key in types]


def _are_sizes(values: Any) -> bool:
    return type(values) is list and all(type(each) is int and 0 <= each < 2**63 for each in values)


def _check_node(node: Any, tensors: dict[str, Any]) -> list[Any]:
    """Returns the nodes within it."""
    if not isinstance(node, dict | list):
        return []
    keys = list(node) if isinstance(node, dict) else []
    value: Any = node[keys[0]] if keys else None
    if keys in (["list"], ["tuple"]) and type(value) is list:
        return value
    if type(value) is str and (keys == ["saved"] or (keys == ["tensor"] and value in tensors)):
        return []
    if isinstance(node, dict) and keys in (["dict"], ["dict", "metadata"]) and type(value) is list:
        if all(type(pair) is list and len(pair) == 2 and not isinstance(pair[0], dict | list) for pair in value):
            return [*(each for _, each in value), node.get("metadata")]
    raise ValueError(f"{reprlib.repr(node)} is not plain data, a container or the name of a saved tensor")


def _measure(box: Any) -> int:
    """A volume, with every coordinate scrambled. Only boxes that cover another exactly once add up to its own."""
    return math.prod(
        zlib.crc32(b"%d %d" % (dim, stop)) - zlib.crc32(b"%d %d" % (dim, start))
        for dim, (start, stop) in enumerate(box)
    )


def _check_tensor(name: str, entry: Any) -> list[tuple[str, int, int]]:
    """Returns each tile's file, and where it starts and stops there."""
    dtype, shape, tiles, _ = _members(entry, name, dtype=str, shape=list, tiles=list, **{"global": bool})
    if dtype not in dtypes.BY_NAME:
        raise ValueError(f"{name} has the unknown type {reprlib.repr(dtype)}")
    itemsize, places, measure = dtypes.BY_NAME[dtype].itemsize, [], 0
    if len(shape) > MOST_DIMENSIONS or not _are_sizes(shape) or overflows(shape, dtypes.BY_NAME[dtype]):
        raise ValueError(f"{name} has the impossible shape {reprlib.repr(shape)}")
    for tile in tiles:
        box, file, offset, _ = _members(tile, f"a tile of {name}", box=list, file=str, offset=int, checksum=int)
        if not SHARD.fullmatch(file):
            raise ValueError(f"{name} names {reprlib.repr(file)}, which is no shard's name")
        is_box = len(box) == len(shape) and all(_are_sizes(side) and len(side) == 2 for side in box)
        if offset < 0 or not is_box or not all(start < stop <= size for (start, stop), size in zip(box, shape)):
            raise ValueError(f"{name} of shape {shape} has a tile {reprlib.repr(box)} at {reprlib.repr(offset)}")
        places.append((file, offset, offset + itemsize * math.prod(stop - start for start, stop in box)))
        measure += _measure(box)
    is_whole = sum(stop - start for _, start, stop in places) == itemsize * math.prod(shape)
    if not is_whole or measure != _measure([(0, size) for size in shape]):
        raise ValueError(f"the tiles of {name} do not give each element of its shape, {shape}, exactly once")
    return places


def check(contents: Any) -> None:
    state, tensors = _members(contents, "it", state=dict, tensors=dict)
    nodes = [state]
    while nodes:
        nodes += _check_node(nodes.pop(), tensors)
    # Tiles that shared their bytes would let a small folder fill any memory.
    places = sorted(place for name, entry in tensors.items() for place in _check_tensor(name, entry))
    for (file, _, stop), (next_file, start, _) in zip(places, places[1:]):
        if file == next_file and start < stop:
            raise ValueError(f"two tiles share byte {start} of {file}")
