"""Describes an elementwise launch, so that the VM can run it in one pass with its neighbours: see native/chain.h."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from braidflow.backends.common.operand import POSITION, Operand
from braidflow.kernel import Kernel

# Smaller ops stay in the caches in any case.
FEWEST_TASKS = 8


class Touch(NamedTuple):
    """In bytes. An operand that is `in_step` lies as the result does, so each task uses only its own part."""

    slot: int
    start: int
    size: int
    in_step: bool
    writes: bool


class Sweep(NamedTuple):
    """Each task takes the next `run` elements. The words are the arguments that the VM may change, or -1."""

    elements: int
    run: int
    run_word: int
    streams_word: int
    touches: list[Touch]


def _touch(operand: Operand, result: Operand, writes: bool) -> Touch:
    reaches = [(size - 1) * stride for size, stride in zip(operand.shape, operand.strides)]
    first, count = operand.offset + sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + 1
    itemsize = operand.dtype.itemsize
    return Touch(operand.slot, first * itemsize, count * itemsize, operand.is_dense(result.order), writes)


def describe_sweep(
    kernel: Kernel, inputs: Sequence[Operand], outputs: Sequence[Operand], run: int, takes_any_run: bool
) -> Sweep:
    """The inputs have the outputs' shape."""
    touches = [_touch(each, outputs[0], False) for each in inputs if not each.is_number and each.slot != POSITION]
    touches += [_touch(each, outputs[0], True) for each in outputs]
    run_word = kernel.word_of("column_block") if takes_any_run else -1
    return Sweep(outputs[0].numel, run, run_word, kernel.word_of("streams"), touches)
