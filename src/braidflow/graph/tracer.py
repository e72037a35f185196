"""Records the ops that reach the bottom of dispatch, so that autograd, views and autocast work as they always do.

A traced tensor is an ordinary one whose storage is a `Memory`. That holds the storage's current value, which a
write replaces. A real tensor that the code touches gets a traced stand-in, and is itself left as it is.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from braidflow import _native
from braidflow._native import Handle, launch_key, new_tensor
from braidflow.core import strides
from braidflow.core.devices import CPU, META
from braidflow.core.errors import TraceError
from braidflow.core.meta import Layout, common_device, number_meta, preserved_layout
from braidflow.core.op import Op
from braidflow.core.sbp import broadcast
from braidflow.graph import constants, nesting
from braidflow.graph.ir import OVERWRITE, WINDOW, Computation, Frame, Node, Value
from braidflow.ops.copying import ASSIGN, COPY
from braidflow.runtime import sites
from braidflow.sharding.zero import with_axis
from braidflow.tensor import Tensor, complexes, crossings, engine, execution, layouts, memory, nodes, sparse
from braidflow.tensor.state import state, traced_by

Differentiation = Callable[[engine.Root], contextlib.AbstractContextManager[None]]


class Memory:
    """`value` is None until something is written."""

    __slots__ = ("value", "whole", "nbytes", "owner", "site")
    aliases = None
    shared = borrowed = False

    def __init__(self, value: Value | None, whole: Layout, owner: object, site: tuple[int, int]) -> None:
        self.value, self.whole, self.owner, self.site = value, whole, owner, site
        self.nbytes = whole.span * whole.meta.dtype.itemsize

    def wait(self, *arguments: Any) -> NoReturn:
        if state.tracer is not None and state.tracer.identity is self.owner:
            state.tracer.refuse("uses a tensor's memory directly", "use ops on the tensor")
        raise RuntimeError(
            f"this tensor was made at {sites.resolve(self.site)} while a graph was compiled, so it holds no values. "
            "Return it from the compiled code, or keep it as an attribute of a module."
        )

    bytes = to_dlpack = read = read_later = wait
    address = local = property(wait)
    pinned = property(lambda self: False, wait)


class _Real(float):
    value: Value


class _Integer(int):
    value: Value


def logical(layout: Layout) -> Layout:
    return Layout(layout.meta, layout.strides) if layout.private else layout


class Tracer:
    """`differentiation` surrounds each `backward()`; without it, `backward()` and `.grad` are refused."""

    def __init__(
        self, subject: str, differentiation: Differentiation | None = None, on_module: Callable[..., None] | None = None
    ) -> None:
        self.subject, self.differentiation, self._on_module = subject, differentiation, on_module
        # Traced tensors refer to this, and not to the tracer, so that one left over keeps little alive.
        self.identity = object()
        self.nodes: list[Node] = []
        # The real tensors met so far, each with its stand-in and its input value.
        self.captured: dict[int, tuple[Tensor, Tensor, Value]] = {}
        # The seed, then the counter of each op that draws from the generator.
        self.draws: dict[Any, list[Any]] = {}
        self.backward, self.region, self.part = False, 0, 0
        # Whether the parameters that ZeRO has split are gathered for their uses.
        self.gathers = False
        # The parameters whose lookups give sparse gradients, whether or not they ask for them.
        self.sparse_parameters: Sequence[Tensor] = ()
        # The code may catch the error, but the trace stays useless.
        self.failure: TraceError | None = None
        self._regions = itertools.count(1)
        self._memories: dict[tuple[Any, ...], Tensor] = {}
        self._inferred: dict[tuple[Any, ...], list[Layout] | None] = {}
        self._windows: dict[tuple[Value, Frame], Value] = {}
        # For each parameter that ZeRO has split, what the code sees of it.
        self._gathered: dict[Value, Value] = {}
        self._overwritten: set[Value | None] = set()
        self._depth = self._module_depth = 0
        self._sees_strides = False

    def refuse(self, action: str, remedy: str) -> NoReturn:
        self.failure = TraceError(
            f"{self.subject} {action} at {sites.call_site()}, which a compiled graph cannot repeat; {remedy}"
        )
        raise self.failure

    # Real tensors

    def stand_in(self, tensor: Any) -> Any:
        storage = tensor._storage
        if type(storage) is Memory:
            return tensor if storage.owner is self.identity else storage.wait()
        if storage is None:
            return tensor
        if type(storage) is sparse.Rows:
            if type(storage.values._storage) is not Memory and not storage.values.is_meta:
                self.refuse("uses a sparse tensor from outside", "pass its indices and values, or to_dense()")
            return tensor
        return (self.captured.get(id(tensor)) or self.capture(tensor, tensor._layout))[1]

    def stand_ins(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([self.stand_in(each) if isinstance(each, Handle) else each for each in inputs])

    def capture(self, tensor: Tensor, layout: Layout, name: str = "") -> tuple[Tensor, Tensor, Value]:
        """Makes an input of the tensor, which the plan will expect in this layout."""
        layout = layout if layout.meta.device.sbp is None else preserved_layout(layout)
        value = Value(layout, name=name)
        place = _place(tensor)
        if place in self._memories:
            made = memory.alias(self._memories[place])
        else:
            made = self._memories[place] = self.tensor(self._as_used(tensor, value))
        made = made if type(tensor) is Tensor else Tensor._adopt(type(tensor), made)
        vars(made).update(vars(tensor))
        with traced_by(None):
            wanted, is_leaf = tensor.requires_grad, tensor.is_leaf
        if wanted:
            made._requires_grad = True
            made._node = nodes.AccumulateGrad(made)
            if not is_leaf:
                made._node = nodes.Alias(made._node)
            elif self.differentiation is not None:
                made._node.hooks = tensor._node.hooks
        self.captured[id(tensor)] = tensor, made, value
        return tensor, made, value

    def _as_used(self, tensor: Tensor, value: Value) -> Value:
        axis = vars(tensor).get("_gathered_axis")
        if not self.gathers or axis is None or tensor.is_local:
            return value
        layout = preserved_layout(value.layout, None, with_axis(value.meta.device, axis, broadcast))
        (self._gathered[value],) = self.emit(COPY, (value,), (layout,), [layout])
        return self._gathered[value]

    def updates_by_rows(self, weight: Tensor) -> bool:
        made = self.stand_in(weight)
        return any(id(each) in self.captured and self.captured[id(each)][1] is made for each in self.sparse_parameters)

    def grad_holder(self, tensor: Tensor) -> Tensor:
        if self.differentiation is None and type(tensor._storage) is not Memory:
            self.refuse("uses .grad", "do that outside it, or compile the whole step with nn.Graph")
        return self.stand_in(tensor)

    def rebinding(self, tensor: Tensor, source: Tensor) -> Tensor:
        if type(tensor._storage) not in (Memory, type(None)) or any(
            tensor is made for _, made, _ in self.captured.values()
        ):
            self.refuse("gives an outside tensor another shape or other memory", "change it with copy_()")
        return self.stand_in(source)

    def rearrange(self, tensor: Tensor, order: Sequence[int]) -> None:
        """Nodes know only logical strides, so an input may move even after they have read it."""
        if type(tensor._storage) is not _native.Storage:
            return
        before = _place(tensor)
        with traced_by(None):
            layouts.rearrange(tensor, order)
        if id(tensor) in self.captured and before in self._memories:
            self._memories[_place(tensor)] = self._memories.pop(before)
            self.captured[id(tensor)][2].layout = tensor._layout

    def viewing_memory(self, tensor: Tensor, is_absolute: bool, span: int) -> None:
        """Before `as_strided`. Of an outside tensor's memory, a graph gets only the elements."""
        tensor, self._sees_strides = self.stand_in(tensor), True
        storage = tensor._storage
        if any(storage is made._storage for _, made, _ in self.captured.values()):
            if is_absolute or not _is_dense(storage.whole) or tensor._offset + span > storage.whole.span:
                self.refuse("calls as_strided on the memory around an outside tensor", "clone() the tensor first")

    def slicing(self, key: slice) -> None:
        """Before a slice is taken, with its bounds as they were written."""

    def read(self, tensor: Tensor, write: bool) -> np.ndarray:
        """Only what follows from constants alone has values yet."""
        known = None if write else constants.evaluate(self.nodes, self.value(tensor))
        if known is None:
            remedy = "use tensor ops such as where(), or return the tensor and read it outside"
            self.refuse("reads a tensor's value", remedy)
        with traced_by(None):
            return memory.array_view(known)

    # Traced tensors and their values

    def tensor(self, value: Value) -> Tensor:
        layout = logical(value.layout)
        return new_tensor(Memory(value, layout, self.identity, _native.call_site()), layout)  # type: ignore[arg-type]

    def allocate(self, layout: Layout) -> Tensor:
        layout = logical(layout if layout.meta.device.sbp is None else preserved_layout(layout))
        return new_tensor(Memory(None, layout, self.identity, _native.call_site()), layout)  # type: ignore[arg-type]

    def constant(self, array: np.ndarray, layout: Layout | None, op: str) -> Tensor:
        with traced_by(None):
            if layout is not None and layout.meta.device.sbp is not None:
                # Any rank's plan can be cut from the whole.
                return self.tensor(
                    Value(layout, memory.from_array(array, Layout(layout.meta.on(CPU), layout.strides), op))
                )
            real = memory.from_array(array, layout, op)
        return real if real.is_meta else self.tensor(Value(real._layout, real))

    def number(self, example: float, name: str = "") -> Any:
        """A number whose value arrives with each call. It only works as an op's input."""
        return self.number_of(Value(Layout(number_meta(example)), name=name))  # type: ignore[arg-type]

    @staticmethod
    def number_of(value: Value) -> Any:
        made: Any = _Real() if value.meta.dtype.is_floating_point else _Integer()
        made.value = value
        return made

    def random_key(self, generator: Any) -> tuple[int, int]:
        keys = self.draws.get(generator) or self.draws.setdefault(generator, [self.number(0)])
        keys.append(self.number(0))
        return keys[0], keys[-1]

    def value(self, input: Any) -> Any:
        """An op's input as the IR has it."""
        if isinstance(input, _Real | _Integer):
            return input.value
        if not isinstance(input, Handle):
            return input.item() if isinstance(input, np.generic) else input
        tensor = self.stand_in(input)
        if tensor.is_sparse:
            self.refuse("hands out a sparse tensor", "use to_dense(), or a reduction such as norm()")
        return self._window(tensor._storage, tensor._layout, tensor._offset * tensor.itemsize)

    def _contents(self, storage: Memory) -> Value:
        if storage.value is None:
            (storage.value,) = self.emit(COPY, (0,), (storage.whole,), [storage.whole])
        return storage.value

    def _window(self, storage: Memory, layout: Layout, offset: int) -> Value:
        whole = self._contents(storage)
        if _is_all(storage.whole, layout, offset):
            return whole
        frame = Frame(storage.whole, layout, offset)
        if (whole, frame) not in self._windows:
            (self._windows[whole, frame],) = self.emit(WINDOW, (whole,), (frame,), [layout])
        return self._windows[whole, frame]

    def _store(self, destination: Tensor, source: Any) -> None:
        storage, layout, offset = destination._storage, destination._layout, destination._offset * destination.itemsize
        size = layout.meta.numel * destination.itemsize
        if not size and storage.nbytes:
            return
        self._overwritten.add(storage.value)
        is_cut = layout.meta.device.sbp is not None and not _is_all(storage.whole, layout, offset)
        if is_cut or offset or size != storage.nbytes or not all(map(_is_dense, (layout, storage.whole))):
            inputs, frame = (self._contents(storage), source), Frame(storage.whole, layout, offset)
            (storage.value,) = self.emit(OVERWRITE, inputs, (frame,), [storage.whole])
            return
        if type(source) is not Value or not _is_all(source.layout, layout, 0):
            (source,) = self.emit(COPY, (source,), (layout,), [layout])
        if not _is_all(storage.whole, layout, 0):
            (source,) = self.emit(WINDOW, (source,), (Frame(layout, storage.whole, 0),), [storage.whole])
        storage.value = source

    # Ops

    def emit(self, op: Op, inputs: Sequence[Any], attributes: Any, results: Sequence[Layout]) -> tuple[Value, ...]:
        outputs = tuple([Value(layout) for layout in results])
        site = _native.call_site()
        self.nodes.append(Node(op, tuple(inputs), attributes, outputs, site, self.backward, self.region, "", self.part))
        return outputs

    def _infer(self, op: Op, inputs: tuple[Any, ...], attributes: tuple[Any, ...]) -> list[Layout] | None:
        key = launch_key(inputs, attributes)
        if (op, key) not in self._inferred:
            self._inferred[op, key] = execution.infer(op, execution.describe(op, key, inputs), attributes)
        return self._inferred[op, key]

    def _run_now(self, op: Op, inputs: tuple[Any, ...], attributes: tuple[Any, ...]) -> Any:
        """For an op whose result's shape depends on the data, which must then be constant."""
        values = [self.value(each) for each in inputs]
        known = [constants.evaluate(self.nodes, each) if type(each) is Value else each for each in values]
        if any(real is None and value is not None for real, value in zip(known, values)):
            remedy = "keep the shape fixed with where() or a mask, or do this outside"
            self.refuse(f"calls {op.name}, whose result's shape depends on the data,", remedy)
        with traced_by(None):
            made = execution.execute(op, tuple(known), attributes)
            results = [each.clone() for each in (made if type(made) is tuple else [made])]
        return execution.unpacked([self.tensor(Value(each._layout, each)) for each in results])

    def record(self, op: Op, inputs: tuple[Any, ...], attributes: tuple[Any, ...]) -> Any:
        """None for views and meta tensors, which need no node."""
        if op.geometry is not None:
            return None
        inputs = self.stand_ins(inputs)
        if sparse.is_among(inputs):
            return sparse.compute(op, inputs, attributes)
        if complexes.needs_rule(op, *inputs, *attributes):
            return complexes.compute(op, inputs, attributes)
        attributes = tuple([logical(each) if isinstance(each, Layout) else each for each in attributes])
        results = self._infer(op, inputs, attributes)
        if results is None:
            return self._run_now(op, inputs, attributes)
        if any(layout.meta.device is META for layout in results):
            return None
        if op is not COPY and crossings.is_needed([getattr(each, "_layout", None) for each in inputs], results):
            return crossings.run(op, inputs, attributes, results)
        if found := execution.composite(
            op, [getattr(each, "_layout", None) or number_meta(each) for each in inputs], attributes
        ):
            return execution.decompose(op, inputs, attributes, found)
        return self._emit_call(op, inputs, attributes, results)

    def _emit_call(self, op: Op, inputs: tuple[Any, ...], attributes: tuple[Any, ...], results: list[Layout]) -> Any:
        """The op's results. The inputs that it changes get their new values."""
        changed = [inputs[position] for position in (op.updates(len(inputs), *attributes) if op.updates else ())]
        new = [preserved_layout(each._layout) for each in changed]
        outputs = self.emit(op, [self.value(each) for each in inputs], attributes, [*results, *new])
        for destination, value in zip(changed, outputs[len(results) :]):
            self._store(destination, value)
        return execution.unpacked([self.tensor(value) for value in outputs[: len(results)]])

    def record_into(self, op: Op, destination: Tensor, inputs: tuple[Any, ...], attributes: tuple[Any, ...]) -> None:
        destination, inputs = self.stand_in(destination), self.stand_ins(inputs)
        if sparse.is_among((destination, *inputs)):
            sparse.write(op, destination, inputs, attributes)
            return None
        if complexes.needs_rule(op, destination, *inputs):
            complexes.write(op, destination, inputs, attributes)
            return None
        # The op makes a value of its own, which need not have the destination's gaps.
        attributes = tuple(
            [logical(preserved_layout(each)) if isinstance(each, Layout) else each for each in attributes]
        )
        results = self._infer(op, inputs, attributes)
        assert results is not None
        execution.check_destination(op, results[0].meta, destination._layout)
        if crossings.is_needed([getattr(each, "_layout", None) for each in inputs], [destination._layout]):
            crossings.run_into(op, destination, inputs, attributes)
            return None
        common_device(op.name, results[0].meta, destination._layout.meta)
        if op is COPY or op is ASSIGN:
            return self._store(destination, self.value(inputs[-1]))
        return self._store(destination, self.emit(op, [self.value(each) for each in inputs], attributes, results)[0])

    def check_backward(self) -> None:
        if self.differentiation is None and not self._depth:
            self.refuse("calls backward()", "call it outside, or compile the step as an nn.Graph with add_optimizer()")

    @contextlib.contextmanager
    def differentiating(self, root: engine.Root, stores: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if stores and self.differentiation is not None and not self._depth:
                stack.enter_context(self.differentiation(root))
            stack.callback(vars(self).update, backward=self.backward, _depth=self._depth)
            self.backward, self._depth = True, self._depth + 1
            yield

    @contextlib.contextmanager
    def recomputed(self) -> Iterator[None]:
        outer, self.region = self.region, self.region or next(self._regions)
        try:
            yield
        finally:
            self.region = outer

    @contextlib.contextmanager
    def calling(self, module: Any, arguments: Sequence[Any]) -> Iterator[None]:
        if self._on_module is not None:
            self._on_module(module, self._module_depth, arguments)
        self._module_depth += 1
        try:
            with self.recomputed() if vars(module).get("_recomputed") else contextlib.nullcontext():
                yield
        finally:
            self._module_depth -= 1

    def staged(self, module: Any, arguments: Any) -> Any:
        """The arguments, on the placement of the module's stage."""
        place = vars(module).get("_stage_placement")

        def move(tensor: Tensor) -> Tensor:
            if tensor.is_local or tensor.placement is place:
                return tensor
            axes = len(place.shape)
            return tensor.to_global(place, tensor.sbp if len(tensor.sbp) == axes else [broadcast] * axes)

        if place is None:
            return arguments
        # A recomputed module keeps what it has received, and does not ask for it again.
        region, self.region = self.region, 0
        try:
            return nesting.mapped(move, arguments)
        finally:
            self.region = region

    def contents(self) -> dict[int, Value]:
        """What each outside tensor holds now."""
        return {key: made._storage.value for key, (_, made, _) in self.captured.items()}

    def writes_inputs(self, inputs: Sequence[Value]) -> bool:
        """Whether their strides matter: the code saw them, or wrote to one, or to a copy that could be a view."""
        near = set(inputs)
        for node in self.nodes:
            if node.op in (WINDOW, COPY) and not near.isdisjoint(node.operands):
                near.update(node.outputs)
        return self._sees_strides or not near.isdisjoint(self._overwritten)

    def computation(self, tensors: Sequence[Value], outputs: Sequence[Value]) -> Computation:
        """Its inputs are these tensors, then each generator's keys."""
        firsts = {
            id(made._storage): (value, made._storage.value) for _, made, value in reversed(self.captured.values())
        }
        updates = {old: new for old, new in reversed(firsts.values()) if new is not self._gathered.get(old, old)}
        for old in [each for each in updates if each in self._gathered]:
            (updates[old],) = self.emit(COPY, (updates[old],), (old.layout,), [old.layout])
        return Computation(
            [*tensors, *(key.value for keys in self.draws.values() for key in keys)], self.nodes, outputs, updates
        )


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return id(tensor._storage), tensor._offset, tensor._layout


def _is_dense(layout: Layout) -> bool:
    return strides.is_dense(layout.meta.shape, layout.strides)


def _is_all(whole: Layout, layout: Layout, offset: int) -> bool:
    return (
        not offset
        and whole.meta is layout.meta
        and (whole is layout or strides.equivalent(whole.meta.shape, whole.strides, layout.strides))
    )
