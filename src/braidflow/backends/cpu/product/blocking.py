"""Cuts a product into tasks and cache-sized blocks. It depends on the machine, never on the thread setting."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from braidflow.backends.cpu.product.leanings import leanings
from braidflow.backends.cpu.product.tile import Tile
from braidflow.core.shapes import ceil_divide, round_up
from braidflow.kernel.targets.processor import Target
from braidflow.runtime.limits import usable_cores

# Multiply-adds in a task: some tens of microseconds, so that the threads finish close together.
_TASK_PRODUCTS = 1 << 22
# Rows over which packing a block of the right operand costs about 2%.
_ROWS_PER_PACKING = 384
# The packed block's part of the core's cache; the rest holds the other operand and the result as they stream by.
_CACHE_SHARE = 0.3
# Where the other operand is packed in short strips, it needs less.
_TRANSPOSED_CACHE_SHARE = 0.5
# Steps summed between two visits to a tile of the result.
_POINT_BLOCK = 128
# How many ways a dimension may be cut.
_PARTS = sorted(odd << power for odd in (1, 3) for power in range(10))
_MOST_ROWS = 2048
# In multiply-adds: packing an element, and writing and reading an element of a piece's result.
_PACKING_COST, _PIECE_COST = 40, 40
# Threads run unevenly, so the last finishes about this many tasks late.
_STRAGGLE = 0.2
# The rows of a task stay in the cache while the panels of a packed weight pass by.
_MOST_PREPACKED_ROWS = 100
# The least that a task streams, and the most sums that it keeps in the first cache for each row.
_STREAMED_ELEMENTS, _MOST_STREAMED_COLUMNS = 1 << 16, 2048

_cores = functools.cache(usable_cores)


class Blocking(NamedTuple):
    rows: int
    columns: int
    depth: int
    # How many points each of the separately summed pieces has.
    piece: int = 0


def even_block(size: int, most: int, unit: int) -> int:
    """The size of equal blocks of at most about `most`, in whole units."""
    return round_up(ceil_divide(size, ceil_divide(size, max(most // unit, 1) * unit)), unit) if size else unit


def wanted_tasks(products: int) -> int:
    return max(1, int(leanings().tasks * min(8 * _cores(), products // (_TASK_PRODUCTS // 8))))


def _room(target: Target, tile: Tile, share: float = _CACHE_SHARE) -> int:
    """The elements in a packed block."""
    return int(target.cache_bytes * share * leanings().cache) // tile.word.itemsize * tile.step


def block_product(target: Target, tile: Tile, batches: int, rows: int, columns: int, taps: int, run: int) -> Blocking:
    room, taps = _room(target, tile), max(taps, 1)
    depth = even_block(run, room // (taps * tile.columns), tile.lanes * tile.step)
    column_block = even_block(columns, room // (taps * min(depth, run or 1)), tile.columns)
    wanted = ceil_divide(wanted_tasks(batches * rows * columns * taps * run), batches)
    if rows < _ROWS_PER_PACKING * wanted:
        # Too few rows to share out: each thread takes its own columns, so that none are packed twice.
        row_parts = max(1, rows // _ROWS_PER_PACKING)
        column_block = even_block(columns, min(column_block, columns * row_parts // wanted), tile.columns)
    if depth < run:
        most_rows = _ROWS_PER_PACKING
    else:
        most_rows = _TASK_PRODUCTS * tile.step // (column_block * taps * (run or 1))
        # Rounded down to whole tiles, a product that wants one task would get two, and wake the pool.
        share = round_up(rows * ceil_divide(columns, column_block) // wanted, tile.rows)
        most_rows = min(most_rows, max(share, tile.rows))
    most_rows = int(most_rows * leanings().rows)
    return Blocking(even_block(rows, min(most_rows, 1024, 2**15 // taps), tile.rows), column_block, depth)


def block_transposed(
    target: Target, tile: Tile, batches: int, rows: int, columns: int, points: int, is_whole: bool = False
) -> Blocking:
    """The cheapest of a few cuts. Each block of rows packs the right operand again, and each of columns the left.

    A sum that `is_whole` is not cut into pieces.
    """
    most_points = int(_POINT_BLOCK * leanings().points) * tile.step
    most_columns = _room(target, tile, _TRANSPOSED_CACHE_SHARE) // even_block(points, most_points, tile.step)
    cores = min(_cores(), wanted_tasks(batches * rows * columns * points))

    def cost(cut: Blocking) -> float:
        pieces = ceil_divide(points, cut.piece)
        tasks = batches * pieces * ceil_divide(rows, cut.rows) * ceil_divide(columns, cut.columns)
        own = min(cut.rows, rows) * cut.columns * cut.piece
        packing = _PACKING_COST * cut.piece * (cut.rows / 2 + cut.columns)
        summing = _PIECE_COST * cut.rows * cut.columns * (pieces > 1)
        return (own + packing + summing) * (ceil_divide(tasks, cores) + _STRAGGLE * (cores > 1))

    parts = [count for count in _PARTS if count <= 8 * cores]
    cuts = {
        Blocking(
            even_block(
                rows, min(ceil_divide(rows, row_parts) + tile.strip.columns - 1, _MOST_ROWS), tile.strip.columns
            ),
            even_block(columns, min(ceil_divide(columns, column_parts) + tile.columns - 1, most_columns), tile.columns),
            even_block(ceil_divide(points, pieces), most_points, tile.step),
            ceil_divide(points, pieces),
        ): None
        for row_parts, column_parts, pieces in itertools.product(parts, parts, [1] if is_whole else parts)
        if row_parts * column_parts * pieces <= 8 * cores
    }
    return sorted(cuts, key=cost)[: 1 + leanings().cut][-1]


def block_prepacked(target: Target, tile: Tile, groups: int, rows: int, columns: int, steps: int) -> tuple[int, int]:
    """A task's rows and columns. Where there are rows enough, each thread keeps its own from layer to layer.

    Cores that do not share a cache pay more for each other's results than for reading all the weights.
    """
    panels, panel_bytes = ceil_divide(columns, tile.columns), steps * tile.columns * tile.word.itemsize
    wanted = ceil_divide(wanted_tasks(groups * rows * columns * steps), groups)
    most_rows = int(_MOST_PREPACKED_ROWS * leanings().rows)
    if panels * panel_bytes <= target.cache_bytes * _CACHE_SHARE * leanings().cache and rows >= 4 * tile.rows * wanted:
        return even_block(rows, min(rows // wanted, most_rows), tile.rows), panels * tile.columns
    row_parts = max(ceil_divide(rows, most_rows), min(ceil_divide(wanted, 2 * panels), rows // (8 * tile.rows)))
    if row_parts > _cores():
        row_parts = round_up(row_parts, _cores())
    column_parts = min(panels, ceil_divide(wanted, row_parts))
    return round_up(ceil_divide(rows, row_parts), tile.rows), ceil_divide(panels, column_parts) * tile.columns


def block_streamed(depth: int, columns: int, transposes: bool) -> int:
    """A task's columns. Where the matrix runs along them, a narrow block would read memory in short pieces."""
    tasks = min((8 if transposes else 1) * _cores(), ceil_divide(depth * columns, _STREAMED_ELEMENTS))
    return even_block(columns, min(ceil_divide(columns, tasks) + 15, _MOST_STREAMED_COLUMNS), 16)
