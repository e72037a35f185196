"""Depthwise convolution: each channel has a filter of its own, so vectors run along the channels.

A strip of neighbouring pixels is computed together, since they read mostly the same inputs.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from braidflow.backends.common.elementwise import TASK_ELEMENTS, copy
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.common.reduction import reduce_elements
from braidflow.backends.cpu.product.epilogue import Finisher, Form, rounding
from braidflow.backends.cpu.product.launch import SUM_OF_PIECES
from braidflow.backends.cpu.product.tile import Tile
from braidflow.backends.cpu.window import Window, WindowWalker, clear
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.core.shapes import Shape, ceil_divide, round_up
from braidflow.kernel import Builder, Kernel, Pointer, Value, kernel
from braidflow.kernel.math import fma, minimum, select
from braidflow.kernel.targets.processor import current_target

# Registers hold a strip's pixels and one line of the filter.
_MOST_PIXELS, _LONGEST_LINE = 8, 7
# Strips in a table of addresses.
_BLOCK = 16
# Results wait for their epilogue in the first cache.
_HELD_ELEMENTS, _MOST_HELD_ROWS = 2048, 32
_MOST_PIECES = 64


class _Strip(NamedTuple):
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


class _Walk:
    """A task's strips. Its window has a row for each strip, and a tap for each place in each line."""

    def __init__(self, builder: Builder, element: dtype, rank: int, strip: _Strip) -> None:
        self.builder, self.element, self.strip, self.walker = builder, element, strip, WindowWalker(builder, rank)
        self.lanes = builder.target.lanes(dtypes.arithmetic_type(element))
        self.strips, self.task_strips, self.channels, self.lines, self.width, self.stride = builder.integers(
            "extents", 6
        )
        self.source, self.on_grid = builder.buffer("source", element), builder.buffer("on_grid", element)
        self.table = builder.scratch(dtypes.int64)
        self.zeros = (self.table + (self.walker.tap_count + 1) * _BLOCK).as_type(element)
        clear(builder, self.zeros, self.channels)

    def __iter__(self) -> Iterator[tuple[Pointer, Value, Value]]:
        """Each strip's column of the table, how many of its pixels the image has, and whether it ends the task."""
        builder, pixels = self.builder, self.strip.pixels
        first = builder.task * self.task_strips
        last, pitch = minimum(first + self.task_strips, self.strips), builder.constant(_BLOCK, dtypes.int64)
        for start in builder.range(first, last, _BLOCK):
            count = minimum(last - start, _BLOCK)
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
            address = (entry + line * (len(reads) * _BLOCK))[place * _BLOCK]
            value = (self.builder.pointer_at(address, self.element) + channel).load(self.lanes, mask)
            yield from ((pixel, tap, value) for pixel, tap in uses)

    def prefetch(self, entry: Pointer, channel: Value) -> None:
        """The next strip's part of the lines that no earlier row has read. The processor does not follow this walk."""
        walker, places = self.walker, self.strip.advance
        fresh = minimum(self.lines, walker.steps[-2] if walker.rank > 1 else 1)
        for line in self.builder.range(self.lines - fresh, self.lines):
            middle = entry[(line * len(self.strip.reads) + 1 + len(self.strip.reads) // 2) * _BLOCK]
            start = self.builder.pointer_at(middle, self.element) + (places * walker.strides[-1] + channel * places)
            for place in range(places):
                (start + place * 2 * self.lanes).prefetch(level=2)

    def vectors(self, ragged: bool) -> Iterator[tuple[Value, Value | None]]:
        if ragged:
            return self.builder.vectors(0, self.channels, self.lanes)
        return ((channel, None) for channel in self.builder.range(0, self.channels, self.lanes))


@kernel
def _depthwise(
    builder: Builder, element: dtype, rank: int, strip: _Strip, ragged: bool, has_bias: bool, form: Form
) -> None:
    """The result starts at address zero, and only the epilogue writes."""
    walk, weight, offsets = (
        _Walk(builder, element, rank, strip),
        builder.buffer("weight", element),
        builder.table("offsets"),
    )
    bias, zero = builder.buffer("bias", element) if has_bias else None, builder.constant(0, dtypes.int64)
    tile = Tile(dtypes.arithmetic_type(element), strip.pixels, 2, walk.lanes)
    finisher, lanes = Finisher(builder, form, tile, zero, walk.channels, builder.task), walk.lanes
    start, pitch, most_rows = builder.integers("held", 3)
    held, filled = (walk.table + start).as_type(tile.dtype), builder.variable(0)
    places = builder.local(dtypes.int64, _MOST_HELD_ROWS + _MOST_PIXELS)
    for entry, pixels, is_last in walk:
        first = filled.value
        for index in builder.range(pixels):
            places[first + index] = (entry[0] >> (element.itemsize.bit_length() - 1)) + index * walk.stride
        for channel, mask in walk.vectors(ragged):
            with builder.when(channel % tile.columns == 0):
                walk.prefetch(entry, channel)
                coming = places[first] + strip.pixels * (walk.stride + channel)
                finisher.prefetch(lambda row, start=coming: start + row * tile.columns, zero + strip.pixels, zero)  # type: ignore[misc]
            sums = [builder.variable(0, tile.dtype, lanes) for _ in range(strip.pixels)]
            for line in builder.range(walk.lines):
                own = offsets + line * len(strip.shifts)
                factors = [(weight + own[tap] + channel).load(lanes, mask) for tap in range(len(strip.shifts))]
                for pixel, tap, value in walk.terms(entry, line, channel, mask):
                    sums[pixel].value = fma(value, factors[tap], sums[pixel].value)
            for pixel, total in enumerate(sums):
                (held + (first * pitch + channel) + pixel * pitch).store(total.value)
        filled.value += pixels
        with builder.when(is_last | (filled.value >= most_rows)):
            finisher.finish(held, bias, places.__getitem__, filled.value, (zero, walk.channels), pitch)
            filled.value = 0


@kernel
def _depthwise_weight_grad(
    builder: Builder, element: dtype, rank: int, strip: _Strip, ragged: bool, overhangs: bool
) -> None:
    """Each task sums its strips into its own (taps, channels) piece."""
    walk, wide = _Walk(builder, element, rank, strip), dtypes.arithmetic_type(element)
    lanes, size = walk.lanes, walk.lines * len(strip.shifts) * walk.channels
    piece = builder.buffer("pieces", wide) + builder.task * size
    for position, mask in builder.vectors(0, size, lanes):
        (piece + position).store(builder.constant(0, wide, lanes), mask)
    for entry, pixels, _ in walk:
        first = builder.pointer_at(entry[0], element)
        for channel, mask in walk.vectors(ragged):
            with builder.when(channel % (2 * lanes) == 0):
                walk.prefetch(entry, channel)
                for pixel in range(strip.pixels):
                    (first + (strip.pixels * walk.stride + channel * strip.pixels) + pixel * 2 * lanes).prefetch(
                        level=2
                    )
            steps = [minimum(pixel, pixels - 1) if overhangs else pixel for pixel in range(strip.pixels)]
            grads = [(first + channel + step * walk.stride).load(lanes, mask) for step in steps]
            for line in builder.range(walk.lines):
                totals: list[Any] = [builder.constant(0, wide, lanes)] * len(strip.shifts)
                for pixel, tap, value in walk.terms(entry, line, channel, mask):
                    more = fma(value, grads[pixel], totals[tap])
                    totals[tap] = select(pixel < pixels, more, totals[tap]) if overhangs and pixel else more
                for tap, total in enumerate(totals):
                    place = piece + ((line * len(totals) + tap) * walk.channels + channel)
                    place.store(place.load(lanes, mask) + total, mask)


class _Launch:
    def __init__(self, program: Program, window: Window, element: dtype, channels: int, spread: int = 1) -> None:
        self.program, self.channels, self.width, self.stride = (
            program,
            channels,
            window.counts[-1],
            window.row_strides[-1],
        )
        self.ragged = channels % current_target().lanes(dtypes.arithmetic_type(element)) != 0
        self.taps, step = sorted(window.taps), window.steps[-1]
        shifts = tuple(sorted({tap[-2] for tap in self.taps}))
        is_unrolled = 0 < len(shifts) <= _LONGEST_LINE
        # A strip costs about two pixels more than it has.
        counts = range(_MOST_PIXELS // spread * spread, 0, -spread)
        pixels = min(counts, key=lambda count: ceil_divide(self.width, count) * (count + 2))
        self.strip = _Strip(pixels, step, shifts if is_unrolled else (0,), spread)
        self.lines = [(*tap[:-2], 0 if is_unrolled else tap[-2]) for tap in self.taps[:: len(self.strip.shifts)]]
        self.window = window._replace(
            counts=(*window.counts[:-1], ceil_divide(self.width, pixels)),
            row_strides=(*window.row_strides[:-1], self.stride * pixels),
            steps=(*window.steps[:-1], self.strip.advance),
            taps=[(*line[:-1], line[-1] + place, 0) for line in self.lines for place in self.strip.reads],
        )
        # In 64-bit words: the table and the zeros.
        self.used = round_up((len(self.window.taps) + 1) * _BLOCK + channels + 16, 8)
        self.task_strips = round_up(ceil_divide(TASK_ELEMENTS, pixels * channels), _BLOCK // 4)
        program.operations += 2 * window.rows * channels * len(window.taps) // spread
        program.work += window.rows * channels * len(window.taps) // 8

    @property
    def tasks(self) -> int:
        return ceil_divide(self.window.rows, self.task_strips)

    def __call__(self, built: Kernel, held: int = 0, /, **arguments: Any) -> None:
        extents = self.window.rows, self.task_strips, self.channels, len(self.lines), self.width, self.stride
        scratch = 8 * (self.used + held)
        self.program.launch(built, self.tasks, scratch, extents=extents, **self.window.arguments(), **arguments)


def can_spread(weight: Operand, stride: int) -> bool:
    return weight.shape[-1] <= _LONGEST_LINE and stride <= _MOST_PIXELS // 2


def convolve(
    program: Program,
    result: Operand,
    source: Operand,
    window: Window,
    weight: Operand,
    bias: Operand | None,
    spread: int = 1,
) -> None:
    """The weight is contiguous in channels, at each tap's offset.

    The window sees the source's last dimension with `spread` - 1 gaps after each pixel.
    """
    channels = weight.shape[0]
    result = rounding(program, result, channels)
    epilogue = result.epilogue
    launch = _Launch(program, window, result.dtype, channels, spread)
    if epilogue.form.terms:
        # Each task's sums are written and read once more.
        launch.task_strips *= 4
    pitch, rows = round_up(channels, 32) + 16, min(ceil_divide(_HELD_ELEMENTS, channels), _MOST_HELD_ROWS)
    launch(
        _depthwise(result.dtype, window.rank, launch.strip, launch.ragged, bias is not None, epilogue.form),
        (rows + _MOST_PIXELS) * pitch,
        source=source,
        on_grid=result.offset * result.dtype.itemsize,
        weight=weight,
        offsets=[tap[-1] for tap in launch.taps],
        bias=bias,
        held=(launch.used, pitch, rows),
        **epilogue.arguments(launch.tasks),
    )


def weight_gradient(program: Program, result: Operand, grad: Operand, window: Window, source: Operand) -> None:
    """The result is (taps, channels)."""
    if not window.rows:
        return copy(program, result, 0)
    launch = _Launch(program, window, grad.dtype, result.shape[1])
    launch.task_strips = round_up(ceil_divide(launch.window.rows, _MOST_PIECES), 4 * launch.task_strips)
    pieces = program.temporary((launch.tasks, *result.shape), dtypes.arithmetic_type(grad.dtype))
    overhangs = launch.width % launch.strip.pixels != 0
    built = _depthwise_weight_grad(grad.dtype, window.rank, launch.strip, launch.ragged, overhangs)
    launch(built, source=source, on_grid=grad, pieces=pieces)
    return reduce_elements(program, SUM_OF_PIECES, [result], [pieces], [0])
