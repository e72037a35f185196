"""The kernels of a depthwise convolution and of its gradients."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from braidflow.backends.cpu.depthwise import prologue
from braidflow.backends.cpu.depthwise.strips import MOST_PIXELS, Strip, Walk
from braidflow.backends.cpu.product.epilogue import Finisher, Form
from braidflow.backends.cpu.product.tile import Tile
from braidflow.backends.cpu.winograd.transforms import is_any_unusable
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.kernel import Builder, Pointer, Value, kernel
from braidflow.kernel.math import fma, minimum, select

MOST_HELD_ROWS = 32


def _cleared_piece(walk: Walk, size: Value) -> Pointer:
    """The task's own (taps, channels) sums."""
    builder, wide = walk.builder, dtypes.arithmetic_type(walk.element)
    piece = builder.buffer("pieces", wide) + builder.task * size
    for position, mask in builder.vectors(0, size, walk.lanes):
        (piece + position).store(builder.constant(0, wide, walk.lanes), mask)
    return piece


def _add_to_filter(
    walk: Walk,
    entry: Pointer,
    channel: Value,
    mask: Value | None,
    row: Sequence[Value],
    pixels: Value,
    piece: Pointer,
    offsets: Pointer,
) -> None:
    """Adds the products of a strip of the image and the gradient around it."""
    builder, taps = walk.builder, len(walk.strip.shifts)

    def add(is_careful: bool) -> None:
        for line in builder.range(walk.lines):
            totals: list[Any] = [builder.constant(0, row[0].dtype, walk.lanes)] * taps
            counts = walk.holds_image(entry, line) if is_careful else {}
            for pixel, tap, value in walk.terms(entry, line, channel, mask):
                more = fma(value, row[pixel], totals[tap])
                totals[tap] = select(counts[pixel, tap] & (pixel < pixels), more, totals[tap]) if is_careful else more
            for tap, total in enumerate(totals):
                place = piece + (offsets[line * taps + tap] + channel)
                place.store(place.load(walk.lanes, mask) + total, mask)

    # Times the padding's zero, an infinity would spoil taps that never meet it.
    needs_care = (pixels < walk.strip.pixels) | is_any_unusable(functools.reduce(Value.__add__, row))
    with builder.rarely(needs_care):
        add(True)
    with builder.when(~needs_care):
        add(False)


@kernel
def depthwise(
    builder: Builder,
    element: dtype,
    rank: int,
    strip: Strip,
    ragged: bool,
    has_bias: bool,
    form: Form,
    before: Form | None,
    sums_filter: bool,
) -> None:
    """The result starts at address zero, and only the epilogue writes.

    The prologue `before` applies to the source. With `sums_filter` the source is a gradient, and the prologue applies
    to an image that lies as the result does: the task also sums its piece of the filter's gradient.
    """
    walk, weight, offsets = (
        Walk(builder, element, rank, strip),
        builder.buffer("weight", element),
        builder.table("offsets"),
    )
    bias, zero = builder.buffer("bias", element) if has_bias else None, builder.constant(0, dtypes.int64)
    tile = Tile(dtypes.arithmetic_type(element), strip.pixels, 2, walk.lanes)
    finisher, lanes = Finisher(builder, form, tile, zero, walk.channels, builder.task), walk.lanes
    start, pitch, most_rows = builder.integers("held", 3)
    held, filled = (walk.table + start).as_type(tile.dtype), builder.variable(0)
    places = builder.local(dtypes.int64, MOST_HELD_ROWS + MOST_PIXELS)
    staging = None
    if before is not None and not sums_filter:
        staging = prologue.Staging(walk, before, walk.table + start + (most_rows + MOST_PIXELS) * pitch)
    if sums_filter:
        change_at: Any = before and prologue.declare(builder, before, lanes)
        image, piece = builder.buffer("image", element), _cleared_piece(walk, builder.integer("filter_size"))
    for entry, pixels, is_last in walk:
        if staging is not None:
            staging.reach(entry)
        first = filled.value
        for index in builder.range(pixels):
            places[first + index] = (entry[0] >> (element.itemsize.bit_length() - 1)) + index * walk.stride
        # A pixel past the image's edge repeats the last, and is not counted.
        steps = [minimum(pixel, pixels - 1) * walk.stride for pixel in range(strip.pixels if sums_filter else 0)]
        for channel, mask in walk.vectors(ragged):
            with builder.when(channel % tile.columns == 0):
                if staging is None:
                    walk.prefetch(entry, channel)
                coming = places[first] + strip.pixels * (walk.stride + channel)
                finisher.prefetch(lambda row, start=coming: start + row * tile.columns, zero + strip.pixels, zero)  # type: ignore[misc]
                for pixel in range(strip.pixels) if sums_filter else ():
                    (image + coming + pixel * tile.columns).prefetch(level=2)
            sums = [builder.variable(0, tile.dtype, lanes) for _ in range(strip.pixels)]
            for line in builder.range(walk.lines):
                own = offsets + line * len(strip.shifts)
                factors = [(weight + own[tap] + channel).load(lanes, mask) for tap in range(len(strip.shifts))]
                for pixel, tap, value in walk.terms(entry, line, channel, mask):
                    sums[pixel].value = fma(value, factors[tap], sums[pixel].value)
            for pixel, total in enumerate(sums):
                (held + (first * pitch + channel) + pixel * pitch).store(total.value)
            if sums_filter:
                change, corner = change_at(channel, mask), image + (places[first] + channel)
                row = [change((corner + step).load(lanes, mask)) for step in steps]
                _add_to_filter(walk, entry, channel, mask, row, pixels, piece, offsets)
        filled.value += pixels
        with builder.when(is_last | (filled.value >= most_rows)):
            finisher.finish(held, bias, places.__getitem__, filled.value, (zero, walk.channels), pitch)
            filled.value = 0


@kernel
def depthwise_weight_grad(
    builder: Builder, element: dtype, rank: int, strip: Strip, ragged: bool, overhangs: bool
) -> None:
    """Each task sums its strips into its own (taps, channels) piece."""
    walk, wide = Walk(builder, element, rank, strip), dtypes.arithmetic_type(element)
    lanes, piece = walk.lanes, _cleared_piece(walk, walk.lines * len(strip.shifts) * walk.channels)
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
