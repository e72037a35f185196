"""What attention's kernels share: a task's arguments, and the steps on one head."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from braidflow.backends.cpu.attention.blocks import (
    BLOCK,
    PITCH,
    Depth,
    Matrix,
    copy_turned,
    multiply,
    padded,
)
from braidflow.backends.cpu.product.tile import Tile
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.kernel import Builder, Pointer, Value, random
from braidflow.kernel.math import dot, minimum, select, unravel

# Keys whose exponentials share the loading of its constants. Like a tile, they may reach past the last key.
_UNROLLED = 4


class Variant(NamedTuple):
    """What the kernels are specialised on."""

    element: dtype
    mask: dtype | None
    dropout: bool
    batch_rank: int
    # For products whose columns are queries, and for those whose columns are features.
    query_tile: Tile
    feature_tile: Tile


class Block(NamedTuple):
    """A run of queries or of keys."""

    first: Value
    size: Value


def blocks_of(builder: Builder, start: Value | int, stop: Value) -> Iterator[Block]:
    for first in builder.range(start, stop, BLOCK):
        yield Block(first, minimum(stop - first, BLOCK))


def larger(first: Value, second: Value) -> Value:
    """One instruction. It may lose a NaN, which the exponential then meets again."""
    return select(first > second, first, second)


class Head:
    """A task's share of one head: the arguments and the steps that the kernels have in common."""

    def __init__(self, builder: Builder, variant: Variant) -> None:
        self.builder, self.variant = builder, variant
        self.element, self.lanes = variant.query_tile.dtype, variant.query_tile.lanes
        self.queries, self.keys, self.width, self.value_width = builder.integers("sizes", 4)
        # A task takes `span` rows at a time, and packed rows lie `step` apart.
        self.parts, self.span, self.step, self.turned_rows = builder.integers("blocking", 4)
        self.number, self.part = divmod(builder.task, self.parts)
        self.coordinates = unravel(self.number, builder.integers("batch", variant.batch_rank))
        self.causal, self.scale = builder.integer("causal") != 0, builder.real("scale").cast(self.element)
        self.query, self.key, self.value = (self.operand(name) for name in ("query", "key", "value"))
        self.mask = self.operand("mask", variant.mask) if variant.mask else None
        self.peak, self.reciprocal = (
            builder.buffer(name, self.element) + self.number * self.queries for name in ("peak", "reciprocal")
        )
        if variant.dropout:
            self.seed, self.counter, self.threshold = builder.integers("draw", 3)
            origin, *steps = builder.integers("numbering", variant.batch_rank + 1)
            self.drawn_number = origin + dot(self.coordinates, steps)
            self.boost = builder.real("boost").cast(self.element)
        self.scores = Matrix(self.space("scores"), PITCH)

    def operand(self, name: str, element: dtype | None = None) -> Matrix:
        start = self.builder.buffer(name, element or self.variant.element)
        *batch, row_step = self.builder.integers(f"{name}_strides", self.variant.batch_rank + 1)
        return Matrix(start + dot(self.coordinates, batch), row_step)

    def space(self, name: str) -> Pointer:
        return self.builder.scratch(self.element) + self.builder.integer(f"{name}_space")

    def rows(self, name: str) -> Matrix:
        return Matrix(self.space(name), self.step)

    def pack(self, destination: Matrix, source: Matrix, count: Value, width: Value) -> None:
        """Zeros fill the last tile, so that the spare lanes never compute with subnormals."""
        whole, tile = width & -self.lanes, self.variant.feature_tile
        for row in self.builder.range(count):
            for column in self.builder.range(0, whole, self.lanes):
                source.prefetch(row, column)
                destination.at(row, column).store(source.at(row, column).load(self.lanes))
            for column in self.builder.range(whole, padded(width, tile.columns), self.lanes):
                mask = self.builder.first_lanes(width - column, self.lanes)
                destination.at(row, column).store(source.at(row, column).load(self.lanes, mask))

    def turn_queries(self, destination: Matrix, queries: Block) -> None:
        source, tile = self.query.moved(queries.first), self.variant.query_tile
        copy_turned(destination, source, queries.size, self.width, tile, lambda value: value * self.scale)

    @contextlib.contextmanager
    def scoring(self, packed_keys: Matrix, turned_queries: Matrix, queries: Block, keys: Block) -> Iterator[None]:
        """Computes the block's scores and runs the `with` block, unless the mask hides them all."""
        builder, tile = self.builder, self.variant.query_tile
        shows, changes = self.survey_mask(queries, keys)
        with builder.when(shows):
            depth = self.unless_hidden(queries, keys, self.width)
            multiply(tile, self.scores, packed_keys, turned_queries, keys.size, queries.size, depth)
            if self.mask is not None:
                with builder.when(changes):
                    mask = self.mask.moved(queries.first, keys.first)
                    copy_turned(self.scores, mask, queries.size, keys.size, tile, self.additive, adds=True)
            with builder.when(self.on_diagonal(queries, keys)):
                for key in builder.range(keys.size):
                    for query in builder.range(0, key, self.lanes):
                        hidden = builder.first_lanes(key - query, self.lanes)
                        self.scores.at(key, query).store(builder.constant(-math.inf, self.element, self.lanes), hidden)
            yield

    def survey_mask(self, queries: Block, keys: Block) -> list[Value]:
        """Whether the mask leaves any score of the block visible, and whether it changes any."""
        builder = self.builder
        if self.mask is None:
            return [builder.constant(answer, dtypes.bool) for answer in (True, False)]
        found = [builder.variable(False, dtypes.bool, self.lanes) for _ in range(2)]
        for row in builder.range(select(self.mask.row_step == 0, 1, queries.size)):
            for column, inside in builder.vectors(0, keys.size, self.lanes):
                entries = self.additive(self.mask.at(queries.first + row, keys.first + column).load(self.lanes, inside))
                for variable, holds in zip(found, (entries != -math.inf, entries != 0)):
                    variable.value |= holds if inside is None else holds & inside
        return [variable.value.reduce(operator.or_) for variable in found]

    def additive(self, mask: Value) -> Value:
        if mask.dtype is dtypes.bool:
            return select(mask, self.builder.constant(0, self.element), -math.inf)
        return mask.cast(self.element)

    def on_diagonal(self, queries: Block, keys: Block) -> Value:
        return self.causal & (queries.first == keys.first)

    def unless_hidden(self, queries: Block, keys: Block, depth: Value) -> Depth:
        """A tile of keys that all come after its queries sums nothing."""
        hides, width = self.on_diagonal(queries, keys), self.variant.query_tile.columns
        return lambda key, _, query: (0, select(hides & (key >= query + width), 0, depth))

    def seen_keys(self, queries: Block, keys: Block, rows: Value) -> Value:
        """How many of the block's keys its first `rows` queries can see."""
        return select(self.on_diagonal(queries, keys), minimum(rows, keys.size), keys.size)

    def dropout_factors(self, first_query: Value, keys: Block) -> Iterator[tuple[Value, Value | None]]:
        """Each of the block's keys, with its factors for a vector of queries if there is dropout."""
        builder = self.builder
        if not self.variant.dropout:
            yield from (
                (key + index, None) for key in builder.range(0, keys.size, _UNROLLED) for index in range(_UNROLLED)
            )
            return
        draws = (self.keys + (random.WORDS - 1)) // random.WORDS
        starts = (builder.iota(self.lanes) + (self.drawn_number * self.queries + first_query)) * draws
        for key in builder.range(0, keys.size, random.WORDS):
            words = random.philox(self.seed, self.counter, starts + (keys.first + key) // random.WORDS)
            for index, word in enumerate(words):
                yield key + index, random.dropout_factor(word, self.threshold, self.boost)


def shift_for(peak: Value) -> Value:
    """A query that has met no key yet keeps weights of zero."""
    return select(peak == -math.inf, 0, peak)
