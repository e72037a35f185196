"""The product whose left operand is transposed, as in a weight gradient: it sums over the points of a window."""

from __future__ import annotations

from braidflow.backends.cpu.product import packing
from braidflow.backends.cpu.product.epilogue import Finisher, Form
from braidflow.backends.cpu.product.kernels import prefetch_tile, strip_reader
from braidflow.backends.cpu.product.lookahead import Lookahead, SteadyLookahead
from braidflow.backends.cpu.product.task import Task
from braidflow.backends.cpu.product.tile import Accumulators, Lines, Tile, heights_for
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.kernel import Builder, Pointer, Value, kernel
from braidflow.kernel.math import minimum, select

# Words between two panels, so that a row of all of them does not fall into one set of the cache.
PANEL_GAP = 16


@kernel
def transposed_product(
    builder: Builder,
    tile: Tile,
    element: dtype,
    stored: dtype,
    window_rank: int,
    batch_rank: int,
    narrow: bool = False,
    in_place: bool = False,
    form: Form | None = None,
) -> None:
    """result[row, (tap, c)] = the sum over the window's points k of left[k][row] * right[k, tap][c].

    The last batch dimension cuts the points into pieces, each with a result of its own. The left
    operand must step evenly from point to point. With an epilogue's `form` there is one piece, which is summed in
    scratch memory and finished a row of tiles at a time.
    Read `in_place`, the left operand has the type of the sums, and its rows fill their last tile.
    """
    task = Task(builder, tile, window_rank, batch_rank, element, left=element, right=element, result=stored)
    points, piece, stride = builder.integer("points"), builder.integer("piece"), builder.integer("result_stride")
    operands, left_stride = task.operands, builder.integer("left_stride")
    result = operands["result"] + (task.first_row * stride + task.first_column)
    totals, pitch = (result, stride) if form is None else (task.held, task.column_block)
    finisher = form and Finisher(builder, form, tile, task.first_column, task.columns, task.row_index)
    first = task.batch[-1] * piece
    last = minimum(first + piece, points)
    left, width = operands["left"] + task.first_row, tile.strip.columns

    def tabulate(start: Value) -> None:
        start = minimum(start, points - 1)
        count = minimum(points - start, task.depth_block)
        task.walker.tabulate(task.table, task.pitch, start, count, operands["right"], task.zeros, left)

    tabulate(first)
    for start in builder.range(first, last, task.depth_block):
        depth = minimum(last - start, task.depth_block)
        steps = tile.steps(depth)
        panel_size = steps * tile.columns + PANEL_GAP
        with builder.when((task.packed[0] != task.identity) | (depth < last - first)):
            packing.pack_runs(
                builder,
                tile,
                task.panels,
                panel_size,
                lambda tap, k: task.address(tap + 1, k),
                task.run,
                depth,
                task.first_column,
                task.columns,
            )
        task.packed[0] = task.identity
        tabulate(start + depth)
        coming = (SteadyLookahead if narrow else Lookahead)(task, tile, left_stride)
        for first_row in builder.range(0, task.rows, width):
            strip, rows = left + (start * left_stride + first_row), minimum(task.rows - first_row, width)
            if not in_place:
                # A column of the left operand may fall into very few of the caches' sets.
                packing.pack_strip(builder, tile.strip, task.strips, _lines(strip, left_stride), depth, rows)
            coming.aim(strip + select(first_row + width < task.rows, width, depth * left_stride - first_row))
            for row in builder.range(0, rows, tile.rows):
                reader = strip_reader(strip + row, left_stride) if in_place else strip_reader(task.strips + row, width)
                own, count = first_row + row, minimum(rows - row, tile.rows)
                line = totals + (own if form is None else select(depth < last - first, own, 0)) * pitch

                def place(index: Value, own: Value = own) -> Value:
                    return (result + (own + index) * stride).address() >> (stored.itemsize.bit_length() - 1)

                for height in heights_for(builder, tile, count):
                    for column in builder.range(0, task.columns, tile.columns):
                        destination = _lines(line + column, pitch)
                        panel, prefetch = task.panels + column // tile.columns * panel_size, coming.for_next_tile()
                        prefetch_tile(tile, destination, height)
                        if finisher is not None:
                            with builder.when(start + depth >= last):
                                finisher.prefetch(place, count, column)
                        sums = Accumulators(builder, tile, height)
                        sums.accumulate(steps, reader, panel, prefetch)
                        sums.store(destination, count, task.columns - column, start > first, None)
                if finisher is not None:
                    with builder.when(start + depth >= last):
                        finisher.finish(
                            line, None, place, count, (builder.constant(0, dtypes.int64), task.columns), pitch
                        )


def _lines(start: Pointer, stride: Value) -> Lines:
    return lambda index: start + index * stride
