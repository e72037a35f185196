"""`sort`, `topk` and `randperm`. A task orders whole lines, by integer keys that rise as the wanted order does."""

from __future__ import annotations

import math
from typing import Any

from braidflow.backends.common.elementwise import arranged, copy
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program, schedule
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.core.shapes import ceil_divide
from braidflow.kernel import Builder, Pointer, Value, kernel
from braidflow.kernel.math import absolute, is_nan, minimum, select
from braidflow.kernel.targets.processor import current_target

# Up to this many leaders are kept in order by insertion. More take a radix sort of the whole line.
_MOST_INSERTED = 64
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
# Each task has working memory for one line.
_MOST_TASKS = 64
# Past this many keys, buckets miss the caches, and NumPy's sort is faster.
_MOST_BUCKETED = 1 << 19


def _key_type(element: dtype) -> dtype:
    return dtypes.int64 if element.itemsize == 8 or element is dtypes.uint32 else dtypes.int32


def _key(value: Value, element: dtype, descending: bool) -> Value:
    """Both zeros get one key, and every NaN the highest."""
    signed = _key_type(element)
    highest = (1 << (8 * signed.itemsize - 1)) - 1
    if element.is_floating_point:
        magnitude = absolute(value).bitcast(signed)
        key = select(is_nan(value), highest, select(value < 0, -magnitude, magnitude))
    else:
        key = value.cast(signed) ^ ~highest if element is dtypes.uint64 else value.cast(signed)
    return ~key if descending else key


def _insert(builder: Builder, keys: Pointer, order: Pointer, key: Value, index: Value, last: Value) -> None:
    """Into the ordered entries before `last`, behind its equals."""
    place = builder.variable(last)
    for _ in builder.range(last):
        builder.break_if(keys[place.value - 1] <= key)
        keys[place.value], order[place.value] = keys[place.value - 1], order[place.value - 1]
        place.value -= 1
    keys[place.value], order[place.value] = key, index


def _radix_sort(builder: Builder, keys: Pointer, order: Pointer, length: Value, varying: Value) -> Value:
    """Both arrays have two halves; it gives the start of the sorted one. `varying` marks the bits that differ."""
    places, start = builder.local(dtypes.int64, _DIGITS), builder.variable(0)
    bits = 8 * keys.dtype.itemsize
    for shift in builder.range(0, bits, _DIGIT_BITS):

        def digit(key: Value, shift: Value = shift) -> Value:
            return (key >> shift.cast(key.dtype)).cast(dtypes.int64) & (_DIGITS - 1)

        with builder.when(digit(varying) != 0):
            old, new, sign = start.value, length - start.value, -1 << (bits - 1)
            for each in builder.range(_DIGITS):
                places[each] = 0
            for entry in builder.range(old, old + length):
                places[digit(keys[entry] ^ sign)] += 1
            lower = builder.variable(new)
            for each in builder.range(_DIGITS):
                count = places[each]
                places[each] = lower.value
                lower.value += count
            for entry in builder.range(old, old + length):
                key = keys[entry]
                own = digit(key ^ sign)
                place = places[own]
                places[own], keys[place], order[place] = place + 1, key, order[entry]
            start.value = new
    return start.value


@kernel
def _leaders(builder: Builder, element: dtype, descending: bool, inserts: bool) -> None:
    """The source is dense, of shape (outer, length, inner), and the results are (outer, count, inner)."""
    source, values = builder.buffer("source", element), builder.buffer("values", element)
    indices = builder.buffer("indices", dtypes.int64)
    length, count, inner, lines, per_task, room = builder.integers("extents", 6)
    keys = builder.buffer("keys", _key_type(element)) + builder.task * room
    order = builder.buffer("order", dtypes.int64) + builder.task * room
    for number in builder.range(builder.task * per_task, minimum((builder.task + 1) * per_task, lines)):
        outer, column = divmod(number, inner)
        line, ordered = source + (outer * length * inner + column), order
        if inserts:
            for index in builder.range(count):
                _insert(builder, keys, order, _key(line[index * inner], element, descending), index, index)
            worst = builder.variable(keys[count - 1])
            for index in builder.range(count, length):
                key = _key(line[index * inner], element, descending)
                with builder.rarely(key < worst.value):
                    _insert(builder, keys, order, key, index, count - 1)
                    worst.value = keys[count - 1]
        else:
            first, varying = _key(line[0], element, descending), builder.variable(0, keys.dtype)
            for index in builder.range(length):
                key = _key(line[index * inner], element, descending)
                keys[index], order[index] = key, index
                varying.value |= key ^ first
            ordered = order + _radix_sort(builder, keys, order, length, varying.value)
        for rank in builder.range(count):
            place, index = (outer * count + rank) * inner + column, ordered[rank]
            values[place], indices[place] = line[index * inner], index


@schedule("sort")
@schedule("topk")
def _select(program: Program, input: Operand, dim: int, count: int, descending: bool) -> None:
    values, indices = (program.output(each, range(len(input.shape))) for each in (0, 1))
    if not values.numel:
        return
    length, lines, inserts = input.shape[dim], values.numel // count, count <= _MOST_INSERTED
    per_task = max(ceil_divide(current_target().task_elements, 4 * length), ceil_divide(lines, _MOST_TASKS))
    # The padding keeps tasks out of each other's cache lines.
    tasks, room = ceil_divide(lines, per_task), (count if inserts else 2 * length) + 16
    program.launch(
        _leaders(input.dtype, descending, inserts),
        tasks,
        source=arranged(program, input),
        values=values,
        indices=indices,
        keys=program.temporary((tasks, room), _key_type(input.dtype)),
        order=program.temporary((tasks, room), dtypes.int64),
        extents=(length, count, math.prod(input.shape[dim + 1 :]), lines, per_task, room),
    )


@kernel
def _order_of_random_keys(builder: Builder) -> None:
    """The keys' top bits spread them over as many buckets as there are keys, which leaves little for insertion."""
    count, buckets, shift = builder.integers("extents", 3)
    keys, ordered = builder.buffer("keys", dtypes.int64), builder.buffer("ordered", dtypes.int64)
    starts, order = builder.buffer("starts", dtypes.int32), builder.buffer("order", dtypes.int32)
    for index in builder.range(count):
        starts[keys[index] >> shift] += 1
    total = builder.variable(0, dtypes.int32)
    for bucket in builder.range(buckets):
        size, starts[bucket] = starts[bucket], total.value
        total.value += size
    for index in builder.range(count):
        key = keys[index]
        place = starts[key >> shift].cast(dtypes.int64)
        starts[key >> shift], ordered[place], order[place] = place + 1, key, index
    for index in builder.range(1, count):
        key, own = ordered[index], order[index]
        for back in builder.range(index):
            place = index - back
            builder.break_if(ordered[place - 1] <= key)
            ordered[place], order[place] = ordered[place - 1], order[place - 1]
            ordered[place - 1], order[place - 1] = key, own


@schedule("randperm")
def _randperm(program: Program, keys: Operand, element: dtype) -> Any:
    if not 0 < keys.numel <= _MOST_BUCKETED:
        return NotImplemented
    bits = keys.numel.bit_length()
    starts, order = (program.temporary((count,), dtypes.int32) for count in (1 << bits, keys.numel))
    copy(program, starts, 0)
    program.launch(
        _order_of_random_keys(),
        1,
        extents=(keys.numel, 1 << bits, 63 - bits),
        keys=arranged(program, keys),
        ordered=program.temporary(keys.shape, dtypes.int64),
        starts=starts,
        order=order,
    )
    return copy(program, program.output(), order)
