"""The forward and backward kernels of attention.

A block of scores has a row for each key, and its vectors run along the queries. So a query's maximum and sum are
lanes of ordinary vector operations, and neither scores nor results are ever transposed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from braidflow.backends.cpu.attention.blocks import (
    BLOCK,
    PITCH,
    Matrix,
    clear,
    copy_rows,
    copy_turned,
    multiply,
    padded,
)
from braidflow.backends.cpu.attention.head import Block, Head, Variant, blocks_of, larger, shift_for
from braidflow.core.dtypes import dtype
from braidflow.kernel import Builder, Pointer, Value, kernel
from braidflow.kernel.math import fma, maximum, minimum, select
from braidflow.kernel.transcendental import exp_of_negative


def _added(row: Value, old: Value, product: Value) -> Value:
    return old + product


def _exponentiate(head: Head, queries: Block, keys: Block, peaks: Pointer, totals: Pointer, decays: Pointer) -> None:
    """Turns scores into weights relative to the largest score so far. `decays` brings earlier sums to that scale."""
    builder, tile, lanes = head.builder, head.variant.query_tile, head.lanes
    for panel in builder.range(0, queries.size, tile.columns):
        columns: Sequence[Value] = [panel + offset for offset in range(0, tile.columns, lanes)]
        largest = [builder.variable((peaks + column).load(lanes)) for column in columns]
        for key in builder.range(keys.size):
            for column, peak in zip(columns, largest):
                peak.value = larger(head.scores.at(key, column).load(lanes), peak.value)
        shifts = [shift_for(peak.value) for peak in largest]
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
    head = Head(builder, variant)
    result, lanes = head.operand("result"), head.lanes
    packed_keys, packed_values, sums = (head.rows(name) for name in ("keys", "values", "sums"))
    peaks, totals, decays, turned_space = (head.space(name) for name in ("peaks", "totals", "decays", "turned"))
    start = head.part * head.span
    stop = minimum(start + head.span, head.queries)

    def turned(queries: Block) -> Matrix:
        return Matrix(turned_space, PITCH).moved((queries.first - start) // BLOCK * head.turned_rows)

    for queries in blocks_of(builder, start, stop):
        head.turn_queries(turned(queries), queries)
    count = stop - start
    clear(sums.start, padded(count, variant.feature_tile.rows) * head.step, lanes)
    clear(totals, head.span, lanes)
    clear(peaks, head.span, lanes, -math.inf)
    for keys in blocks_of(builder, 0, select(head.causal, minimum(stop, head.keys), head.keys)):
        head.pack(packed_keys, head.key.moved(keys.first), keys.size, head.width)
        head.pack(packed_values, head.value.moved(keys.first), keys.size, head.value_width)
        for queries in blocks_of(builder, select(head.causal, maximum(start, keys.first), start), stop):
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
        (head.peak + start + query).store(shift_for((peaks + query).load(lanes)), mask)
    copy_rows(result.moved(start), sums, count, head.value_width, lanes, lambda row, value: value * totals[row])


def _row_products(head: Head, destination: Pointer, first: Matrix, second: Matrix, rows: Value) -> None:
    builder, lanes = head.builder, head.lanes
    for row in builder.range(rows):
        total = builder.variable(0, head.element, lanes)
        for column, mask in builder.vectors(0, head.value_width, lanes):
            second.prefetch(row, column)
            one, other = (each.at(row, column).load(lanes, mask) for each in (first, second))
            total.value = fma(one, other, total.value)
        destination[row] = total.value.reduce(Value.__add__)


def _differentiate_softmax(head: Head, slopes: Matrix, means: Pointer, queries: Block, keys: Block) -> None:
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
    head: Head, destination: Matrix, weights: Matrix, rows: Matrix, width: Value, queries: Block, keys: Block
) -> None:
    def depth(row: Value, *_: object) -> tuple[Value, Value]:
        return select(head.on_diagonal(queries, keys), row, 0), queries.size

    multiply(head.variant.feature_tile, destination, weights, rows, keys.size, width, depth, _added)


@kernel
def attention_backward(builder: Builder, variant: Variant, summed_as: dtype) -> None:
    """A task keeps a span of keys and values, and their gradients, in scratch, and the queries pass by.

    A head's spans are dealt out to its parts in turn. Each part sums a query gradient of its own, in `summed_as`.
    """
    head = Head(builder, variant)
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
        for queries in blocks_of(builder, select(head.causal & continues, start, 0), head.queries):
            clear(query_sums.start, padded(queries.size, feature_tile.rows) * head.step, lanes)
            last = select(head.causal, minimum(queries.first + BLOCK, stop), stop)
            with builder.when(start < last):
                grads = incoming.moved(queries.first)
                head.pack(packed_queries, head.query.moved(queries.first), queries.size, head.width)
                head.pack(packed_grads, grads, queries.size, head.value_width)
                head.turn_queries(turned_queries, queries)
                copy_turned(turned_grads, grads, queries.size, head.value_width, query_tile)
                _row_products(head, means, packed_grads, attended.moved(queries.first), queries.size)
            for keys in blocks_of(builder, start, last):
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
