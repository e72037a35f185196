"""Copies a block of an operand into scratch memory, in the order in which the microkernel reads it."""

from __future__ import annotations

from collections.abc import Callable

from braidflow.backends.cpu.product.tile import Tile
from braidflow.backends.cpu.transpose import load_block
from braidflow.kernel import Builder, Pointer, Value
from braidflow.kernel.math import maximum, minimum, select

# Rows copied together: few enough that the source is still read almost in order.
_ROW_CHUNK = 16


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
    for k in builder.range(depth):
        source, line = row(k), panels + k * tile.columns
        for panel in builder.range(whole):
            for offset in range(0, tile.columns, tile.lanes):
                (line + panel * panel_size + offset).store((source + panel * tile.columns + offset).load(tile.lanes))
        with builder.when(whole * tile.columns < columns):
            for offset in range(0, tile.columns, tile.lanes):
                start = whole * tile.columns + offset
                vector = (source + start).load(tile.lanes, builder.first_lanes(columns - start, tile.lanes))
                (line + whole * panel_size + offset).store(vector)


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
        for k, mask in builder.vectors(0, depth, tile.lanes):
            block = load_block(source + (first * stride + k), stride, columns - first, mask, tile.lanes)
            if mask is None:
                for index, vector in enumerate(block):
                    (destination + (k + index) * tile.columns).store(vector)
                continue
            spilled = builder.local(tile.dtype, tile.lanes**2)
            for index, vector in enumerate(block):
                (spilled + index * tile.lanes).store(vector)
            for line in builder.range(depth - k):
                (destination + (k + line) * tile.columns).store((spilled + line * tile.lanes).load(tile.lanes))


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
    for chunk in builder.range(0, depth, _ROW_CHUNK):
        chunk_end = minimum(chunk + _ROW_CHUNK, depth)
        tap, place = (builder.variable(each) for each in divmod(first_column, run))
        for column in builder.range(0, columns, tile.columns):
            panel = panels + column // tile.columns * panel_size
            inside_run = place.value + tile.columns <= run
            with builder.when(inside_run):
                for k in builder.range(chunk, chunk_end):
                    source = row(tap.value, k) + place.value
                    for offset in range(0, tile.columns, tile.lanes):
                        (panel + k * tile.columns + offset).store((source + offset).load(tile.lanes))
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
                            vector.store(earlier + (row(current.value, k) + -shift).load(tile.lanes, mask))
                        current.value += 1
            advance, place.value = divmod(place.value + tile.columns, run)
            tap.value += advance
