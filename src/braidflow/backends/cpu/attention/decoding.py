"""Attention of a single query, as over a key-value cache. Memory sets its pace, so the cache is read where it lies."""

from __future__ import annotations

import functools
import math
import operator

from braidflow.backends.common.transpose import transposed
from braidflow.backends.cpu.attention.blocks import BLOCK, Matrix, clear, copy_rows
from braidflow.backends.cpu.attention.head import Block, Head, Variant, blocks_of, larger, shift_for
from braidflow.core.dtypes import int64
from braidflow.kernel import Builder, Value, kernel
from braidflow.kernel.math import fma, minimum, select
from braidflow.kernel.transcendental import exp_of_negative

# Vectors of the result that are summed side by side.
_CHAINS = 4


def _scores(head: Head, query: Matrix, first: Value, count: Value) -> Value:
    """A vector of keys' scores. Lanes past `count` get no weight."""
    builder, lanes = head.builder, head.lanes
    rows = [head.key.moved(first + minimum(count - 1, index)) for index in range(lanes)]
    totals = [builder.variable(0, head.element, lanes) for _ in rows]
    for column, mask in builder.vectors(0, head.width, lanes):
        factor = query.at(0, column).load(lanes, mask)
        for row, total in zip(rows, totals):
            total.value = fma(row.at(0, column).load(lanes, mask), factor, total.value)
    scores = functools.reduce(operator.add, transposed([total.value for total in totals]))
    inside = builder.first_lanes(count, lanes)
    if head.mask is not None:
        scores += head.additive(head.mask.at(0, first).load(lanes, inside))
    return select(inside, scores, -math.inf)


def _add_values(head: Head, sums: Matrix, keys: Block, decay: Value) -> None:
    builder, lanes = head.builder, _CHAINS * head.lanes
    for column, mask in builder.vectors(0, head.value_width, lanes):
        total = builder.variable(sums.at(0, column).load(lanes, mask) * decay)
        for key in builder.range(keys.size):
            for offset in range(0, lanes, 64 // head.variant.element.itemsize):
                for operand in (head.key, head.value):
                    operand.at(keys.first + key + BLOCK, column + offset).prefetch(level=2)
            values = head.value.at(keys.first + key, column).load(lanes, mask)
            total.value = fma(head.scores.start[key], values, total.value)
        sums.at(0, column).store(total.value, mask)


@kernel
def single_attention(builder: Builder, variant: Variant) -> None:
    """A task is one head, and its vectors of scores run along the keys. There is no dropout."""
    head = Head(builder, variant)
    lanes, one, weights = head.lanes, builder.constant(1, int64), head.scores.start
    query, sums = head.rows("queries"), head.rows("sums")
    copy_rows(query, head.query, one, head.width, lanes, lambda _, value: value * head.scale)
    clear(sums.start, head.value_width, lanes)
    peak, totals = builder.variable(-math.inf, head.element), builder.variable(0, head.element, lanes)
    for keys in blocks_of(builder, 0, select(head.causal, 1, head.keys)):
        with builder.when(head.survey_mask(Block(one - 1, one), keys)[0]):
            largest = builder.variable(peak.value.splat(lanes))
            for key in builder.range(0, keys.size, lanes):
                scores = _scores(head, query, keys.first + key, keys.size - key)
                (weights + key).store(scores)
                largest.value = larger(scores, largest.value)
            earlier, peak.value = peak.value, largest.value.reduce(larger)
            shift = shift_for(peak.value)
            decay = exp_of_negative(earlier - shift)
            totals.value *= decay
            for key in builder.range(0, keys.size, lanes):
                weight = exp_of_negative((weights + key).load(lanes) - shift)
                (weights + key).store(weight)
                totals.value += weight
            _add_values(head, sums, keys, decay)
    total = totals.value.reduce(operator.add)
    head.reciprocal[0] = reciprocal = 1 / select(total == 0, 1, total)
    head.peak[0] = shift_for(peak.value)
    copy_rows(head.operand("result"), sums, one, head.value_width, lanes, lambda _, value: value * reciprocal)
