"""Walks the Python state that traced code can reach by the names that it uses.

The walk yields facts. Where two walks agree on them, the code would trace alike, and their tensors correspond.
"""

from __future__ import annotations

import collections
import enum
import functools
import gc
import io
import random
import sys
import threading
import types
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from braidflow.core.devices import device
from braidflow.core.dtypes import dtype
from braidflow.graph.python.holders import Holder, Path, spelled
from braidflow.graph.python.usage import ATTRIBUTE, CELL, Usage, is_library, openers
from braidflow.tensor import Tensor
from braidflow.tensor.nodes import AccumulateGrad, Hooks

PLAIN = (type(None), int, float, complex, str, bytes, range, type(...), np.generic, enum.Enum, dtype, device)
# Modules look these up by computed names.
_MEMBERS = ("_parameters", "_buffers", "_modules")
_ALWAYS = {
    *_MEMBERS,
    "__wrapped__",
    "_recomputed",
    "_stage_placement",
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
}
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
_CONTAINERS = (dict, list, set, collections.deque)
_MEMOIZED = type(functools.cache(int))
_STATEFUL = ("braidflow.nn.", "braidflow.models.", "braidflow.optim.", "braidflow.compiler.")


def plain_fact(value: Any) -> tuple[type, Any]:
    """Floats go by their text, since 0.0 equals -0.0 and NaN equals nothing."""
    return type(value), repr(value) if isinstance(value, float | complex | np.generic) else value


def _is_library(module: str) -> bool:
    return is_library(
        getattr(sys.modules.get(module), "__file__", None) or "<frozen" * (module in sys.builtin_module_names)
    )


def is_users(kind: type) -> bool:
    """Whether the attributes of its instances are the user's own state."""
    return kind is types.SimpleNamespace or kind.__name__ == "Namespace" or not _is_library(kind.__module__)


