"""The forward and backward kernels of attention.

A block of scores has a row for each key, and its vectors run along the queries. So a query's maximum and sum are
lanes of ordinary vector operations, and neither scores nor results are ever transposed.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from braidflow.backends.cpu.attention.blocks import (
    BLOCK,
    PITCH,
    Depth,
    Matrix,
    clear,
    copy_rows,
    copy_turned,
    multiply,
    padded,
)
from braidflow.backends.cpu.product.tile import Tile
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.kernel import Builder, Pointer, Value, kernel, random
from braidflow.kernel.math import dot, fma, maximum, minimum, select, unravel
from braidflow.kernel.transcendental import exp_of_negative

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


class _Block(NamedTuple):
    """A run of queries or of keys."""

    first: Value
    size: Value


def _blocks(builder: Builder, start: Value | int, stop: Value) -> Iterator[_Block]:
    for first in builder.range(start, stop, BLOCK):
        yield _Block(first, minimum(stop - first, BLOCK))


def _added(row: Value, old: Value, product: Value) -> Value:
    return old + product


def _larger(first: Value, second: Value) -> Value:
    """One instruction. It may lose a NaN, which the exponential then meets again."""
    return select(first > second, first, second)


class _Head:
    """A task's share of one head: the arguments and the steps that both directions have."""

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

    def turn_queries(self, destination: Matrix, queries: _Block) -> None:
        source, tile = self.query.moved(queries.first), self.variant.query_tile
        copy_turned(destination, source, queries.size, self.width, tile, lambda value: value * self.scale)

    @contextlib.contextmanager
    def scoring(self, packed_keys: Matrix, turned_queries: Matrix, queries: _Block, keys: _Block) -> Iterator[None]:
        """Computes the block's scores and runs the `with` block, unless the mask hides them all."""
        builder, tile = self.builder, self.variant.query_tile
        shows, changes = self._survey_mask(queries, keys)
        with builder.when(shows):
            depth = self.unless_hidden(queries, keys, self.width)
            multiply(tile, self.scores, packed_keys, turned_queries, keys.size, queries.size, depth)
            if self.mask is not None:
                with builder.when(changes):
                    mask = self.mask.moved(queries.first, keys.first)
                    copy_turned(self.scores, mask, queries.size, keys.size, tile, self._additive, adds=True)
            with builder.when(self.on_diagonal(queries, keys)):
                for key in builder.range(keys.size):
                    for query in builder.range(0, key, self.lanes):
                        hidden = builder.first_lanes(key - query, self.lanes)
                        self.scores.at(key, query).store(builder.constant(-math.inf, self.element, self.lanes), hidden)
            yield

    def _survey_mask(self, queries: _Block, keys: _Block) -> list[Value]:
        """Whether the mask leaves any score of the block visible, and whether it changes any."""
        builder = self.builder
        if self.mask is None:
            return [builder.constant(answer, dtypes.bool) for answer in (True, False)]
        found = [builder.variable(False, dtypes.bool, self.lanes) for _ in range(2)]
        for row in builder.range(select(self.mask.row_step == 0, 1, queries.size)):
            for column, inside in builder.vectors(0, keys.size, self.lanes):
                entries = self._additive(
                    self.mask.at(queries.first + row, keys.first + column).load(self.lanes, inside)
                )
                for variable, holds in zip(found, (entries != -math.inf, entries != 0)):
                    variable.value |= holds if inside is None else holds & inside
        return [variable.value.reduce(operator.or_) for variable in found]

    def _additive(self, mask: Value) -> Value:
        if mask.dtype is dtypes.bool:
            return select(mask, self.builder.constant(0, self.element), -math.inf)
        return mask.cast(self.element)

    def on_diagonal(self, queries: _Block, keys: _Block) -> Value:
        return self.causal & (queries.first == keys.first)

    def unless_hidden(self, queries: _Block, keys: _Block, depth: Value) -> Depth:
        """A tile of keys that all come after its queries sums nothing."""
        hides, width = self.on_diagonal(queries, keys), self.variant.query_tile.columns
        return lambda key, _, query: (0, select(hides & (key >= query + width), 0, depth))

    def seen_keys(self, queries: _Block, keys: _Block, rows: Value) -> Value:
        """How many of the block's keys its first `rows` queries can see."""
        return select(self.on_diagonal(queries, keys), minimum(rows, keys.size), keys.size)

    def dropout_factors(self, first_query: Value, keys: _Block) -> Iterator[tuple[Value, Value | None]]:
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


def _shift(peak: Value) -> Value:
    """A query that has met no key yet keeps weights of zero."""
    return select(peak == -math.inf, 0, peak)


