"""Runs an op beneath autograd. The first call for a set of layouts validates and makes a plan; later ones reuse it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from braidflow._native import Handle, launch_key, new_tensor
from braidflow.backends.common.planner import build_program
from braidflow.backends.common.program import GPU_SCHEDULES, SCHEDULES, device_of, schedules_for
from braidflow.core import dtypes
from braidflow.core import strides as stride_rules
from braidflow.core.devices import META
from braidflow.core.errors import OperandTypeError
from braidflow.core.meta import Layout, SparseLayout, TensorMeta, common_device, contiguous_layout, number_meta
from braidflow.core.op import REGISTRY, Op
from braidflow.runtime import debugging, ranges
from braidflow.sharding import signatures
from braidflow.tensor import complexes, crossings, layouts, memory, shards, sparse
from braidflow.tensor.state import state

Inputs = tuple[Any, ...]
# A plan returns None when it no longer fits its inputs, and the call starts again.
Plan = Callable[[Inputs], Any]
Description = Layout | TensorMeta | None

_MOST_PLANS = 512


def execute(op: Op, inputs: Inputs, attributes: Inputs = ()) -> Any:
    if state.tracer is not None and (recorded := state.tracer.record(op, inputs, attributes)) is not None:
        return recorded
    key = launch_key(inputs, attributes)
    plan = op.plans.get(key)
    if plan is None:
        plan = _remember(op.plans, key, _make_plan(op, key, inputs, attributes))
    result = plan(inputs)
    return execute(op, inputs, attributes) if result is None else result


def execute_into(op: Op, destination: Any, inputs: Inputs, attributes: Inputs = ()) -> None:
    """Writes an elementwise op's result into `destination`, which no input may partly overlap."""
    if state.tracer is not None and destination._storage is not None:
        return state.tracer.record_into(op, destination, inputs, attributes)
    operands = (*inputs, destination)
    key = launch_key(operands, attributes)
    plan = op.plans_into.get(key)
    if plan is None:
        plan = _remember(op.plans_into, key, _make_plan_into(op, key, inputs, attributes))
    if plan(operands) is None:
        execute_into(op, destination, inputs, attributes)


