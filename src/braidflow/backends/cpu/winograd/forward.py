"""A convolution, or its input gradient. A task computes one panel of channels for a block of tiles.

Weights are transformed as they are needed: kept, they would be four times as much to read.
"""

from __future__ import annotations

from typing import Any

from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.cpu.product.blocking import even_block, wanted_tasks
from braidflow.backends.cpu.product.epilogue import Finisher, Form, rounding
from braidflow.backends.cpu.product.kernels import row_prefetcher, row_reader
from braidflow.backends.cpu.product.leanings import leanings
from braidflow.backends.cpu.product.tile import Accumulators, Tile, by_height, row_tiles
from braidflow.backends.cpu.window import Window, clear
from braidflow.backends.cpu.winograd import transforms
from braidflow.backends.cpu.winograd.filters import CHUNK, Filters, Order, plane_size
from braidflow.backends.cpu.winograd.tiles import (
    FILTER_SIDE,
    PATCH_SIDE,
    PIXELS,
    PLANE_GAP,
    POINTS,
    SIDE,
    TAPS,
    Tiles,
    regions,
    register_tile,
    scratch_regions,
    tile_arguments,
    tile_count,
)
from braidflow.core.dtypes import dtype, float32, int64
from braidflow.core.shapes import ceil_divide, round_up
from braidflow.kernel import Builder, Pointer, Value, kernel
from braidflow.kernel.math import minimum, select

# Tiles that share the cost of transforming the weights.
_BLOCK = 64
# Results that an epilogue sums in their own precision.
_FINISHED_TOGETHER = 32


