"""A function compiled for one kind of call: a forward plan, and backward plans that autograd runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from braidflow.core.meta import Layout, TensorMeta, preserved_layout
from braidflow.graph import partition
from braidflow.graph.cache import compiling
from braidflow.graph.ir import Value
from braidflow.graph.launching import launch
from braidflow.graph.pipeline import make_plan, optimize
from braidflow.graph.python.arguments import Request
from braidflow.graph.python.guard import Binding
from braidflow.graph.trace import Trace
from braidflow.graph.tracer import Tracer, logical
from braidflow.tensor import Tensor, engine, history, nodes, sparse
from braidflow.tensor.grad_mode import no_grad
from braidflow.tensor.saved import Saved
from braidflow.tensor.state import state


def _gradient_layout(layout: Layout) -> Layout:
    """Autograd hands a global tensor's gradient over split like the tensor, and never as a partial sum."""
    where: Any = layout.meta.device
    return logical(preserved_layout(layout, None, None if where.sbp is None else where.without_partial()))


def _computed_from(outputs: Sequence[Any]) -> list[list[int]]:
    """For each of these edges, the positions of those whose history has it."""
    users: dict[nodes.Edge, list[int]] = {edge: [] for edge in outputs}
    for position, (last, _) in enumerate(outputs if len(outputs) > 1 else ()):
        seen, stack = {last}, [last]
        while stack:
            for edge in filter(None, stack.pop().edges):
                if edge in users:
                    users[edge].append(position)
                if edge[0] not in seen:
                    seen.add(edge[0])
                    stack.append(edge[0])
    return [users[edge] for edge in outputs]


