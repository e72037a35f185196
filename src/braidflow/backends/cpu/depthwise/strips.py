"""A strip of neighbouring pixels is computed together, since they read mostly the same inputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from braidflow.backends.cpu.window import WindowWalker, clear
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.core.shapes import Shape
from braidflow.kernel import Builder, Pointer, Value
from braidflow.kernel.math import minimum

# Registers hold a strip's pixels and one line of the filter.
MOST_PIXELS = 8
# Strips in a table of addresses.
BLOCK = 16


class Strip(NamedTuple):
    """Pixels along the last dimension. A tap reads the source at (pixel * step + shift) / spread, if that is whole."""

    pixels: int
    step: int
    shifts: Shape
    spread: int

    @property
    def advance(self) -> int:
        """How far the source moves between strips."""
        return self.pixels * self.step // self.spread

    @property
    def reads(self) -> dict[int, list[tuple[int, int]]]:
        """For each place in a line of the source, the pixels and taps that use it."""
        uses: dict[int, list[tuple[int, int]]] = {}
        for pixel, (tap, shift) in itertools.product(range(self.pixels), enumerate(self.shifts)):
            place, rest = divmod(pixel * self.step + shift, self.spread)
            if not rest:
                uses.setdefault(place, []).append((pixel, tap))
        return dict(sorted(uses.items()))


class Walk:
    """A task's strips. Its window has a row for each strip, and a tap for each place in each line."""

    def __init__(self, builder: Builder, element: dtype, rank: int, strip: Strip) -> None:
        self.builder, self.element, self.strip, self.walker = builder, element, strip, WindowWalker(builder, rank)
        self.lanes = builder.target.lanes(dtypes.arithmetic_type(element))
        self.strips, self.task_strips, self.channels, self.lines, self.width, self.stride = builder.integers(
            "extents", 6
        )
        self.source, self.on_grid = builder.buffer("source", element), builder.buffer("on_grid", element)
        self.table = builder.scratch(dtypes.int64)
        self.zeros = (self.table + (self.walker.tap_count + 1) * BLOCK).as_type(element)
        clear(builder, self.zeros, self.channels)

    def __iter__(self) -> Iterator[tuple[Pointer, Value, Value]]:
        """Each strip's column of the table, how many of its pixels the image has, and whether it ends the task."""
        builder, pixels = self.builder, self.strip.pixels
        first = builder.task * self.task_strips
        last, pitch = minimum(first + self.task_strips, self.strips), builder.constant(BLOCK, dtypes.int64)
        for start in builder.range(first, last, BLOCK):
            count = minimum(last - start, BLOCK)
            self.walker.tabulate(self.table, pitch, start, count, self.source, self.zeros, self.on_grid)
            for index in builder.range(count):
                remaining = self.width - (start + index) % self.walker.counts[-1] * pixels
                yield self.table + index, minimum(remaining, pixels), start + index + 1 == last

    def terms(
        self, entry: Pointer, line: Value, channel: Value, mask: Value | None
    ) -> Iterator[tuple[int, int, Value]]:
        """Each pixel and tap of one line, with the source's vector that they multiply."""
        reads = self.strip.reads
        for place, uses in enumerate(reads.values(), 1):
            slot = entry + line * (len(reads) * BLOCK) + place * BLOCK
            value = (self.builder.pointer_at(slot[0], self.element) + channel).load(self.lanes, mask)
            yield from ((pixel, tap, value) for pixel, tap in uses)

    def holds_image(self, entry: Pointer, line: Value) -> dict[tuple[int, int], Value]:
        """For each pixel and tap of one line, whether it reads the image and not its padding."""
        reads = self.strip.reads
        inside = [entry[(line * len(reads) + place + 1) * BLOCK] != self.zeros.address() for place in range(len(reads))]
        return {use: answer for answer, uses in zip(inside, reads.values()) for use in uses}

    def prefetch(self, entry: Pointer, channel: Value) -> None:
        """The next strip's part of the lines that no earlier row has read. The processor does not follow this walk."""
        walker, places = self.walker, self.strip.advance
        fresh = minimum(self.lines, walker.steps[-2] if walker.rank > 1 else 1)
        for line in self.builder.range(self.lines - fresh, self.lines):
            middle = entry[(line * len(self.strip.reads) + 1 + len(self.strip.reads) // 2) * BLOCK]
            start = self.builder.pointer_at(middle, self.element) + (places * walker.strides[-1] + channel * places)
            for place in range(places):
                (start + place * 2 * self.lanes).prefetch(level=2)

    def vectors(self, ragged: bool) -> Iterator[tuple[Value, Value | None]]:
        if ragged:
            return self.builder.vectors(0, self.channels, self.lanes)
        return ((channel, None) for channel in self.builder.range(0, self.channels, self.lanes))