class _Task:
    def __init__(self, builder: Builder, tile: Tile, element: dtype, order: Order) -> None:
        self.builder, self.tile, self.tiles = builder, tile, Tiles(builder)
        self.run, columns, block, panels = builder.integers("extents", 4)
        self.block_index, panel = divmod(builder.task, panels)
        self.first, self.first_column = self.block_index * block, panel * tile.columns
        self.count = minimum(self.tiles.count - self.first, block)
        self.columns = minimum(columns - self.first_column, tile.columns)
        self.patches, self.slots, self.places, self.zeros, space, self.sums, self.results, self.inputs = regions(
            builder, *[int64] * 3, *[float32] * 5
        )
        self.filters = Filters(builder, tile, element, order, self.first_column, self.columns, self.run, space)
        # The sums have a plane for each point, and the inputs one for each chunk and point.
        self.input_plane, self.sum_plane = block * CHUNK + PLANE_GAP, block * tile.columns + PLANE_GAP

    def tabulate_results(self, origin: Value) -> Value:
        """Gives each result a slot, and counts them. Those outside the image share the slot after the last."""
        count = self.builder.variable(0)
        for entry, offset, inside in self.tiles.pixels(self.first, self.count):
            self.slots[entry] = select(inside, count.value, self.count * PIXELS) * self.tile.columns
            self.places[count.value] = origin + offset
            count.value += inside.cast(int64)
        return count.value

    def transform_inputs(self, source: Pointer, ragged: bool) -> None:
        builder, lanes, rows = self.builder, self.builder.lanes, self.tile.rows
        # The microkernel reads whole tiles, and stale memory may hold subnormal numbers, which are slow.
        padded = (self.count + (rows - 1)) // rows * rows
        clear(builder, self.zeros, self.run)
        self.tiles.tabulate_patches(self.patches, self.first, padded, source, self.zeros)
        for index in builder.range(padded):
            for channel in builder.range(0, self.run, lanes):
                self._transform_patch(
                    index, channel, builder.first_lanes(self.run - channel, lanes) if ragged else None
                )

    def _transform_patch(self, index: Value, channel: Value, mask: Value | None) -> None:
        start = self.inputs + (channel // CHUNK * POINTS * self.input_plane + index * CHUNK + channel % CHUNK)
        transforms.PATCH.apply(
            self.builder,
            lambda row, column: (self._pixel(index, row, column) + channel).load(self.builder.lanes, mask),
            lambda row, column, value: (start + (row * PATCH_SIDE + column) * self.input_plane).store(value),
        )

    def _pixel(self, index: Value, row: Any, column: Any) -> Pointer:
        return self.builder.pointer_at((self.patches + index * POINTS + column)[row * PATCH_SIDE], float32)

    def multiply(self, point: Value, panel: Pointer, start: Value, depth: Value) -> None:
        tile = self.tile
        for row, rows in row_tiles(self.builder, tile, self.count):
            inputs = self.inputs + ((start // CHUNK * POINTS + point) * self.input_plane + row * CHUNK)
            held = self.sums + (point * self.sum_plane + row * tile.columns)
            for sums in by_height(self.builder, tile, rows, 2):
                prefetch = row_prefetcher(tile, inputs + 2 * tile.rows * CHUNK)
                sums.accumulate(
                    depth, row_reader(tile, [inputs + at * CHUNK for at in range(sums.height)]), panel, prefetch
                )
                with self.builder.when(start > 0):
                    sums.add_held(held)
                sums.hold(held)

    def transform_sums(self) -> Value:
        """Returns whether any result is infinite or NaN."""
        builder, lanes = self.builder, self.builder.lanes
        total = builder.variable(0, float32, lanes)
        for at in builder.range(0, self.count * self.tile.columns, lanes):
            index, channel = divmod(at, self.tile.columns)

            def load(row: int, column: Value, at: Value = at) -> Value:
                return (self.sums + at + (row * PATCH_SIDE + column) * self.sum_plane).load(lanes)

            def store(row: Value, column: int, value: Value, index: Value = index, channel: Value = channel) -> None:
                (self.results + channel + (self.slots + (index * SIDE + row) * SIDE)[column]).store(value)
                # The first and the last column depend on all of a row's six points between them.
                if column in (0, SIDE - 1):
                    total.value += value

            transforms.RESULT.apply(builder, load, store)
        return transforms.is_any_unusable(total.value)

    def sum_plainly(self, start: Value, depth: Value) -> None:
        """The transforms mix a patch's pixels, and would turn one infinity into a whole tile of NaN."""
        builder, tile = self.builder, self.tile._replace(rows=2)
        for line in builder.range(self.count * SIDE):
            index, row = divmod(line, SIDE)
            sums = Accumulators(builder, tile, SIDE)
            for tap in builder.range(TAPS):
                down, across = divmod(tap, FILTER_SIDE)
                pixels = [self._pixel(index, row + down, across + column) + start for column in range(SIDE)]
                sums.accumulate(depth, row_reader(tile, pixels), self.filters.at_tap(tap))
            for column, vectors in enumerate(sums.rows):
                for at, total in zip(range(0, tile.columns, tile.lanes), vectors):
                    result = self.results + self.slots[line * SIDE + column] + at
                    result.store(total.value + select(start > 0, result.load(tile.lanes), 0))


@kernel
def _winograd(
    builder: Builder, tile: Tile, element: dtype, order: Order, has_bias: bool, form: Form, ragged: bool
) -> None:
    task, noted = _Task(builder, tile, element, order), builder.scratch(int64)
    source, origin = builder.buffer("source", float32), builder.integer("origin")
    bias = builder.buffer("bias", element) + task.first_column if has_bias else None
    finisher = Finisher(builder, form, tile, task.first_column, task.columns, task.block_index)
    # A thread's consecutive tasks are mostly panels of one block.
    with builder.when(noted[0] != task.block_index + 1):
        noted[0], noted[1] = task.block_index + 1, task.tabulate_results(origin)
        task.transform_inputs(source, ragged)
    results, zero = noted[1], builder.constant(0, int64)
    share = results // POINTS + 1

    def places(first: Value) -> Any:
        return lambda row: task.places[first + row] + task.first_column

    for attempt in builder.range(2):
        for start in builder.range(0, task.run, CHUNK):
            depth = minimum(task.run - start, CHUNK)
            task.filters.fetch(start, depth)
            with builder.rarely(attempt == 1):
                task.sum_plainly(start, depth)
            with builder.when(attempt == 0):
                for point in builder.range(POINTS):
                    row, column = divmod(point, PATCH_SIDE)
                    with builder.when(column == 0):
                        task.filters.transform_row(row, depth)
                    task.filters.prefetch(point, start)
                    with builder.when(start + depth >= task.run):
                        finisher.prefetch(places(point * share), minimum(results - point * share, share), zero)
                    task.multiply(point, task.filters.at_point(column), start, depth)
        builder.break_if(attempt == 1)
        builder.break_if(~task.transform_sums())
    for first in builder.range(0, results, _FINISHED_TOGETHER):
        rows = minimum(results - first, _FINISHED_TOGETHER)
        finisher.finish(task.results + first * tile.columns, bias, places(first), rows, (zero, task.columns))


def convolve(
    program: Program,
    result: Operand,
    source: Operand,
    window: Window,
    weights: Operand,
    bias: Operand | None,
    is_packed: bool = False,
) -> None:
    """As `product.multiply`, for a window that `is_faster` accepts. Packed weights are as `panels_of` says."""
    (run, columns), tile, tiles = weights.shape, register_tile(), tile_count(window)
    result = rounding(program, result, columns)
    epilogue = result.epilogue
    panels, products = ceil_divide(columns, tile.columns), tiles * POINTS * run * columns
    most = min(int(_BLOCK * leanings().rows), max(tiles * panels // wanted_tasks(products), 4 * tile.rows))
    block = even_block(tiles, most, tile.rows)
    blocks, transposes = ceil_divide(tiles, block), columns > 1 and weights.strides[1] != 1
    order = "packed" if is_packed else "inputs" if transposes else "outputs"
    program.operations += 2 * window.rows * TAPS * run * columns
    program.work += products // 16
    slots = block * PIXELS + 1
    program.launch(
        _winograd(tile, result.dtype, order, bias is not None, epilogue.form, run % tile.lanes != 0),
        blocks * panels,
        extents=(run, columns, block, panels),
        stride=round_up(run, CHUNK) * TAPS if is_packed else weights.strides[transposes],
        source=source,
        weights=weights,
        bias=bias,
        origin=result.offset,
        taps=[tap[-1] for tap in sorted(window.taps)],
        **tile_arguments(window),
        **epilogue.arguments(blocks),
        **scratch_regions(
            2 * block * POINTS,
            2 * slots,
            2 * slots,
            round_up(run, tile.lanes),
            (TAPS + PATCH_SIDE) * plane_size(tile),
            POINTS * (block * tile.columns + PLANE_GAP),
            slots * tile.columns,
            POINTS * (block * CHUNK + PLANE_GAP) * ceil_divide(run, CHUNK),
        ),
    )