def _exponentiate(head: _Head, queries: _Block, keys: _Block, peaks: Pointer, totals: Pointer, decays: Pointer) -> None:
    """Turns scores into weights relative to the largest score so far. `decays` brings earlier sums to that scale."""
    builder, tile, lanes = head.builder, head.variant.query_tile, head.lanes
    for panel in builder.range(0, queries.size, tile.columns):
        columns: Sequence[Value] = [panel + offset for offset in range(0, tile.columns, lanes)]
        largest = [builder.variable((peaks + column).load(lanes)) for column in columns]
        for key in builder.range(keys.size):
            for column, peak in zip(columns, largest):
                peak.value = _larger(head.scores.at(key, column).load(lanes), peak.value)
        shifts = [_shift(peak.value) for peak in largest]
        sums = [builder.variable(0, head.element, lanes) for _ in columns]
        for key in builder.range(keys.size):
            for column, shift, total in zip(columns, shifts, sums):
                weight = exp_of_negative(head.scores.at(key, column).load(lanes) - shift)
                head.scores.at(key, column).store(weight)
                total.value += weight
        for column, peak, shift, total in zip(columns, largest, shifts, sums):
            decay = exp_of_negative((peaks + column).load(lanes) - shift)
            (totals + column).store(fma((totals + column).load(lanes), decay, total.value))
            (peaks + column).store(peak.value)
            (decays + column).store(decay)
    if head.variant.dropout:
        for column in builder.range(0, queries.size, lanes):
            for key, factor in head.dropout_factors(queries.first + column, keys):
                head.scores.at(key, column).store(head.scores.at(key, column).load(lanes) * factor)