class Variant:
    def __init__(
        self, name: str, subject: str, function: Callable[..., Any], request: Request, parameters: Sequence[str]
    ) -> None:
        self.name = name
        # The seed of each output that requires a gradient, by position, and the input that each gradient is for.
        self.seeds: dict[int, Value] = {}
        # For each seed, the other seeds whose gradients pass through its output inside the plan.
        self.later: list[list[int]] = []
        leaves: list[Value] = []
        # Each gradient's meta, and whether it is sparse, and so takes two outputs.
        self._kinds: list[tuple[TensorMeta, bool]] = []
        tracer = Tracer(subject)
        self.trace = trace = Trace(
            tracer,
            request,
            parameters,
            lambda: function(*request.arguments, **request.keywords),
            lambda outputs: self._differentiate(tracer, outputs, leaves),
            is_graph=False,
        )
        if trace.failure is not None:
            return
        joint = optimize(trace.computation)
        positions = {value: position for position, value in enumerate(joint.inputs)}
        self._halves = partition.split(joint, trace.output_count)
        self._forward = make_plan(name, self._halves.forward)
        self._leaves = [positions[value] for value in leaves]
        self._kept = [positions[value] for value in self._halves.kept]
        self._backward: dict[Any, tuple[Any, list[bool]]] = {}

    def _differentiate(self, tracer: Tracer, outputs: Sequence[Tensor], leaves: list[Value]) -> list[Value]:
        for real, made, _ in list(tracer.captured.values()):
            if made._requires_grad != real._requires_grad or type(made._node) not in _UNTOUCHED:
                tracer.refuse("changes the autograd history of an outside tensor", "use out-of-place ops on it")
            # Such a hook is for the whole gradient, of which the plan sees only its own share.
            if made._node is not None and made._node.hooks is not None and any(vars(made._node.hooks).values()):
                tracer.refuse("hooks or retains the gradient of an outside tensor", "do that outside, or on a clone()")
        if any(each.retains_grad or (each.requires_grad and each.is_leaf) for each in outputs):
            tracer.refuse("hands out a tensor that is to collect its own .grad", "set that up outside it")
        roots = {position: each for position, each in enumerate(outputs) if each.requires_grad}
        wanted = [(made, value) for _, made, value in tracer.captured.values() if made._requires_grad]
        if not roots or not wanted:
            return []
        self.seeds = {position: Value(_gradient_layout(each._layout)) for position, each in roots.items()}
        self.later = _computed_from([history.edge_to(each) for each in roots.values()])
        seeds = [tracer.tensor(value) for value in self.seeds.values()]
        before, tracer.backward = tracer.contents(), True
        try:
            gradients = engine.grad([*roots.values()], [made for made, _ in wanted], seeds, allow_unused=True)
        except Exception as error:
            if tracer.failure is not None:
                raise
            tracer.refuse(f"has a backward pass that fails ({error}),", "call it under no_grad()")
        if any(before.get(key, value) is not value for key, value in tracer.contents().items()):
            tracer.refuse("changes an outside tensor in its backward pass", "do that in a hook outside it")
        leaves += [value for (_, value), gradient in zip(wanted, gradients) if gradient is not None]
        found = [gradient for gradient in gradients if gradient is not None]
        self._kinds = [(gradient._layout.meta, gradient.is_sparse) for gradient in found]
        return [tracer.value(part) for gradient in found for part in sparse.parts(gradient)]

    def run(self, request: Request, binding: Binding) -> Any:
        trace = self.trace
        inputs = (*request.tensors, *binding.state, *trace.draw())
        try:
            outputs = launch(self._forward, inputs, len(request.tensors))
        except BaseException:
            trace.undo_draw()
            raise
        if self._leaves:
            saved = [*outputs[trace.output_count :], *(inputs[position] for position in self._kept)]
            edges = [history.edge_to(inputs[position]) for position in self._leaves]
            node = CompiledNode(self, edges, [outputs[position]._layout.meta for position in self.seeds], saved)
            for index, position in enumerate(self.seeds):
                history.replace_node(outputs[position], node, index)
        return trace.finish(request, binding, outputs)

    def run_backward(self, saved: Sequence[Any], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        given = {seed: grad for seed, grad in zip(self.seeds.values(), grads) if grad is not None}
        inputs = (*saved, *given.values())
        key = tuple([getattr(each, "_layout", None) for each in (*saved, *grads)])
        if key not in self._backward:
            values = [*self._halves.saved, *self._halves.kept, *given]
            layouts = {value: getattr(each, "_layout", value.layout) for value, each in zip(values, inputs)}
            with compiling():
                half, exists = partition.backward_half(self._halves, layouts, {*self.seeds.values()} - {*given}, given)
                if len(self._backward) >= _MOST_BACKWARD_PLANS:
                    self._backward = {}
                self._backward[key] = make_plan(f"{self.name}.backward", half), exists
        plan, exists = self._backward[key]
        outputs = iter(launch(plan, inputs, len(inputs)))
        parts = iter([next(outputs) if found else None for found in exists])
        return [sparse.rebuilt(meta, is_sparse, parts) for meta, is_sparse in self._kinds]


_MOST_BACKWARD_PLANS = 8
_UNTOUCHED = (type(None), nodes.AccumulateGrad, nodes.Alias)


class CompiledNode(nodes.Node):
    __slots__ = ("variant", "saved")

    def __init__(self, variant: Variant, edges: Sequence[Any], metas: Sequence[Any], saved: Sequence[Any]) -> None:
        super().__init__(edges, metas)
        self.variant = variant
        with no_grad():
            self.saved: list[Any] | None = [
                Saved(each.detach(), state.packing) if isinstance(each, Tensor) else each for each in saved
            ]

    def backward(self, grads: nodes.Gradients, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        if self.saved is None:
            raise nodes.already_released(self.name())
        if state.grad_enabled:
            raise RuntimeError(
                f"{self.variant.name} is compiled, so it does not support create_graph=True; call autograd.grad "
                "inside the compiled function, or use the function as it is"
            )
        saved = [each.load(self.name(), None) if type(each) is Saved else each for each in self.saved]
        return self.variant.run_backward(saved, grads)

    def check_watched(self, outputs: Sequence[int], grads: nodes.Gradients) -> None:
        for output in outputs:
            if any(grads[later] is not None for later in self.variant.later[output]):
                raise RuntimeError(
                    f"the compiled {self.variant.name} computes one result from another ({self.metas[output]}), whose "
                    "whole gradient stays in the plan, out of reach of a hook, retain_grad() and autograd.grad(). "
                    "Call register_hook() or retain_grad() on it inside the compiled code, or do not compile that."
                )

    def release(self) -> None:
        if self.saved:
            self.saved = None

    def name(self) -> str:
        return "CompiledFunctionBackward"
