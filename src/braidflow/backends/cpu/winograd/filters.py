"""Fetches and transforms the weights of one panel of output channels, a chunk of input channels at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from braidflow.backends.cpu.product import packing
from braidflow.backends.cpu.product.prepacked import Panels
from braidflow.backends.cpu.product.tile import Tile
from braidflow.backends.cpu.winograd import transforms
from braidflow.backends.cpu.winograd.tiles import FILTER_SIDE, PATCH_SIDE, PLANE_GAP, TAPS, register_tile
from braidflow.core.dtypes import dtype, float32, int64
from braidflow.kernel import Builder, Pointer, Value
from braidflow.kernel.math import fma, minimum, select

# Channels summed between two visits to a tile's sums.
CHUNK = 32

# Which channels lie side by side in the weights; or else they were packed beforehand.
Order = Literal["inputs", "outputs", "packed"]


def panels_of(outputs: int, inputs: int) -> Panels:
    """How constant weights are packed."""
    return Panels(register_tile(), 1, outputs, TAPS, inputs, CHUNK)


def plane_size(tile: Tile) -> int:
    return CHUNK * tile.columns + PLANE_GAP


class Filters:
    def __init__(
        self,
        builder: Builder,
        tile: Tile,
        element: dtype,
        order: Order,
        first: Value,
        columns: Value,
        run: Value,
        space: Pointer,
    ) -> None:
        """`space` holds a plane for each tap, and then one for each point of a row."""
        self.builder, self.tile, self.order, self.first, self.columns, self.run = (
            builder,
            tile,
            order,
            first,
            columns,
            run,
        )
        self.weights, self.taps, self.stride = (
            builder.buffer("weights", element),
            builder.table("taps"),
            builder.integer("stride"),
        )
        self._taps, self._points = space, space + TAPS * plane_size(tile)
        self._tap_plane = CHUNK * tile.columns if order == "packed" else plane_size(tile)

    def _corner(self, tap: Value, start: Value, column: Value) -> Pointer:
        if self.order == "packed":
            return self.weights + (column * self.stride + (start * TAPS + tap * CHUNK) * self.tile.columns)
        outer, inner = (column, start) if self.order == "inputs" else (start, column)
        return self.weights + (self.taps[tap] + outer * self.stride + inner)

    def fetch(self, start: Value, depth: Value) -> None:
        if self.order == "packed":
            self._taps = self._corner(start * 0, start, self.first)
            return
        for tap in self.builder.range(TAPS):
            corner, transposes = self._corner(tap, start, self.first), self.order == "inputs"
            packing.pack_matrix(
                self.builder, self.tile, self.at_tap(tap), depth, corner, self.stride, depth, self.columns, transposes
            )

    def at_tap(self, tap: Value | int) -> Pointer:
        return self._taps + tap * self._tap_plane

    def at_point(self, column: Value | int) -> Pointer:
        return self._points + column * plane_size(self.tile)

    def transform_row(self, row: Value, depth: Value) -> None:
        """Only six points at a time, which stay in the first cache until they are used."""
        builder, lanes = self.builder, self.builder.lanes
        is_edge = (row == 0) | (row == PATCH_SIDE - 1)

        def transform(across: Callable[[Value, int], Value]) -> None:
            for at in builder.range(0, depth * self.tile.columns, lanes):
                for column, value in enumerate(transforms.evaluated([across(at, each) for each in range(FILTER_SIDE)])):
                    (self.at_point(column) + at).store(value)

        def between_edges(at: Value, column: int) -> Value:
            top, middle, bottom = ((self.at_tap(tap) + at).load(lanes) for tap in range(column, TAPS, FILTER_SIDE))
            return fma(fma(bottom, point, middle), point, top)

        with builder.when(is_edge):
            first = minimum(row, FILTER_SIDE - 1) * FILTER_SIDE
            transform(lambda at, column: (self.at_tap(first + column) + at).load(lanes))
        with builder.when(~is_edge):
            point = builder.vector(transforms.FINITE_POINTS, float32).lane(row).splat(lanes)
            transform(between_edges)

    def prefetch(self, point: Value, start: Value) -> None:
        """A 36th of the next chunk, which after the last is the first of the next panel."""
        is_last = start + CHUNK >= self.run
        column = self.first + is_last.cast(int64) * self.tile.columns
        corner = self._corner(point >> 2, select(is_last, 0, start + CHUNK), column)
        lines, length = (self.tile.columns, CHUNK) if self.order == "inputs" else (CHUNK, self.tile.columns)
        first = (point & 3) * (lines // 4)
        for line in self.builder.range(first, first + lines // 4):
            for offset in range(0, length, 64 // corner.dtype.itemsize):
                (corner + line * (length if self.order == "packed" else self.stride) + offset).prefetch(level=2)
