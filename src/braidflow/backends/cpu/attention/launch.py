"""Cuts attention into tasks and lays out their scratch memory. It depends on the machine, never on the threads."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from braidflow.backends.common.elementwise import arranged
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program, schedule
from braidflow.backends.common.reduction import reduce_elements
from braidflow.backends.cpu.attention.blocks import BLOCK, PITCH
from braidflow.backends.cpu.attention.decoding import single_attention
from braidflow.backends.cpu.attention.head import Variant
from braidflow.backends.cpu.attention.kernels import attention, attention_backward
from braidflow.backends.cpu.product.tile import choose_tile
from braidflow.core.dtypes import arithmetic_type, float64
from braidflow.core.numbering import Numbering
from braidflow.core.shapes import Shape, ceil_divide, round_up
from braidflow.kernel import Kernel
from braidflow.kernel.reducer import Reducer, add_states
from braidflow.kernel.targets.processor import current_target
from braidflow.runtime.limits import usable_cores

# Batch, heads and groups of heads: calls with no more dimensions than these share their kernels.
_BATCH_RANK = 3
# A span's part of the core's cache. Longer spans than the most would save little more packing.
_CACHE_SHARE = 0.5
_LONGEST_SPAN = 8 * BLOCK
_TASKS_PER_CORE = 4
# Each part of a head costs a gradient the size of its queries.
_MOST_PARTS = 16
_CACHE_LINE = 64

_SUM = Reducer(lambda element: [(float64, 0)], add_states)
_cores = functools.cache(usable_cores)


def _with_dense_rows(program: Program, operand: Operand) -> Operand:
    """The operand, or a copy whose last dimension is contiguous and which broadcasts as it does."""
    if operand.strides[-1] == 1 or operand.shape[-1] == 1:
        return operand
    return arranged(program, operand.distinct(1)).expand(operand.shape)


class _Call:
    """What the two directions share."""

    def __init__(
        self,
        program: Program,
        tensors: Sequence[Any],
        numbers: Sequence[Any],
        causal: bool,
        numbering: Numbering | None,
    ) -> None:
        query, key, value, mask = tensors
        scale, *draw, boost = numbers
        *batch, self.queries, width = query.shape
        self.keys, value_width = value.shape[-2:]
        self.program, self.heads, self.element = program, math.prod(batch), arithmetic_type(query.dtype)
        target, widest = current_target(), max(width, value_width)
        tiles = [choose_tile(target, self.element, columns) for columns in (self._query_columns(), widest)]
        assert BLOCK % tiles[0].columns == 0 and all(BLOCK % tile.rows in (0, *tile.heights) for tile in tiles)
        self.variant = Variant(query.dtype, mask and mask.dtype, bool(boost), max(len(batch), _BATCH_RANK), *tiles)
        self.step = round_up(widest, self.variant.feature_tile.columns)
        line = _CACHE_LINE // self.element.itemsize
        if self.step > 4 * line:
            # An odd number of lines, so that the rows of a panel fall into all the cache's sets.
            self.step = (ceil_divide(self.step, line) | 1) * line
        self.turned_rows = round_up(widest, target.lanes(self.element))
        origin, steps = numbering or Numbering.of(batch)
        self.arguments: dict[str, Any] = {
            "sizes": (self.queries, self.keys, width, value_width),
            "batch": [1] * (self.variant.batch_rank - len(batch)) + batch,
            "causal": causal,
            "scale": scale,
            "draw": draw,
            "numbering": (origin, *[0] * (self.variant.batch_rank - len(batch)), *steps),
            "boost": boost,
        }
        self.bind(query=query, key=key, value=value, mask=mask)
        seen = min(self.queries, self.keys)
        # The scores that count: a triangle, and a rectangle below it.
        self.pairs = self.heads * (seen * (2 * self.queries - seen + 1) // 2 if causal else self.queries * self.keys)

    def _query_columns(self) -> int:
        """A power of two, so that whole tiles fill a block."""
        return min(1 << (self.queries - 1).bit_length(), BLOCK)

    def bind(self, **operands: Operand | None) -> None:
        for name, given in operands.items():
            if given is not None:
                self.arguments[name] = operand = _with_dense_rows(self.program, given)
                spare = self.variant.batch_rank + 2 - operand.ndim
                self.arguments[f"{name}_strides"] = (0,) * spare + operand.strides[:-1]

    def wanted_parts(self) -> int:
        return ceil_divide(_TASKS_PER_CORE * _cores(), self.heads)

    def span(self, length: int, parts: int, arrays: int) -> int:
        """Equal spans, at least `parts` if there are as many blocks, whose packed `arrays` stay in the cache."""
        room = int(current_target().cache_bytes * _CACHE_SHARE) // (arrays * self.step * self.element.itemsize)
        most = max(min(room, _LONGEST_SPAN, round_up(length, BLOCK) // parts) // BLOCK, 1) * BLOCK
        return round_up(ceil_divide(length, ceil_divide(length, most)), BLOCK)

    def launch(self, kernel: Kernel, parts: int, span: int, depth: int, spaces: dict[str, int], **more: Any) -> None:
        """`depth` counts the multiply-adds for each score, and `spaces` the elements of each array in scratch."""
        used = 0
        for name, size in (spaces | {"scores": BLOCK * PITCH}).items():
            self.arguments[f"{name}_space"] = used
            used += round_up(size, BLOCK)
        self.program.operations += 2 * self.pairs * depth
        self.program.work += self.pairs * depth // 8
        blocking = (parts, span, self.step, self.turned_rows)
        scratch = used * self.element.itemsize
        self.program.launch(kernel, self.heads * parts, scratch, blocking=blocking, **self.arguments, **more)


@schedule("scaled_dot_product_attention")
def _forward(program: Program, query: Operand, key: Operand, value: Operand, mask: Operand | None, *rest: Any) -> None:
    *numbers, causal, numbering = rest
    call = _Call(program, (query, key, value, mask), numbers, causal, numbering)
    call.bind(result=program.output(0))
    depth, statistics = query.shape[-1] + value.shape[-1], {"peak": program.output(1), "reciprocal": program.output(2)}
    if call.queries == 1 and not call.variant.dropout:
        spaces = dict.fromkeys(("queries", "sums"), call.step)
        return call.launch(single_attention(call.variant), 1, 1, depth, spaces, **statistics)
    span = call.span(call.queries, call.wanted_parts(), 2)
    spaces = {
        **dict.fromkeys(("keys", "values"), BLOCK * call.step),
        **dict.fromkeys(("peaks", "totals", "decays"), span),
        "sums": (span + BLOCK) * call.step,
        "turned": span // BLOCK * call.turned_rows * PITCH,
    }
    return call.launch(attention(call.variant), ceil_divide(call.queries, span), span, depth, spaces, **statistics)


@schedule("scaled_dot_product_attention_backward")
def _backward(program: Program, incoming: Operand, query: Operand, key: Operand, value: Operand, *rest: Any) -> None:
    mask, attended, peak, reciprocal, *numbers, causal, order, numbering = rest
    call = _Call(program, (query, key, value, mask), numbers, causal, numbering)
    back: Shape = tuple(sorted(range(len(order)), key=order.__getitem__))
    of_query, of_key, of_value = (program.output(index).permute(back) for index in range(3))
    wanted = min(call.wanted_parts(), _MOST_PARTS)
    span = call.span(call.keys, wanted, 4)
    spans = ceil_divide(call.keys, span)
    parts = min(spans, wanted)
    direct = parts == 1 and (spans == 1 or query.dtype is call.element)
    partial = of_query if direct else program.temporary((parts, *query.shape), call.element)
    call.bind(of_query=of_query if direct else partial.window(query.shape, partial.strides[1:]))
    call.bind(incoming=incoming, attended=attended, of_key=of_key, of_value=of_value)
    spaces = {
        **dict.fromkeys(("keys", "values"), span * call.step),
        **dict.fromkeys(("key_sums", "value_sums"), (span + BLOCK) * call.step),
        **dict.fromkeys(("queries", "grads"), BLOCK * call.step),
        **dict.fromkeys(("turned", "turned_grads"), call.turned_rows * PITCH),
        "query_sums": 2 * BLOCK * call.step,
        "slopes": BLOCK * PITCH,
        "means": BLOCK,
    }
    statistics = {"peak": arranged(program, peak), "reciprocal": arranged(program, reciprocal)}
    kernel, depth = attention_backward(call.variant, partial.dtype), 3 * query.shape[-1] + 2 * value.shape[-1]
    call.launch(kernel, parts, span, depth, spaces, part_stride=query.numel, **statistics)
    if not direct:
        total = of_query.window((1, *query.shape), (0, *of_query.strides))
        reduce_elements(program, _SUM, [total], [partial], (0,))