@kernel
def attention(builder: Builder, variant: Variant) -> None:
    """A task keeps a span of queries and their running sums in scratch, and the keys and values pass by once."""
    head = _Head(builder, variant)
    result, lanes = head.operand("result"), head.lanes
    packed_keys, packed_values, sums = (head.rows(name) for name in ("keys", "values", "sums"))
    peaks, totals, decays, turned_space = (head.space(name) for name in ("peaks", "totals", "decays", "turned"))
    start = head.part * head.span
    stop = minimum(start + head.span, head.queries)

    def turned(queries: _Block) -> Matrix:
        return Matrix(turned_space, PITCH).moved((queries.first - start) // BLOCK * head.turned_rows)

    for queries in _blocks(builder, start, stop):
        head.turn_queries(turned(queries), queries)
    count = stop - start
    clear(sums.start, padded(count, variant.feature_tile.rows) * head.step, lanes)
    clear(totals, head.span, lanes)
    clear(peaks, head.span, lanes, -math.inf)
    for keys in _blocks(builder, 0, select(head.causal, minimum(stop, head.keys), head.keys)):
        head.pack(packed_keys, head.key.moved(keys.first), keys.size, head.width)
        head.pack(packed_values, head.value.moved(keys.first), keys.size, head.value_width)
        for queries in _blocks(builder, select(head.causal, maximum(start, keys.first), start), stop):
            place = queries.first - start
            with head.scoring(packed_keys, turned(queries), queries, keys):
                _exponentiate(head, queries, keys, peaks + place, totals + place, decays)
                multiply(
                    variant.feature_tile,
                    sums.moved(place),
                    head.scores.turned(),
                    packed_values,
                    queries.size,
                    head.value_width,
                    lambda row, height, _: (0, head.seen_keys(queries, keys, row + height)),  # noqa: B023
                    lambda row, old, product: fma(old, decays[row], product),
                )
    for query, mask in builder.vectors(0, count, lanes):
        total = (totals + query).load(lanes)
        reciprocal = 1 / select(total == 0, 1, total)
        (totals + query).store(reciprocal)
        (head.reciprocal + start + query).store(reciprocal, mask)
        (head.peak + start + query).store(_shift((peaks + query).load(lanes)), mask)
    copy_rows(result.moved(start), sums, count, head.value_width, lanes, lambda row, value: value * totals[row])


def _row_products(head: _Head, destination: Pointer, first: Matrix, second: Matrix, rows: Value) -> None:
    builder, lanes = head.builder, head.lanes
    for row in builder.range(rows):
        total = builder.variable(0, head.element, lanes)
        for column, mask in builder.vectors(0, head.value_width, lanes):
            second.prefetch(row, column)
            one, other = (each.at(row, column).load(lanes, mask) for each in (first, second))
            total.value = fma(one, other, total.value)
        destination[row] = total.value.reduce(Value.__add__)


def _differentiate_softmax(head: _Head, slopes: Matrix, means: Pointer, queries: _Block, keys: _Block) -> None:
    """The scores become the weights, and the weights' gradients in `slopes` become those of the unscaled scores."""
    builder, lanes = head.builder, head.lanes
    for column in builder.range(0, queries.size, lanes):
        first, mask = queries.first + column, builder.first_lanes(queries.size - column, lanes)
        peak, reciprocal, mean = (
            place.load(lanes, mask) for place in (head.peak + first, head.reciprocal + first, means + column)
        )
        for key, factor in head.dropout_factors(first, keys):
            weight = exp_of_negative(head.scores.at(key, column).load(lanes) - peak) * reciprocal
            slope = slopes.at(key, column).load(lanes)
            head.scores.at(key, column).store(weight if factor is None else weight * factor)
            slopes.at(key, column).store(weight * ((slope if factor is None else slope * factor) - mean) * head.scale)


def _add_key_gradient(
    head: _Head, destination: Matrix, weights: Matrix, rows: Matrix, width: Value, queries: _Block, keys: _Block
) -> None:
    def depth(row: Value, *_: object) -> tuple[Value, Value]:
        return select(head.on_diagonal(queries, keys), row, 0), queries.size

    multiply(head.variant.feature_tile, destination, weights, rows, keys.size, width, depth, _added)


@kernel
def attention_backward(builder: Builder, variant: Variant, summed_as: dtype) -> None:
    """A task keeps a span of keys and values, and their gradients, in scratch, and the queries pass by.

    A head's spans are dealt out to its parts in turn. Each part sums a query gradient of its own, in `summed_as`.
    """
    head = _Head(builder, variant)
    lanes, query_tile, feature_tile = head.lanes, variant.query_tile, variant.feature_tile
    incoming, attended, of_key, of_value = map(head.operand, ("incoming", "attended", "of_key", "of_value"))
    of_query = head.operand("of_query", summed_as).moved(0, head.part * builder.integer("part_stride"))
    packed_keys, packed_values, key_sums, value_sums = map(head.rows, ("keys", "values", "key_sums", "value_sums"))
    packed_queries, packed_grads, query_sums = map(head.rows, ("queries", "grads", "query_sums"))
    turned_queries, turned_grads, slopes = (
        Matrix(head.space(name), PITCH) for name in ("turned", "turned_grads", "slopes")
    )
    means = head.space("means")
    for start in builder.range(head.part * head.span, head.keys, head.parts * head.span):
        stop = minimum(start + head.span, head.keys)
        count, continues = stop - start, start >= head.parts * head.span
        head.pack(packed_keys, head.key.moved(start), count, head.width)
        head.pack(packed_values, head.value.moved(start), count, head.value_width)
        for sums in (key_sums, value_sums):
            clear(sums.start, padded(count, feature_tile.rows) * head.step, lanes)
        # A part's first span also visits the queries that see none of it, to write their zeros.
        for queries in _blocks(builder, select(head.causal & continues, start, 0), head.queries):
            clear(query_sums.start, padded(queries.size, feature_tile.rows) * head.step, lanes)
            last = select(head.causal, minimum(queries.first + BLOCK, stop), stop)
            with builder.when(start < last):
                grads = incoming.moved(queries.first)
                head.pack(packed_queries, head.query.moved(queries.first), queries.size, head.width)
                head.pack(packed_grads, grads, queries.size, head.value_width)
                head.turn_queries(turned_queries, queries)
                copy_turned(turned_grads, grads, queries.size, head.value_width, query_tile)
                _row_products(head, means, packed_grads, attended.moved(queries.first), queries.size)
            for keys in _blocks(builder, start, last):
                place = keys.first - start
                with head.scoring(packed_keys.moved(place), turned_queries, queries, keys):
                    values = packed_values.moved(place)
                    multiply(
                        query_tile,
                        slopes,
                        values,
                        turned_grads,
                        keys.size,
                        queries.size,
                        head.unless_hidden(queries, keys, head.value_width),
                    )
                    _differentiate_softmax(head, slopes, means, queries, keys)
                    _add_key_gradient(
                        head, value_sums.moved(place), head.scores, packed_grads, head.value_width, queries, keys
                    )
                    _add_key_gradient(head, key_sums.moved(place), slopes, packed_queries, head.width, queries, keys)
                    multiply(
                        feature_tile,
                        query_sums,
                        slopes.turned(),
                        packed_keys.moved(place),
                        queries.size,
                        head.width,
                        lambda row, height, _: (0, head.seen_keys(queries, keys, row + height)),  # noqa: B023
                        _added,
                    )
            copy_rows(of_query.moved(queries.first), query_sums, queries.size, head.width, lanes, adds=continues)
        copy_rows(of_key.moved(start), key_sums, count, head.width, lanes)
        copy_rows(of_value.moved(start), value_sums, count, head.value_width, lanes)
