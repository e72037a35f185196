"""Copies a block of an operand into scratch memory, in the order in which the microkernel reads it.

Panels hold the tile's words, so 16-bit floats are either widened or paired here. Depths count elements, and the
last pair of an odd depth ends in a zero.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from braidflow.backends.common.transpose import transposed
from braidflow.backends.cpu.product.tile import Tile
from braidflow.core import dtypes
from braidflow.kernel import Builder, Pointer, Value
from braidflow.kernel.math import maximum, minimum, select

# Rows copied together: few enough that the source is still read almost in order.
_ROW_CHUNK = 16


def load_along(tile: Tile, source: Pointer, words: int = 1, mask: Value | None = None) -> Value:
    """Words from a source that runs along k. The mask has a lane for each element."""
    if tile.of_bytes:
        return source.load(4 * words, mask).bitcast(tile.word)
    if not tile.paired:
        return source.load(words, mask)
    return source.as_type(dtypes.int16).load(2 * words, mask).bitcast(tile.word)


def _across(tile: Tile, row: Callable[[Value], Pointer], step: Value, depth: Value) -> Callable[..., Value]:
    """`load(column, mask)` gives a vector of one step's words, from a source that runs along the columns."""
    if not tile.paired:
        source = row(step)
        return lambda column, mask=None: (source + column).load(tile.lanes, mask)
    k = 2 * step
    sources = [row(each).as_type(dtypes.uint16) for each in (k, minimum(k + 1, depth - 1))]
    kept = select(k + 1 < depth, step.builder.constant(-1, tile.word), 0)

    def load(column: Any, mask: Value | None = None) -> Value:
        low, high = ((source + column).load(tile.lanes, mask).cast(tile.word) for source in sources)
        return low | (high << 16) & kept

    return load


def pack_rows(
    builder: Builder,
    tile: Tile,
    panels: Pointer,
    panel_size: Value,
    row: Callable[[Value], Pointer],
    depth: Value,
    columns: Value,
) -> None:
    """From a source whose rows are contiguous. Columns past the last are zero."""
    whole = columns // tile.columns
    for k in builder.range(tile.steps(depth)):
        load, line = _across(tile, row, k, depth), panels + k * tile.columns
        for panel in builder.range(whole):
            for offset in range(0, tile.columns, tile.lanes):
                (line + panel * panel_size + offset).store(load(panel * tile.columns + offset))
        with builder.when(whole * tile.columns < columns):
            for offset in range(0, tile.columns, tile.lanes):
                start = whole * tile.columns + offset
                vector = load(start, builder.first_lanes(columns - start, tile.lanes))
                (line + whole * panel_size + offset).store(vector)


def pack_strip(
    builder: Builder, tile: Tile, panel: Pointer, row: Callable[[Value], Pointer], depth: Value, columns: Value
) -> None:
    """As `pack_rows`, for one panel."""
    for is_whole in (True, False):
        with builder.when((columns == tile.columns) == is_whole):
            offsets = range(0, tile.columns, tile.lanes)
            masks = [None if is_whole else builder.first_lanes(columns - offset, tile.lanes) for offset in offsets]
            for k in builder.range(tile.steps(depth)):
                load = _across(tile, row, k, depth)
                for offset, mask in zip(offsets, masks):
                    (panel + k * tile.columns + offset).store(load(offset, mask))


def pack_columns(
    builder: Builder,
    tile: Tile,
    panels: Pointer,
    panel_size: Value,
    source: Pointer,
    stride: Value,
    depth: Value,
    columns: Value,
) -> None:
    """From a source whose columns are contiguous. Columns past the last repeat it."""
    padded = (columns + (tile.columns - 1)) // tile.columns * tile.columns
    for column in builder.range(0, padded, tile.lanes):
        destination = panels + (column // tile.columns * panel_size + column % tile.columns)
        first = minimum(column, columns - 1)
        for start, mask in builder.vectors(0, depth, tile.lanes * tile.step):
            corner, k = source + (first * stride + start), tile.steps(start)
            lines = [corner + minimum(columns - first - 1, index) * stride for index in range(tile.lanes)]
            block = transposed([load_along(tile, line, tile.lanes, mask) for line in lines])
            if mask is None:
                for index, vector in enumerate(block):
                    (destination + (k + index) * tile.columns).store(vector)
                continue
            spilled = builder.local(tile.word, tile.lanes**2)
            for index, vector in enumerate(block):
                (spilled + index * tile.lanes).store(vector)
            for line in builder.range(tile.steps(depth) - k):
                (destination + (k + line) * tile.columns).store((spilled + line * tile.lanes).load(tile.lanes))


def pack_matrix(
    builder: Builder,
    tile: Tile,
    panels: Pointer,
    panel_size: Value,
    source: Pointer,
    stride: Value,
    depth: Value,
    columns: Value,
    transposes: bool,
) -> None:
    """`stride` lies between the source's columns if it `transposes`, and otherwise between its rows."""
    if transposes:
        pack_columns(builder, tile, panels, panel_size, source, stride, depth, columns)
    else:
        pack_rows(builder, tile, panels, panel_size, lambda k: source + k * stride, depth, columns)


def pack_runs(
    builder: Builder,
    tile: Tile,
    panels: Pointer,
    panel_size: Value,
    row: Callable[[Value, Value], Pointer],
    run: Value,
    depth: Value,
    first_column: Value,
    columns: Value,
) -> None:
    """From a source whose rows are taps laid end to end, each a contiguous run: `row(tap, k)` says where.

    Columns past the last are undefined.
    """
    steps = tile.steps(depth)
    for chunk in builder.range(0, steps, _ROW_CHUNK):
        chunk_end = minimum(chunk + _ROW_CHUNK, steps)
        tap, place = (builder.variable(each) for each in divmod(first_column, run))
        for column in builder.range(0, columns, tile.columns):
            panel = panels + column // tile.columns * panel_size
            inside_run = place.value + tile.columns <= run
            with builder.when(inside_run):
                for k in builder.range(chunk, chunk_end):
                    load = _across(tile, partial(row, tap.value), k, depth)
                    for offset in range(0, tile.columns, tile.lanes):
                        (panel + k * tile.columns + offset).store(load(place.value + offset))
            with builder.when(~inside_run):
                for part in builder.range(0, minimum(tile.columns, columns - column), tile.lanes):
                    # The vector is the sum of the runs that cross it, each of which starts at lane `shift`.
                    width = minimum(columns - column - part, tile.lanes)
                    skipped, begin = divmod(place.value + part, run)
                    current = builder.variable(tap.value + skipped)
                    for shift in builder.range(-begin, width, run):
                        mask = builder.first_lanes(minimum(shift + run, width), tile.lanes)
                        mask &= ~builder.first_lanes(maximum(shift, 0), tile.lanes)
                        for k in builder.range(chunk, chunk_end):
                            vector = panel + (k * tile.columns + part)
                            earlier = select(shift > 0, vector.load(tile.lanes), 0)
                            vector.store(earlier + _across(tile, partial(row, current.value), k, depth)(-shift, mask))
                        current.value += 1
            advance, place.value = divmod(place.value + tile.columns, run)
            tap.value += advance
