"""Every mode but the simulator: an ordinary call's launches, on memory whose earlier contents are known."""

from __future__ import annotations

import contextlib

import numpy as np

from braidflow.backends.common.blocks import schedule_blocks
from braidflow.backends.common.program import Program
from braidflow.backends.drivers import driver_of
from braidflow.core import devices, dtypes
from braidflow.core.meta import Layout, contiguous_layout
from braidflow.kernel.blocks.program import definition_line
from braidflow.kernel.targets.processor import cross_compiling
from braidflow.opkit.operator import metas_of
from braidflow.opkit.testing.cases import Arrays, Case, named
from braidflow.opkit.testing.comparison import index_of
from braidflow.opkit.testing.problems import Problem
from braidflow.tensor import Tensor, memory

# The bytes that outputs and workspaces start with, in two runs. What the kernel does not write then differs.
_FILLS = 0xFF, 0x00


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8).reshape(-1, array.itemsize)


def _filled(layout: Layout, fill: int) -> Tensor:
    array = np.empty(layout.meta.shape, layout.meta.dtype.numpy)
    _bytes(array).fill(fill)
    return memory.from_array(array, layout)


def _run_on(case: Case, fill: int, place: devices.device) -> Arrays:
    signature = case.operator.signature
    records, inputs, attributes = case.operator.bind(**case.tensors())
    inputs = tuple(each.to(place) if isinstance(each, Tensor) else each for each in inputs)
    op, metas = records.op, metas_of(inputs)
    described = [each._layout if isinstance(each, Tensor) else meta for each, meta in zip(inputs, metas)]
    results = [Layout(meta.on(place)) for meta in op.infer(*metas, *attributes)]
    program = Program(op.name, described, results, records.updated)
    with cross_compiling(driver_of(place).target) if place.is_accelerator else contextlib.nullcontext():
        schedule_blocks(program, op, attributes)
    # Outputs and temporaries keep their slots' numbers when they become the last inputs.
    spaces = [contiguous_layout((size,), dtypes.uint8, place) for size in program.temporaries]
    layouts = [*program.output_layouts, *spaces]
    operands = (*inputs, *(_filled(layout, fill) for layout in layouts))
    filled = Program(op.name, [*described, *layouts], [], [*records.updated, *range(len(inputs), len(operands))])
    filled.launches, filled.work = program.launches, program.work
    filled.compile()(operands)
    arrays = [memory.array_view(each) if isinstance(each, Tensor) else each for each in operands]
    outputs = named(signature.outputs, records.outputs(arrays[: len(inputs)], arrays[len(inputs) :]))
    before = named(signature.inputs, case.inputs)
    for name, after in named(signature.inputs, records.group(arrays)).items():
        if isinstance(after, np.ndarray) and name not in outputs and after.tobytes() != before[name].tobytes():
            raise Problem(f"the kernel changed the input {name}, which is not among the outputs")
    return outputs


def run(case: Case, place: devices.device = devices.CPU) -> Arrays:
    first, second = (_run_on(case, fill, place) for fill in _FILLS)
    for name, array in first.items():
        one, other = _bytes(array), _bytes(second[name])
        untouched = ((one == _FILLS[0]) & (other == _FILLS[1])).all(axis=1)
        for marked, fault in (
            (untouched, "are never written, or are copies of memory that is not"),
            ((one != other).any(axis=1), "differ between two runs, through a race or memory that nothing wrote"),
        ):
            if marked.any():
                raise Problem(
                    f"{definition_line(case.operator.phases[-1])}: {marked.sum()} of {array.size} elements of {name} "
                    f"{fault}; the first is at {index_of(int(marked.argmax()), array)}. --mode sim tells more"
                )
    return first
