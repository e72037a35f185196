"""The start that the products' kernels share."""

from __future__ import annotations

from typing import Any

from braidflow.backends.cpu.product.tile import Tile
from braidflow.backends.cpu.window import WindowWalker, clear
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.kernel import Builder, Pointer
from braidflow.kernel.math import dot, minimum, unravel


class Task:
    """What the kernels work out first: the task's block, its operands' addresses, and the parts of its scratch."""

    def __init__(
        self,
        builder: Builder,
        tile: Tile,
        window_rank: int,
        batch_rank: int,
        source: dtype,
        keeps_rows: bool = False,
        **types: dtype,
    ) -> None:
        """`source` is the type under the window, and `types` are those of the operands.

        Consecutive tasks, which mostly go to one thread, share their columns; or their rows, if it `keeps_rows`.
        """
        self.walker = WindowWalker(builder, window_rank)
        rows, columns, self.run = builder.integers("extents", 3)
        row_block, column_block, self.depth_block = builder.integers("blocks", 3)
        self.pitch = builder.integer("pitch")
        grid = builder.integers("grid", batch_rank + 2)
        if keeps_rows:
            grid[-2], grid[-1] = grid[-1], grid[-2]
        *batch, outer, inner = unravel(builder.task, grid)
        row_index, column_index = (outer, inner) if keeps_rows else (inner, outer)
        self.first_row, self.first_column = row_index * row_block, column_index * column_block
        self.rows = minimum(rows - self.first_row, row_block)
        self.columns = minimum(columns - self.first_column, column_block)
        self.batch, self.row_index, self.column_block = batch, row_index, column_block
        # The same for the tasks that share those columns or rows.
        self.identity = 1 + builder.task // grid[-1]
        self.shifts = {name: dot(batch, builder.integers(f"{name}_strides", batch_rank)) for name in (*types, "bias")}
        self.operands = {name: builder.buffer(name, kind) + self.shifts[name] for name, kind in types.items()}
        self.packed = builder.scratch(dtypes.int64)
        kinds = (tile.dtype, dtypes.int64, tile.word, tile.dtype, tile.word)
        self.zeros, self.table, self.panels, self.held, self.strips = (
            (builder.scratch(tile.dtype) + at).as_type(kind) for at, kind in zip(builder.integers("regions", 5), kinds)
        )
        if window_rank:
            with builder.when(self.packed[0] == 0):
                clear(builder, self.zeros, self.run)
        self.builder, self.dtype = builder, source

    def address(self, line: Any, row: Any) -> Pointer:
        return self.builder.pointer_at(self.table[line * self.pitch + row], self.dtype)
