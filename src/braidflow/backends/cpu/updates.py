"""The fused update: every tensor of an optimizer's step in one launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from braidflow.backends.common.elementwise import arranged, copy
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program, schedule
from braidflow.backends.common.updates import update_rows
from braidflow.core.dtypes import dtype
from braidflow.core.shapes import ceil_divide
from braidflow.kernel import Builder, kernel
from braidflow.kernel.math import minimum

_TASK_ELEMENTS = 1 << 15


@kernel
def _update(
    builder: Builder,
    rule: Callable[..., Sequence[Any]],
    constants: tuple[Hashable, ...],
    element: dtype,
    width: int,
    number_count: int,
) -> None:
    """A row of the table is (its first chunk, its element count, *its tensors' addresses)."""
    numbers = [builder.real(f"number{index}").cast(element) for index in range(number_count)]
    table, owners = builder.table("rows"), builder.table("owners")
    batch = builder.integer("chunks_per_task")
    for chunk in builder.range(builder.task * batch, (builder.task + 1) * batch):
        row = table + owners[chunk] * (width + 2)
        start = (chunk - row[0]) * _TASK_ELEMENTS
        tensors = [builder.pointer_at(row[2 + index], element) for index in range(width)]
        for position, mask in builder.vectors(start, minimum(start + _TASK_ELEMENTS, row[1]), builder.lanes):
            values = [(tensor + position).load(builder.lanes, mask) for tensor in tensors]
            results = rule(*values, *(number.splat(builder.lanes) for number in numbers), *constants)
            for tensor, result in zip([tensors[0], *tensors[2:]], results, strict=True):
                (tensor + position).store(result, mask)


@schedule("fused_update")
def _fused_update(program: Program, *arguments: Any) -> None:
    *inputs, rule, constants, width, count = arguments
    numbers = {f"number{index}": number for index, number in enumerate(inputs[width * count :])}
    by_type: dict[dtype, list[list[Operand]]] = {}
    copied_back = []
    for row in update_rows(inputs, width, count):
        # A row is walked as flat memory, so a tensor laid out unlike its parameter goes through a copy.
        flat = [arranged(program, each, row[0].order, row[0].dtype) for each in row]
        copied_back += [pair for index, pair in enumerate(zip(row, flat)) if index != 1 and pair[0] is not pair[1]]
        by_type.setdefault(row[0].dtype, []).append(flat)
    for element, rows in by_type.items():
        table: list[Any] = []
        owners: list[int] = []
        for index, row in enumerate(rows):
            table += [len(owners), row[0].numel, *row]
            owners += [index] * ceil_divide(row[0].numel, _TASK_ELEMENTS)
        total = sum(row[0].numel for row in rows)
        program.operations += total
        # Waking the pool for a small model costs more than its whole update, and moves its weights between caches.
        batch = len(owners) if 0 < total <= _TASK_ELEMENTS else 1
        update = _update(rule, constants, element, width, len(numbers))
        program.launch(update, len(owners) // batch, rows=table, owners=owners, chunks_per_task=batch, **numbers)
    for original, flat_copy in copied_back:
        copy(program, original, flat_copy)