class Survey:
    def __init__(self, usage: Usage, ignored: Iterable[Hashable] = (), tallies: Iterable[Hashable] = ()) -> None:
        """Names that are `ignored` do not matter after all. What `tallies` hold is found, but may change."""
        self.usage, self._ignored, self._tallies = usage, set(ignored), set(tallies)
        self.facts: list[Any] = []
        self.paths: list[Path] = []
        # Everything with an identity, in the order of the walk.
        self.objects: list[Any] = []
        self.positions: dict[int, int] = {}
        self.names: dict[int, Path] = {}
        # What a fact knows only by its address, and so must stay alive.
        self.pinned: list[Any] = []
        self.holders: list[Holder] = []
        self.guards: list[tuple[Any, ...]] = []
        self.arrays: list[tuple[np.ndarray, bytes]] = []
        # Where an iterator was met that hides its position.
        self.iterator: Path = None
        # Python's and NumPy's, each with its state.
        self.generators: list[tuple[Any, Any]] = []
        # Functions with an `lru_cache`, each with its count of misses.
        self.memos: list[tuple[Any, int]] = []
        self._scopes: set[int] = set()
        self._waiting: dict[Hashable, list[tuple[Holder, str]]] = collections.defaultdict(list)
        self._queue: collections.deque[tuple[Any, Path, Hashable]] = collections.deque()

    def add(self, value: Any, name: str) -> None:
        self._queue.append((value, (None, "{}", name), None))
        self._drain()

    def notice(self, keys: Iterable[Hashable] = ()) -> None:
        """Catches up with what the usage has learnt."""
        for scope, variables in self.usage.scopes.items():
            if scope not in self._scopes:
                self._scopes.add(scope)
                self._hold(Holder(variables, None, scope))
        for key in keys:
            for holder, name in self._waiting.pop(key, ()):
                self._follow(holder, name)
        self._drain()

    def seal(self) -> None:
        """Ends the walk, and lets go of the values that do not matter."""
        self.guards += [holder.guard() for holder in self.holders]
        self.guards = [guard for guard in self.guards if len(guard) == 2 or guard[1]]
        self.holders, self._waiting = [], {}

    @staticmethod
    def by_name(paths: Iterable[Path], facts: Iterable[Any]) -> dict[str, Any]:
        return {spelled(path): fact[1] for path, fact in zip(paths, facts)}

    def _drain(self) -> None:
        while self._queue:
            value, path, key = self._queue.popleft()
            self.paths.append(path)
            self.facts.append((path[2], self._visit(value, path, key)))

    def _register(self, value: Any, path: Path) -> None:
        if self.positions.setdefault(id(value), len(self.objects)) == len(self.objects):
            self.objects.append(value)
            self.names[id(value)] = path

    def _key(self, holder: Holder, name: str) -> Hashable:
        return (CELL, holder.path[2]) if holder.scope is CELL else (holder.scope, name)

    def _hold(self, holder: Holder) -> None:
        self._register(holder.target, holder.path)
        self.holders.append(holder)
        usage, is_open = self.usage, self.usage.is_open(holder.owner) or holder.owner is Hooks
        for name in holder.held:
            key = self._key(holder, name)
            if is_open or name in _ALWAYS or key in usage.read or key in usage.tallied or key in usage.stored:
                self._follow(holder, name)
            else:
                self._waiting[key].append((holder, name))
                for opener in openers(holder.owner):
                    self._waiting[opener].append((holder, name))

    def _follow(self, holder: Holder, name: str) -> None:
        key, value = self._key(holder, name), holder.held[name]
        if name in holder.followed or key in self._ignored or (key in self._tallies and isinstance(value, PLAIN)):
            return
        holder.followed[name] = value
        path = holder.path if holder.scope is CELL else (holder.path, ".{}" if holder.path else "{}", name)
        self._queue.append((value, path, key))

    def _visit(self, value: Any, path: Path, key: Hashable) -> Any:
        kind = type(value)
        if isinstance(value, PLAIN):
            return plain_fact(value)
        if isinstance(value, tuple | frozenset):
            self._queue += [(each, (path, "[{}]", index), None) for index, each in enumerate(value)]
            return kind, len(value)
        if kind in _WRAPPERS:
            self._queue += [(getattr(value, name), (path, ".{}", name), None) for name in _WRAPPERS[kind]]
            return kind
        if kind is types.BuiltinFunctionType and isinstance(value.__self__, _CONTAINERS):
            self._queue.append((value.__self__, path, None))
            return kind, value.__name__
        if kind in (types.MappingProxyType, weakref.ref):
            self._queue.append((value() if kind is weakref.ref else gc.get_referents(value)[0], path, None))
            return kind
        if kind is types.BuiltinFunctionType:
            self._note_generator(value.__self__)
        if id(value) in self.positions:
            return self.positions[id(value)]
        self._register(value, path)
        if isinstance(value, Tensor):
            return self._visit_tensor(value, path)
        if isinstance(value, _CONTAINERS):
            return self._visit_container(value, path, key)
        if isinstance(value, np.ndarray):
            self.arrays.append((value, value.tobytes()))
            return kind, value.shape, value.dtype, self.arrays[-1][1]
        if kind is types.FunctionType:
            return self._visit_function(value, path)
        if kind is _MEMOIZED:
            self.memos.append((value, value.cache_info().misses))
        elif isinstance(value, threading.local):
            self._hold(Holder(value, path, ATTRIBUTE, [*vars(value)], kind))
        elif isinstance(value, type | types.ModuleType):
            self._visit_namespace(value, path)
        elif not self._note_generator(value) and self._visit_attributes(value, path):
            return kind
        elif hasattr(kind, "__next__") and not isinstance(value, io.IOBase):
            self.iterator = path
            return kind
        self.pinned.append(value)
        return kind, id(value)

    def _visit_tensor(self, tensor: Tensor, path: Path) -> Any:
        names = ("_layout", "_requires_grad")
        self.guards.append((tensor, (tensor._layout, tensor._requires_grad), names))
        if type(tensor._node) is AccumulateGrad:
            self.guards.append((tensor._node, (tensor._node.hooks,), ("hooks",)))
            self._queue += [(tensor._node.hooks, (path, ".{}", "hooks"), None)] if tensor._node.hooks else []
        self._hold(Holder(vars(tensor), path, ATTRIBUTE))
        return tensor._layout.meta, tensor._requires_grad, type(tensor)

    def _visit_container(self, container: Any, path: Path, key: Any) -> Any:
        has_logs = isinstance(container, dict) and list in map(type, container.values())
        if key in self._tallies and not has_logs:
            return type(container)
        holder = Holder(container, path)
        holder.reached_by = key
        self.holders.append(holder)
        parent, template = (path[0], ".{}") if path[2] in _MEMBERS else (path, "[{!r}]")
        for name, value in holder.held.items():
            if not isinstance(name, PLAIN):
                self._queue.append((name, (path, ".{}", "keys()"), None))
            self._queue.append(
                (value, (parent, template, name if isinstance(name, PLAIN) else ...), key if has_logs else None)
            )
        if not _is_library(type(container).__module__):
            self._visit_attributes(container, path)
        return type(container), len(container)

    def _visit_function(self, function: types.FunctionType, path: Path) -> Any:
        if hasattr(function, "__wrapped__"):
            self._queue.append((function.__wrapped__, path, None))
        if not is_library(function.__code__.co_filename):
            self._queue.append(((function.__defaults__, function.__kwdefaults__), (path, ".{}", "__defaults__"), None))
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
                if id(cell) not in self.positions:
                    self._hold(Holder(cell, (None, "{}", name), CELL, ("cell_contents",)))
            return function.__code__
        self.pinned.append(function)
        return id(function)

    def _visit_namespace(self, value: Any, path: Path) -> None:
        if isinstance(value, type):
            if not _is_library(value.__module__) and not value.__module__.startswith("braidflow."):
                self._hold(Holder(value, (None, "{}", value.__name__), ATTRIBUTE, ()))
                self._queue.append((value.__bases__, (path, ".{}", "__bases__"), None))
        elif value is random:
            self._note_generator(random.random.__self__)  # type: ignore[attr-defined]
        elif value.__name__ in ("numpy", "numpy.random"):
            self._note_generator(np.random.random.__self__)  # type: ignore[attr-defined]
        elif not _is_library(value.__name__) and not value.__name__.startswith("braidflow"):
            self._hold(Holder(vars(value), path, ATTRIBUTE))

    def _visit_attributes(self, value: Any, path: Path) -> bool:
        """False for an object that hides its state, or whose state is our own business."""
        kind = type(value)
        if kind.__module__.startswith("braidflow.") and not kind.__module__.startswith(_STATEFUL) and kind is not Hooks:
            return False
        slots = [
            name
            for base in kind.__mro__
            if not base.__module__.startswith("braidflow.") and "__slots__" in vars(base)
            for name, member in vars(base).items()
            if type(member) is types.MemberDescriptorType
        ]
        has_dict = kind.__dictoffset__ != 0
        if has_dict:
            self._hold(Holder(vars(value), path, ATTRIBUTE, owner=kind))
        if slots:
            self._hold(Holder(value, path, ATTRIBUTE, slots, kind))
        self._queue.append((kind, (path, ".{}", "__class__"), None))
        return (has_dict or bool(slots)) and (is_users(kind) or "braidflow." in kind.__module__)

    def _note_generator(self, value: Any) -> bool:
        is_numpy = type(value).__module__.startswith("numpy.random.")
        found = type(value) is random.Random or (is_numpy and type(value).__name__ in ("Generator", "RandomState"))
        if found:
            self.generators.append((value, generator_state(value)))
        return found


def generator_state(generator: Any, new: Any = None) -> Any:
    """Reads the state of one of Python's or NumPy's random generators, after setting it to `new` if that is given."""
    if isinstance(generator, random.Random):
        if new is not None:
            generator.setstate(new)
        return generator.getstate()
    holder = getattr(generator, "bit_generator", None) or generator._bit_generator
    if new is not None:
        holder.state = new
    return holder.state
