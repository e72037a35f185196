"""The microkernel: a tile of the result held in registers while one operand is broadcast against the other."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.core.shapes import ceil_divide
from braidflow.kernel import Builder, Pointer, Value
from braidflow.kernel.math import fma, minimum, pair_dot, quad_dot, select
from braidflow.kernel.targets.processor import Target

# Each row needs a general register for its address.
_MOST_ROWS = 8
# A core that runs two threads is short of instruction slots, so the loop's own instructions count.
UNROLLED = 4

# Where a row of the result starts; and the left operand's word at (row, k + ahead). With `ahead` kept apart,
# an unrolled loop's addresses differ by constants whatever LLVM makes of the loop.
Lines = Callable[[int | Value], Pointer]
Reader = Callable[[int, Value, int], Value]


class Tile(NamedTuple):
    """`dtype` is that of the sums. A step multiplies words: one such value, or two bfloat16 or four bytes along k."""

    dtype: dtype
    rows: int
    vectors: int
    lanes: int
    paired: bool = False
    of_bytes: bool = False

    @property
    def word(self) -> dtypes.dtype:
        return dtypes.int32 if self.paired else self.dtype

    @property
    def step(self) -> int:
        """The elements in a word."""
        return 4 if self.of_bytes else 2 if self.paired else 1

    def steps(self, depth: Any) -> Any:
        return (depth + (self.step - 1)) >> (self.step // 2) if self.step > 1 else depth

    @property
    def strip(self) -> Tile:
        """The shape of a packed left operand's panels: whole vectors, and the rows of whole tiles."""
        return self._replace(vectors=math.lcm(self.rows, self.lanes, 24 if self.rows < 6 else 1) // self.lanes)

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def heights(self) -> list[int]:
        """The row counts that get code of their own, so that a last, short tile wastes little."""
        return sorted({ceil_divide(self.rows * thirds, 3) for thirds in (1, 2, 3)})


def is_paired(target: Target, element: dtype) -> bool:
    return element is dtypes.bfloat16 and target.multiplies_pairs


def choose_tile(target: Target, element: dtype, columns: int, place: int = 0) -> Tile:
    """The tile that wastes least on this many columns, or the one so many places behind it.

    Registers hold it, one row of the panel and one broadcast.
    """

    def cost(tile: Tile) -> float:
        loads_per_product = (tile.rows + tile.vectors) / (tile.rows * tile.vectors)
        # A low tile reads its panel, which lies in the second cache, more often.
        penalty = loads_per_product / 4 + 0.02 / tile.vectors + 0.04 * (tile.rows < 6)
        return ceil_divide(columns, tile.columns) * tile.columns * (1 + penalty)

    sums, paired = dtypes.arithmetic_type(element), is_paired(target, element)
    tiles = [
        Tile(sums, min(_MOST_ROWS, (target.registers - vectors - 1) // vectors), vectors, target.lanes(sums), paired)
        for vectors in range(1, max(target.registers // 8, 3) + 1)
    ]
    return sorted(tiles, key=cost)[place]


class Accumulators:
    def __init__(self, builder: Builder, tile: Tile, height: int, unrolls: bool = False) -> None:
        self.builder, self.tile, self.height = builder, tile, height
        self.unrolls = unrolls or height == tile.rows
        self.rows = [[builder.variable(0, tile.dtype, tile.lanes) for _ in range(tile.vectors)] for _ in range(height)]

    def accumulate(
        self, depth: Value, left: Reader, panel: Pointer, prefetch: Callable[[Value], None] | None = None
    ) -> None:
        """Adds the left operand at (row, k) times row k of the packed panel, for each of `depth` steps.

        An unrolled loop calls `prefetch(k)` once for each `UNROLLED` steps.
        """
        done: Any = 0
        if self.unrolls:
            done = depth & -UNROLLED
            for k in self.builder.range(0, done, UNROLLED):
                if prefetch is not None:
                    prefetch(k)
                for ahead in range(UNROLLED):
                    self.add_step(left, panel, k, ahead)
        for k in self.builder.range(done, depth):
            self.add_step(left, panel, k)

    def add_step(self, left: Reader, panel: Pointer, k: Value, ahead: int = 0) -> None:
        tile, multiply_add = self.tile, quad_dot if self.tile.of_bytes else pair_dot if self.tile.paired else fma
        line = panel + k * tile.columns + ahead * tile.columns
        right = [(line + vector * tile.lanes).load(tile.lanes) for vector in range(tile.vectors)]
        for row, sums in enumerate(self.rows):
            scalar = left(row, k, ahead).splat(tile.lanes)
            for total, vector in zip(sums, right):
                total.value = multiply_add(scalar, vector, total.value)

    def hold(self, place: Pointer) -> None:
        """Writes the tile, row after row."""
        for index, total in enumerate(total for sums in self.rows for total in sums):
            (place + index * self.tile.lanes).store(total.value)

    def add_held(self, place: Pointer) -> None:
        for index, total in enumerate(total for sums in self.rows for total in sums):
            total.value += (place + index * self.tile.lanes).load(self.tile.lanes)

    def store(
        self,
        address: Lines,
        rows: Value,
        columns: Value,
        continues: Value,
        bias: Pointer | None,
    ) -> None:
        """Writes the tile plus what is already there if it `continues` a sum, and otherwise plus the bias."""
        builder, tile = self.builder, self.tile

        def addend(destination: Pointer) -> Pointer:
            if bias is None:
                return destination
            return builder.pointer_at(select(continues, destination.address(), bias.address()), tile.dtype)

        adds = continues | (bias is not None)
        whole = (rows >= tile.rows) & (columns >= tile.columns) & (self.height == tile.rows)
        if self.height == tile.rows:
            for adding in (True, False) if bias is None else (True,):
                with builder.when(whole & (adds == adding)):
                    for row, sums in enumerate(self.rows):
                        destination = address(row)
                        source = addend(destination)
                        for offset, total in zip(range(0, tile.columns, tile.lanes), sums):
                            value = total.value + (source + offset).load(tile.lanes) if adding else total.value
                            (destination + offset).store(value)
        with builder.when(~whole):
            spilled = builder.local(tile.dtype, self.height * tile.columns)
            self.hold(spilled)
            for line in builder.range(minimum(rows, self.height)):
                destination = address(line)
                for column, mask in builder.vectors(0, minimum(columns, tile.columns), tile.lanes):
                    result = builder.variable((spilled + line * tile.columns + column).load(tile.lanes))
                    with builder.when(adds):
                        result.value += (addend(destination) + column).load(tile.lanes, mask)
                    (destination + column).store(result.value, mask)


def heights_for(builder: Builder, tile: Tile, rows: Value) -> Iterator[int]:
    """Branches to the shortest tile that covers the rows that are left."""
    heights: Sequence[int] = tile.heights
    for below, height in zip([0, *heights], heights):
        with builder.when((rows > below) & (rows <= height) if height < tile.rows else rows > below):
            yield height


def by_height(builder: Builder, tile: Tile, rows: Value, unrolled: int = 1) -> Iterator[Accumulators]:
    """The loops of the `unrolled` tallest are unrolled."""
    heights = heights_for(builder, tile, rows)
    return (Accumulators(builder, tile, height, height in tile.heights[-unrolled:]) for height in heights)


def row_tiles(builder: Builder, tile: Tile, count: Value) -> Iterator[tuple[Value, Value]]:
    """Each tile's first row and its count of rows.

    The lowest has too few sums to keep the processor busy, so two of the middle height replace it and a whole one.
    """
    middle = tile.heights[-2:][0]
    row = builder.variable(0)
    for _ in builder.range(0, count, tile.rows):
        first = row.value
        left = count - first
        rows = select((left > tile.rows) & (left <= 2 * middle), middle, minimum(left, tile.rows))
        row.value += rows
        yield first, rows
