"""Makes an operator's `Op` records. Their inputs are flat, so each length of a dynamic list has its own."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from braidflow.core.meta import TensorMeta
from braidflow.core.op import REGISTRY, Op
from braidflow.kernel.blocks import BlockProgram
from braidflow.tensor import apply

if TYPE_CHECKING:
    from braidflow.opkit.operator import Operator

# For each declared input or output: a dynamic one's length, 0 for an optional output that is absent, and otherwise 1.
Counts = tuple[int, ...]


def flattened(declared: Iterable[Any], values: Iterable[Any]) -> list[Any]:
    return [item for each, value in zip(declared, values) for item in (value if each.kind == "dynamic" else [value])]


def grouped(declared: Iterable[Any], counts: Counts, values: Iterable[Any]) -> list[Any]:
    """One entry for each that is declared, and then the rest of the values."""
    rest = iter(values)
    groups = [[*itertools.islice(rest, count)] for count in counts]
    return [*(own if each.kind == "dynamic" else own[0] if own else None for each, own in zip(declared, groups)), *rest]


def _flat_names(declared: Iterable[Any], counts: Counts) -> dict[str, list[str]]:
    return {
        each.name: [f"{each.name}[{at}]" for at in range(count)] if each.kind == "dynamic" else [each.name] * count
        for each, count in zip(declared, counts)
    }


def infer_outputs(operator: Operator, metas: Sequence[Any], attributes: Sequence[Any]) -> list[list[TensorMeta]]:
    """From grouped metas to the metas of each new output. It validates the call."""
    signature = operator.signature
    types = signature.choose(operator.types_of(metas))
    inferred, outputs = operator.infer(*metas, *attributes), signature.new_outputs
    entries = [inferred] if len(outputs) == 1 else inferred or []
    if not isinstance(entries, list | tuple) or len(entries) != len(outputs):
        raise TypeError(f"{signature.op}: infer must return {len(outputs)} metas or shapes, but returned {inferred!r}")

    def meta(name: str, entry: Any) -> TensorMeta:
        if isinstance(entry, TensorMeta):
            return TensorMeta(entry.shape, types.get(name, entry.dtype))
        if name not in types or not isinstance(entry, list | tuple) or not all(type(size) is int for size in entry):
            raise TypeError(f"{signature.op}: infer must give {name} a meta, or a shape if it has types; got {entry!r}")
        return TensorMeta(entry, types[name])

    return [
        [meta(each.name, item) for item in flattened([each], [entry]) if item is not None or each.kind != "optional"]
        for each, entry in zip(outputs, entries)
    ]


def _registered(name: str, *arguments: Any, **fields: Any) -> Op:
    # Running a definition again, as in a notebook, replaces it.
    REGISTRY.pop(name, None)
    return Op(name, *arguments, **fields)


class Records:
    """`op` runs the kernel. Where that writes in place, `functional` does so on copies, for autograd."""

    def __init__(self, operator: Operator, counts: Counts, output_counts: Counts) -> None:
        self._operator, signature = operator, operator.signature
        self._signature, self._counts, self._output_counts = signature, counts, output_counts
        self._names = _flat_names(signature.inputs, counts)
        inputs = [*itertools.chain(*self._names.values())]
        outputs = [*itertools.chain(*_flat_names(signature.new_outputs, output_counts).values())]
        self.updated = [inputs.index(name) for each in signature.outputs for name in self._names.get(each.name, ())]
        lengths = [count for each, count in zip(signature.inputs, counts) if each.kind == "dynamic"]
        lengths += [count for each, count in zip(signature.new_outputs, output_counts) if each.kind != "required"]
        name, attributes = f"{signature.op}{lengths or ''}", [each.name for each in signature.attributes]
        gradient = self._gradient()
        self.op = _registered(
            name,
            inputs,
            attributes,
            infer=self._infer,
            gradient=None if self.updated else gradient,
            labels=operator.labels and self._regrouping(operator.labels),
            linear=[[flat for each in group for flat in self._names[each]] for group in operator.linear],
            piece=operator.piece and self._piece,
            kernel=BlockProgram(self._regrouping(operator.tiling, 1), [*map(self._phase, operator.phases)], outputs),
            updates=(lambda *arguments: self.updated) if self.updated else None,
        )
        self.functional = self.op
        if self.updated:
            fields = {"infer": self._infer_all, "decomposition": self._on_copies, "gradient": gradient}
            self.functional = _registered(f"{name}_copy", inputs, attributes, **fields)

    def group(self, values: Iterable[Any]) -> list[Any]:
        return grouped(self._signature.inputs, self._counts, values)

    def outputs(self, inputs: Sequence[Any], made: Sequence[Any]) -> list[Any]:
        """The declared outputs, from the flat inputs and the new outputs."""
        given, new = self.group(inputs), iter(grouped(self._signature.new_outputs, self._output_counts, made))
        return [next(new) if source is None else given[source] for source in self._signature.sources]

    def flat_outputs(self, inputs: Sequence[Any], made: Sequence[Any]) -> list[Any]:
        return [each for each in flattened(self._signature.outputs, self.outputs(inputs, made)) if each is not None]

    def _regrouping(self, function: Callable[..., Any], skipped: int = 0) -> Callable[..., Any]:
        return functools.wraps(function)(lambda *flat: function(*flat[:skipped], *self.group(flat[skipped:])))

    def _phase(self, function: Callable[..., None]) -> Callable[..., None]:
        declared, counts = [*self._signature.inputs, *self._signature.new_outputs], self._counts + self._output_counts
        return functools.wraps(function)(lambda block, *flat: function(block, *grouped(declared, counts, flat)))

    def _infer(self, *arguments: Any) -> list[TensorMeta]:
        values, count = self.group(arguments), len(self._counts)
        return [*itertools.chain(*infer_outputs(self._operator, values[:count], values[count:]))]

    def _infer_all(self, *arguments: Any) -> list[TensorMeta]:
        return self.flat_outputs(arguments, self._infer(*arguments))

    def _on_copies(self, *arguments: Any) -> list[Any]:
        count = len(self.op.inputs)
        inputs = [each.clone() if at in self.updated else each for at, each in enumerate(arguments)]
        return self.flat_outputs(inputs, listed(apply(self.op, tuple(inputs[:count]), arguments[count:])))

    def _piece(self, piece: Any, *arguments: Any) -> list[Any]:
        """The rule is given, and returns, what the operator itself would."""
        assert self._operator.piece is not None
        made = self._operator.piece(piece._replace(inputs=self.group(piece.inputs)), *self.group(arguments))
        made = [made] if len(self._signature.outputs) == 1 else made
        new = [each for each, source in zip(made, self._signature.sources) if source is None]
        return [each for each in flattened(self._signature.new_outputs, new) if each is not None]

    def _gradient(self) -> Any:
        rules, signature = self._operator.gradient, self._signature
        if rules is None:

            def missing(grad: Any) -> Any:
                raise NotImplementedError(
                    f"{signature.op} has no gradient; give its Operator one, or detach() its inputs"
                )

            return missing
        if callable(rules):
            return self._rule(rules, None)
        return [rule and self._rule(rule, at) for rule, count in zip(rules, self._counts) for at in range(count)]

    def _rule(self, rule: Callable[..., Any], position: int | None) -> Any:
        """A rule names a dynamic input as a whole, and the record's rule names its members."""
        wanted = list(inspect.signature(rule).parameters)
        dynamic = {each.name: self._names[each.name] for each in self._signature.inputs if each.kind == "dynamic"}
        dynamic |= {f"{name}_meta": [f"{each}_meta" for each in members] for name, members in dynamic.items()}
        parameters = [flat for name in wanted if name != "position" for flat in dynamic.get(name, [name])]
        # A caller may leave any of several outputs unused, which a rule should not have to foresee.
        if len(self._signature.outputs) > 1 or any(each.kind == "dynamic" for each in self._signature.outputs):
            parameters = ["filled_grads" if name in ("grad", "grads") else name for name in parameters]

        def call(*values: Any) -> Any:
            given: dict[str, Any] = dict(zip(parameters, values), position=position)
            given |= {name: [given[each] for each in dynamic[name]] for name in wanted if name in dynamic}
            if grads := given.get("filled_grads"):
                given |= {"grad": grads[0], "grads": grads}
            if "needs" in given:
                given["needs"] = self.group(given["needs"])
            result = rule(*map(given.__getitem__, wanted))
            return result if position is not None else self._all_gradients(result)

        call.parameters = parameters  # type: ignore[attr-defined]
        return call

    def _all_gradients(self, result: Any) -> list[Any]:
        inputs = self._signature.inputs
        entries = result if isinstance(result, list | tuple) else [result]
        if len(entries) != len(inputs):
            raise TypeError(f"{self._signature.op}: its gradient must return {len(inputs)} entries, not {len(entries)}")
        entries = [
            entry or [None] * count if each.kind == "dynamic" else entry
            for each, entry, count in zip(inputs, entries, self._counts)
        ]
        return flattened(inputs, entries)


def listed(result: Any) -> Sequence[Any]:
    return result if type(result) is tuple else (result,)
