"""A tracer that keeps views as the ops that made them, since strides and offsets hold for one shape only."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from braidflow.core.meta import Layout
from braidflow.core.op import Op
from braidflow.graph.ir import OVERWRITE, Value
from braidflow.graph.tracer import Memory, Tracer, logical
from braidflow.onnx.exporting.emitters import EMITTERS
from braidflow.onnx.exporting.emitters.views import Step
from braidflow.onnx.exporting.replaying import replay
from braidflow.ops.copying import ASSIGN, COPY
from braidflow.ops.views import EXPAND, SLICE
from braidflow.runtime import sites
from braidflow.tensor import Tensor, complexes, execution, memory, sparse
from braidflow.tensor.state import traced_by


class Stopped(RuntimeError):
    """The trace cannot go on."""


class _View(NamedTuple):
    source: Tensor
    step: Step
    # The step's results, by the source's value.
    results: dict[Value, tuple[Value, ...]]


class ExportTracer(Tracer):
    """Each view has a `Memory` of its own, which is read from its source's and written back to it."""

    def __init__(self, on_module: Callable[..., None]) -> None:
        super().__init__("the model", on_module=on_module)
        self.problem: str | None = None
        self._views: dict[Memory, _View] = {}
        self._key: slice | None = None
        self._is_viewing = False

    def refuse(self, action: str, remedy: str) -> NoReturn:
        self.problem = self.problem or f"it {action} at {sites.call_site()}, which ONNX cannot repeat; {remedy}"
        raise Stopped(self.problem)

    def slicing(self, key: slice) -> None:
        self._key = key

    def rearrange(self, tensor: Tensor, order: Any) -> None:
        """No kernel will run, so the weights stay as they lie."""

    def viewing_memory(self, tensor: Tensor, is_absolute: bool, span: int) -> None:
        self.refuse("calls as_strided", "use view(), slices or unfold()")

    def capture(self, tensor: Tensor, layout: Layout, name: str = "") -> tuple[Tensor, Tensor, Value]:
        if tensor.is_global:
            self.refuse("uses a global tensor", "export a model with local tensors")
        return super().capture(tensor, layout, name)

    def _known(self, tensor: Tensor, action: str, remedy: str) -> Tensor:
        """An export fixes the weights, so only what follows from the inputs is unknown."""
        value = self.value(tensor)
        known = replay(self.nodes, value, {own: real for real, _, own in self.captured.values()})
        return self.refuse(action, remedy) if known is None else known

    def read(self, tensor: Tensor, write: bool) -> np.ndarray:
        if write:
            self.refuse("uses a tensor's memory directly", "use ops on the tensor")
        known = self._known(tensor, "reads a tensor's value", "use tensor ops such as where()")
        with traced_by(None):
            return memory.array_view(known.cpu())

    def _run_now(self, op: Op, inputs: tuple[Any, ...], attributes: tuple[Any, ...]) -> Any:
        reason = (
            f"calls {op.name}, whose result's shape depends on the data,",
            "keep the shape fixed with where() or a mask",
        )
        known = [self._known(each, *reason) if isinstance(each, Tensor) else each for each in inputs]
        with traced_by(None):
            made = execution.execute(op, tuple(known), attributes)
        results = made if type(made) is tuple else [made]
        return execution.unpacked([self.tensor(Value(each._layout, each)) for each in results])

    def record(self, op: Op, inputs: tuple[Any, ...], attributes: tuple[Any, ...]) -> Any:
        inputs = self.stand_ins(inputs)
        if any(isinstance(each, Tensor) and each.is_meta for each in inputs):
            self.refuse("uses a meta tensor", "load the weights first")
        if sparse.is_among(inputs):
            self.refuse("uses a sparse tensor", "use a dense one")
        if complexes.is_among((*inputs, *attributes)) or op.name == "view_as_complex":
            self.refuse("uses complex numbers", "keep the real and imaginary parts in real tensors")
        if op.geometry is not None:
            return None if self._is_viewing else self._view(op, inputs, attributes)
        attributes = tuple([logical(each) if isinstance(each, Layout) else each for each in attributes])
        layouts = self._infer(op, inputs, attributes)
        if layouts is None:
            return self._run_now(op, inputs, attributes)
        if op.decomposition is not None and op.name not in EMITTERS:
            made = op.decomposition(*inputs, *attributes)
            parts = zip([made] if isinstance(made, Tensor) else made, layouts)
            return execution.unpacked([self.record(COPY, (part,), (layout,)) for part, layout in parts])
        return self._emit_call(op, inputs, attributes, layouts)

    def record_into(self, op: Op, destination: Tensor, inputs: tuple[Any, ...], attributes: tuple[Any, ...]) -> None:
        destination = self.stand_in(destination)
        result = self.record(op, inputs, attributes)
        execution.check_destination(op, result._layout.meta, destination._layout)
        layout, source = Layout(destination._layout.meta), self.value(result)
        if op in (COPY, ASSIGN) and isinstance(inputs[-1], Tensor):
            # Whether it broadcasts may depend on the sizes.
            step = Step(EXPAND, (), (layout.meta.shape,))
            (source,) = self.emit(
                EXPAND, (self.value(inputs[-1]),), (step,), [Layout(layout.meta.like(dtype=inputs[-1].dtype))]
            )
        self._store(destination, self.emit(COPY, (source,), (layout,), [layout])[0])

    def _view(self, op: Op, inputs: tuple[Any, ...], attributes: tuple[Any, ...]) -> Any:
        key, self._key, self._is_viewing = self._key, None, True
        try:
            made = execution.execute(op, inputs, attributes)
        finally:
            self._is_viewing = False
        numbers = inputs[1:]
        if op is SLICE:
            start, (dim, length, stride) = numbers[0], attributes
            key = slice(start, start + length * stride, stride) if key is None else key
            bounds = [None if each is None else operator.index(each) for each in (key.start, key.stop, key.step)]
            numbers, attributes = (), (dim, *bounds)
        layouts = tuple([logical(each._layout) for each in (made if type(made) is tuple else [made])])
        # An alias, because the tensor itself may be reshaped in place.
        source, views = memory.alias(inputs[0]), [self.allocate(layout) for layout in layouts]
        results: dict[Value, tuple[Value, ...]] = {}
        for position, view in enumerate(views):
            self._views[view._storage] = _View(source, Step(op, numbers, attributes, layouts, position), results)
        return tuple(views) if type(made) is tuple else views[0]

    def _contents(self, storage: Memory) -> Value:
        if storage not in self._views:
            return super()._contents(storage)
        source, step, results = self._views[storage]
        whole = self.value(source)
        if whole not in results:
            results[whole] = self.emit(step.op, (whole,), (step,), step.layouts)
        return results[whole][step.position]

    def _store(self, destination: Tensor, source: Any) -> None:
        storage = destination._storage
        if destination._layout.meta is not storage.whole.meta or destination._offset:
            self.refuse("writes to a tensor's memory as another dtype or shape", "convert it with to()")
        if storage not in self._views:
            storage.value = source
            return
        base, step, _ = self._views[storage]
        self._store(base, self.emit(OVERWRITE, (self.value(base), source), (step,), [Layout(base._layout.meta)])[0])