def _remember(plans: dict[Any, Plan], key: Inputs, plan: Plan) -> Plan:
    if len(plans) >= _MOST_PLANS:
        for old in list(plans)[: _MOST_PLANS // 4]:
            plans.pop(old, None)
    plans[key] = plan
    return plan


def describe(op: Op, key: Inputs, inputs: Inputs) -> list[Description]:
    """Layouts come from the key, so that the plan matches it even if another thread changes a tensor meanwhile."""
    described: list[Description] = []
    for entry, value in zip(key, inputs):
        described.append(entry if isinstance(entry, Layout) else number_meta(value))
        if described[-1] is None and (value is not None or op.expression is not None):
            raise OperandTypeError(f"{op.name}: expected a Tensor or a number, but got {type(value).__name__}")
    return described


def metas_of(described: Sequence[Description]) -> list[Any]:
    return [each.meta if isinstance(each, Layout) else each for each in described]


def infer(op: Op, described: Sequence[Description], attributes: Inputs) -> list[Layout] | None:
    metas, told = metas_of(described), signatures.dictated(attributes)
    # Only these two take a global tensor to other ranks, or to the meta device.
    moves = told is None or op.name == "to_global" or (told.device.type == "meta" and is_global(described))
    device = common_device(op.name, *metas, None if moves else told)
    inferred = op.infer(*metas, *attributes)
    if inferred is None:
        return None
    results = [inferred] if isinstance(inferred, TensorMeta) else inferred
    if device is META:
        results = [TensorMeta(meta.shape, meta.dtype, META) for meta in results]
    elif device.is_accelerator and not op.communication and not any(isinstance(each, Layout) for each in attributes):
        results = [meta.on(device) for meta in results]
    elif told is None and device.sbp is not None:
        if any(isinstance(each, Layout) for each in attributes):
            raise RuntimeError(f"{op.name}: a global tensor cannot become a local one; use to_local() or numpy()")
        wheres = signatures.choose(op, metas, attributes, results).outputs
        results = [meta.on(where) for meta, where in zip(results, wheres)]
    strides = op.strides(results[0], *described, *attributes) if op.strides else None
    return [Layout(meta, strides if meta.shape == results[0].shape else None) for meta in results]


def composite(op: Op, described: Sequence[Description], attributes: Inputs) -> Callable[..., Any] | None:
    """The decomposition to use for the call, if no kernel or signature serves it better."""
    if op.spread is not None and is_global(described) and (found := op.spread(*metas_of(described), *attributes)):
        return found
    if op.decomposition is None or op.expression or op.reducer or op.kernel or is_scheduled(op, described, attributes):
        return None
    return op.decomposition


def is_scheduled(op: Op, described: Sequence[Description], attributes: Inputs) -> bool:
    """Whether a schedule takes the call. One that only a vendor's library has declines much, and so is tried."""
    place = device_of(described)
    if op.name not in schedules_for(place):
        return False
    if not place.is_accelerator or op.name in GPU_SCHEDULES or is_global(described):
        return True
    outputs = infer(op, described, attributes)
    return outputs is not None and build_program(op, described, attributes, outputs) is not None


def is_global(described: Sequence[Any]) -> bool:
    return any(type(each) is Layout and each.meta.device.sbp is not None for each in described)


def unpacked(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _make_plan(op: Op, key: Inputs, inputs: Inputs, attributes: Inputs) -> Plan:
    described = describe(op, key, inputs)
    if sparse.is_among(inputs):
        return lambda inputs: sparse.compute(op, inputs, attributes)
    if complexes.needs_rule(op, *described, *attributes):
        return lambda inputs: complexes.compute(op, inputs, attributes)
    if op.geometry is not None:
        return _view_plan(op, described, attributes)
    outputs = infer(op, described, attributes)
    if is_global((*described, *(outputs or ()))):
        if found := composite(op, described, attributes):
            return lambda inputs: decompose(op, inputs, attributes, found)
        return shards.make_plan(op, described, attributes, outputs)
    if op.communication is not None:
        return op.communication(outputs, *attributes)
    on_meta = any(isinstance(each, Layout) and each.meta.device is META for each in (*described, *(outputs or ())))
    if on_meta:
        if outputs is None:
            raise NotImplementedError(f"{op.name}: the result's shape depends on the data, which meta tensors lack")
        return lambda inputs: unpacked([new_tensor(None, layout) for layout in outputs])
    if crossings.is_needed(described, outputs or ()):
        return lambda inputs: crossings.run(op, inputs, attributes, outputs or ())
    program = None if outputs is None else build_program(op, described, attributes, outputs)
    if program is not None:
        return program.compile()
    if op.decomposition is not None:
        if outputs and op.name in SCHEDULES and device_of(described).is_accelerator:
            return lambda inputs: _with_strides(decompose(op, inputs, attributes), outputs)
        return lambda inputs: decompose(op, inputs, attributes)
    if op.reference is None:
        raise NotImplementedError(f"{op.name} is not implemented for {described}")
    return lambda inputs: run_reference(op, inputs, attributes, outputs)


def _make_plan_into(op: Op, key: Inputs, inputs: Inputs, attributes: Inputs) -> Plan:
    described, destination = describe(op, key, inputs), key[len(inputs)]
    if sparse.is_among(inputs) or type(destination) is SparseLayout:
        return lambda operands: sparse.write(op, operands[-1], operands[:-1], attributes)
    if complexes.needs_rule(op, *described, destination):
        return lambda operands: complexes.write(op, operands[-1], operands[:-1], attributes)
    outputs = infer(op, described, attributes)
    assert outputs is not None
    check_destination(op, outputs[0].meta, destination)
    if is_global((*described, destination)):
        common_device(op.name, *metas_of(described), destination.meta)
        return shards.make_plan_into(op, described, attributes, destination)
    if destination.meta.device is META:
        return lambda inputs: ()
    if crossings.is_needed(described, [destination]):
        return lambda operands: crossings.run_into(op, operands[-1], operands[:-1], attributes)
    program = build_program(op, described, attributes, outputs, destination)
    assert program is not None, f"{op.name} cannot write into a given tensor"
    return program.compile()


def check_destination(op: Op, result: TensorMeta, destination: Layout) -> None:
    target = destination.meta
    if result.shape != target.shape:
        raise RuntimeError(
            f"{op.name}: output with shape {list(target.shape)} doesn't match the broadcast shape {list(result.shape)}"
        )
    if not dtypes.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"{op.name}: result type {result.dtype} can't be cast to the output type {target.dtype}")
    if stride_rules.is_expanded(target.shape, destination.strides):
        raise RuntimeError(
            f"{op.name}: unsupported operation: more than one element of the written-to tensor refers to a single "
            "memory location. Please clone() the tensor before performing the operation."
        )
    if result.device is META and target.device is not META:
        raise NotImplementedError(f"{op.name}: Cannot copy out of meta tensor; no data!")


def decompose(op: Op, inputs: Inputs, attributes: Inputs, function: Callable[..., Any] | None = None) -> Any:
    function = function or op.decomposition
    assert function is not None
    debugging.check_breakpoint(op.name)
    enabled, state.grad_enabled = state.grad_enabled, False
    try:
        results = function(*inputs, *attributes)
    finally:
        state.grad_enabled = enabled
    # The results are the op's own: neither its inputs nor views of its working values.
    results = [results] if isinstance(results, Handle) else results
    storages = [each._storage for each in inputs if isinstance(each, Handle)]
    return unpacked([memory.alias(each.detach().clone() if each._storage in storages else each) for each in results])


def _with_strides(results: Any, outputs: Sequence[Layout]) -> Any:
    """A decomposition that stands in for one of the CPU's kernels gives the same strides."""
    return unpacked(
        [
            each
            if stride_rules.equivalent(layout.meta.shape, each._layout.strides, layout.strides)
            else execute(REGISTRY["copy"], (each,), (layout,))
            for each, layout in zip(results if type(results) is tuple else [results], outputs)
        ]
    )


def run_reference(op: Op, inputs: Inputs, attributes: Inputs, outputs: Sequence[Layout] | None) -> Any:
    """NumPy's long tail runs on the calling thread, after waiting for just its inputs."""
    assert op.reference is not None
    arrays = [memory.array_view(each) if isinstance(each, Handle) else each for each in inputs]  # type: ignore[arg-type]
    with np.errstate(all="ignore"):
        results = ranges.run_here(op.name, op.reference, arrays, attributes)
    results = results if isinstance(results, tuple) else (results,)
    wanted: Sequence[Layout | None] = outputs or [None] * len(results)
    if (place := device_of([getattr(each, "_layout", None) for each in inputs] + [*(outputs or ())])).is_accelerator:
        crossings.report_fallback(op.name, place)
        wanted = outputs or [
            contiguous_layout(each.shape, dtypes.from_numpy(each.dtype), place) for each in map(np.asarray, results)
        ]
    tensors = [memory.from_array(np.asarray(each), layout, op.name) for each, layout in zip(results, wanted)]
    if debugging.watched:
        debugging.check_values(op.name, [memory.array_view(each) for each in tensors])
    debugging.check_breakpoint(op.name)
    return unpacked(tensors)


def _view_plan(op: Op, described: Sequence[Description], attributes: Inputs) -> Plan:
    """The op's geometry applies to the logical and the physical strides alike."""
    source = described[0]
    if not isinstance(source, Layout):
        raise TypeError(f"{op.name}: the input must be a Tensor")
    assert op.geometry is not None
    metas = op.infer(source.meta, *described[1:], *attributes)
    shape = tuple(source.meta.shape)
    logical, physical = (op.geometry(shape, strides, *attributes) for strides in (source.strides, source.physical))
    if logical is None:
        raise RuntimeError(
            f"{op.name}: view size {list(metas.shape)} is not compatible with input tensor's size {list(shape)} and "
            f"stride {list(source.strides)}. Use .reshape(...) instead."
        )
    if physical is None:
        return lambda inputs: layouts.restore(inputs[0])
    if isinstance(logical, list):
        pieces = [(Layout(meta, own[1], real[1]), real[2], own[2]) for meta, own, real in zip(metas, logical, physical)]
        return lambda inputs: tuple([memory.alias(inputs[0], *piece) for piece in pieces])
    layout, shift, logical_shift = Layout(metas, logical[1], physical[1]), physical[2], logical[2]
    if metas.dtype is not source.meta.dtype:
        return lambda inputs: _retyped(op, inputs[0], source, layout)
    if len(described) == 1:
        return lambda inputs: memory.alias(inputs[0], layout, shift, logical_shift)
    return lambda inputs: memory.alias(inputs[0], layout, shift * inputs[1], logical_shift * inputs[1])


def _retyped(op: Op, tensor: Any, source: Layout, layout: Layout) -> Any:
    """A view whose offset counts elements of another size."""
    layouts.restore(tensor)
    if tensor._layout is not source:
        return None
    offset, rest = divmod(tensor._offset * tensor.itemsize, layout.meta.dtype.itemsize)
    if rest:
        raise RuntimeError(f"{op.name}: the storage offset must be even, but is {tensor._offset}; clone() the tensor")
    return memory.alias(tensor, layout, offset - tensor._offset, offset - tensor._offset)


def elementwise_strides(result: TensorMeta, *arguments: Any) -> tuple[int, ...]:
    """The `Op.strides` rule of ops whose result follows their inputs' layouts."""
    operands = [(tuple(each.meta.shape), each.strides) for each in arguments if isinstance(each, Layout)]
    return stride_rules.for_elementwise(tuple(result.shape), operands)
