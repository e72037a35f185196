"""Templates for what a traced call hands back or leaves behind: each later call fills them with its own tensors."""

from __future__ import annotations

import collections
import copy
import functools
import types
from collections.abc import Callable, Iterator, MappingView, Sequence
from typing import Any, NamedTuple

import numpy as np

from braidflow._native import new_tensor
from braidflow.graph.python.holders import MISSING
from braidflow.graph.python.survey import PLAIN, Survey, is_users
from braidflow.graph.tracer import Memory, Tracer
from braidflow.tensor import Tensor, sparse


class Call(NamedTuple):
    outputs: Sequence[Tensor]
    # What the references stand for in this call.
    objects: Sequence[Any]


Template = Callable[[Call], Any]
# They may hide traced tensors, or be used up.
_UNCOPIABLE = (Iterator, MappingView, types.FunctionType, types.MethodType, functools.partial)


class Templates:
    def __init__(self, tracer: Tracer, survey: Survey) -> None:
        self._tracer, self._survey = tracer, survey
        self._originals = {id(made): real for real, made, _ in tracer.captured.values()}
        # The first outside tensor on each traced memory.
        self._sources = {id(made._storage): real for real, made, _ in reversed(tracer.captured.values())}
        self.takes_views = False
        self._open: set[int] = set()
        self._outputs: dict[int, int] = {}
        self.tensor_count = 0
        self.outputs: list[Tensor] = []
        # Objects that existed before the call.
        self.references: list[Any] = []

    def reference(self, value: Any) -> Template:
        position = len(self.references)
        self.references.append(value)
        return lambda call: call.objects[position]

    def of(self, value: Any, copies_tensors: bool = False) -> Template:
        """With `copies_tensors`, an outside tensor is handed back as a copy, and not itself."""
        if isinstance(value, Tensor):
            self.tensor_count += 1
            return self._tensor(value, copies_tensors)
        if value is MISSING or isinstance(value, (*PLAIN, type, types.ModuleType)):
            return lambda call: value
        is_container = isinstance(value, tuple | list | dict)
        if id(value) in self._survey.positions and not (copies_tensors and is_container):
            return self.reference(value)
        if id(value) in self._open:
            self._tracer.refuse("returns or stores an object that contains itself", "use tuples, lists or dicts")
        self._open.add(id(value))
        try:
            return self._composite(value, lambda each: self.of(each, copies_tensors))
        finally:
            self._open.remove(id(value))

    def _tensor(self, tensor: Tensor, copies: bool) -> Template:
        if tensor.is_sparse and any(type(each._storage) is Memory for each in sparse.parts(tensor)):
            return self._sparse(tensor)
        layout, tensor = tensor._layout, self._originals.get(id(tensor), tensor)
        if tensor._storage is None and id(tensor) not in self._survey.positions:
            return lambda call: new_tensor(None, layout)
        if type(tensor._storage) is not Memory and not (copies and tensor._storage is not None):
            return self.reference(tensor)
        if type(tensor._storage) is Memory and type(tensor) is not Tensor:
            self._tracer.refuse(f"creates a {type(tensor).__name__}", "call the model once before compiling it")
        source = None if copies or tensor.requires_grad else self._sources.get(id(tensor._storage))
        if source is not None and source.dtype is tensor.dtype:
            return self._view(source, tensor)
        position = self._outputs.setdefault(id(tensor), len(self.outputs))
        self.outputs += [tensor] * (position == len(self.outputs))
        return lambda call: call.outputs[position]

    def _sparse(self, tensor: Any) -> Template:
        """Its parts are outputs of their own, since nobody may write into them."""
        rows, values = (self._tensor(each.detach(), copies=True) for each in sparse.parts(tensor))
        meta, flags = tensor._layout.meta, (tensor._storage.has_gaps, tensor._storage.is_coalesced)
        return lambda call: sparse.wrap(meta, sparse.Rows(rows(call), values(call), *flags))

    def _view(self, source: Tensor, view: Tensor) -> Template:
        """A view of an outside tensor stays one, so that a later write to either shows in both."""
        base, shape, strides, offset = self.reference(source), view.shape, view._layout.strides, view._offset
        if (shape, strides, offset) == (source.shape, source._layout.strides, 0):
            return lambda call: base(call).detach()
        self.takes_views = True
        return lambda call: base(call).detach().as_strided(shape, strides, base(call).storage_offset() + offset)

    def _composite(self, value: Any, of: Callable[[Any], Template]) -> Template:
        kind = type(value)
        if isinstance(value, np.ndarray):
            return lambda call: value.copy()
        if kind is collections.deque:
            most, listed = value.maxlen, [of(each) for each in value]
            return lambda call: collections.deque([item(call) for item in listed], most)
        if kind is types.FunctionType and not value.__closure__ and not value.__defaults__:
            return lambda call: value
        if isinstance(value, _UNCOPIABLE):
            self._tracer.refuse(f"returns or stores a new {kind.__name__} object", "use tuples, lists or dicts")
        if isinstance(value, tuple | list | set | frozenset):
            make: Any = functools.partial(tuple.__new__, kind) if isinstance(value, tuple) else kind
            items = [of(each) for each in value]
            return lambda call: make([item(call) for item in items])
        entries = {key: of(each) for key, each in value.items()} if isinstance(value, dict) else {}
        if kind is dict:
            return lambda call: {key: entry(call) for key, entry in entries.items()}
        slots = [
            name
            for base in kind.__mro__
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if type(member) is types.MemberDescriptorType and hasattr(value, name)
        ]
        known = self.tensor_count
        attributes = {name: of(getattr(value, name)) for name in [*getattr(value, "__dict__", ()), *slots]}
        if not isinstance(value, dict) and known == self.tensor_count and not (attributes and is_users(kind)):
            return lambda call: value
        # The original may hold the call's inputs.
        blank = _filled(value, dict.fromkeys(attributes), dict.fromkeys(entries))
        return lambda call: _filled(
            blank,
            {name: attribute(call) for name, attribute in attributes.items()},
            {key: entry(call) for key, entry in entries.items()},
        )


def _filled(original: Any, attributes: dict[str, Any], entries: dict[Any, Any]) -> Any:
    made = copy.copy(original)
    for name, attribute in attributes.items():
        object.__setattr__(made, name, attribute)
    for key, entry in entries.items():
        made[key] = entry
    return made
