"""Reads a sharded checkpoint into the tensors and objects that the program has now."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from braidflow.core import devices, dtypes, world
from braidflow.core.meta import Layout, TensorMeta
from braidflow.core.placement import Distribution, placement
from braidflow.core.sbp import broadcast, split
from braidflow.distributed.checkpoint import folder as folders
from braidflow.distributed.checkpoint import tiles
from braidflow.distributed.checkpoint.outline import Keys, kind_of, label, restored
from braidflow.distributed.checkpoint.stateful import Stateful
from braidflow.nn import Module
from braidflow.optim import Optimizer
from braidflow.serialization.files import FileName, FormatError
from braidflow.serialization.ranks import together
from braidflow.sharding.bounds import box
from braidflow.tensor import Tensor, memory
from braidflow.tensor.grad_mode import no_grad

_NAME = "checkpoint.load"


def load(
    state_dict: MutableMapping[str, Any],
    *,
    checkpoint_id: FileName | None = None,
    storage_reader: folders.FileSystemReader | None = None,
    process_group: Any = None,
    no_dist: bool = False,
) -> None:
    """Loads the entries that `state_dict` has, in place. Every rank must call it, and reads only its own pieces.

    Tensors keep their placement and SBP. A `Stateful` object or an empty dict gets all that was saved for it, so an
    optimizer may be fresh. Nothing changes until every rank has read and checked its part. No code from the files runs.
    """
    ranks = folders.participants(process_group, no_dist)
    folder = folders.named(_NAME, checkpoint_id, storage_reader)
    reader = _Reader(folder, placement("cpu", list(ranks)))

    def read() -> None:
        if not isinstance(state_dict, MutableMapping):
            raise TypeError(f"{_NAME}: expected a dict, like {{'model': model}}, not {type(state_dict).__name__}")
        reader.read(state_dict)

    together(_NAME, ranks, read)
    with no_grad():
        for change in reader.changes:
            change()


class _Reader:
    """Reads into new tensors, and lists the changes that will put them in place."""

    def __init__(self, folder: Path, everyone: placement) -> None:
        self.folder, self.everyone = folder, everyone
        self.changes: list[Callable[[], Any]] = []
        self._entries: dict[str, Any] = {}
        self._tensors: dict[tuple[str, Any], Tensor] = {}

    def read(self, state_dict: Any) -> None:
        contents = folders.read_index(self.folder)
        self._entries = contents["tensors"]
        if kind_of(contents["state"]) != "dict":
            raise FormatError(f"the index in {self.folder} is damaged: its state is not a dict")
        try:
            self._into(state_dict, contents["state"], ())
        except RecursionError:
            raise FormatError(f"the state in {self.folder} is nested too deeply to be read") from None

    def _into(self, target: Any, node: Any, keys: Keys) -> Any:
        """Returns what takes the target's place: itself, if it can be changed."""
        kind = kind_of(node)
        if isinstance(target, Tensor):
            self.changes.append(functools.partial(target.copy_, self._value(node, target, keys)))
        elif isinstance(target, Stateful):
            state = self._value(node, _model_for(target, node, self._entries, keys), keys)
            self.changes.append(functools.partial(target.load_state_dict, state))
        elif isinstance(target, MutableMapping) and kind == "dict":
            saved = dict(node["dict"])
            _check_present(target, saved, keys)
            values = {key: self._into(target.get(key), saved[key], (*keys, key)) for key in target or saved}
            self.changes.append(functools.partial(target.update, values))
        elif type(target) in (list, tuple) and kind in ("list", "tuple") and len(target) == len(node[kind]):
            return type(target)([self._into(each, node[kind][at], (*keys, at)) for at, each in enumerate(target)])
        elif _has_state(target):
            raise _different(target, keys)
        else:
            return self._value(node, None, keys)
        return target

    def _value(self, node: Any, model: Any, keys: Keys) -> Any:
        """All that was saved, with each tensor distributed like the one at its place in `model`."""
        kind = kind_of(node)
        if kind == "tensor":
            return self._tensor(node[kind], model if isinstance(model, Tensor) else None, keys)
        if isinstance(model, Tensor):
            raise RuntimeError(f"{_NAME}: {label(keys)} is a tensor, but what was saved there is not")
        if kind == "dict":
            known = model if isinstance(model, Mapping) else {}
            result: Any = {key: self._value(each, known.get(key), (*keys, key)) for key, each in node[kind]}
            if "metadata" in node:
                result = OrderedDict(result)
                result._metadata = self._value(node["metadata"], None, keys)
            return result
        if kind in ("list", "tuple"):
            known = dict(enumerate(model)) if isinstance(model, list | tuple) else {}
            items = [self._value(each, known.get(at), (*keys, at)) for at, each in enumerate(node[kind])]
            return items if kind == "list" else tuple(items)
        return node if kind is None else restored(node["saved"])

    def _tensor(self, name: str, model: Tensor | None, keys: Keys) -> Tensor:
        entry = self._entries[name]
        shape = entry["shape"]
        if model is not None and list(model.shape) != shape:
            raise RuntimeError(f"{_NAME}: {label(keys)} has shape {list(model.shape)}, but was saved with {shape}")
        if model is not None and model.is_meta:
            raise RuntimeError(f"{_NAME}: {label(keys)} is a meta tensor; give it memory with to_empty() first")
        where: Any = devices.CPU
        if model is not None and model.is_global:
            where = Distribution(model.placement.of_type("cpu"), model.sbp).without_partial()
        elif model is None and entry["global"]:
            # Its owner will say where it belongs. Until then no rank holds it whole.
            where = Distribution(self.everyone, [split(shape.index(max(shape))) if shape else broadcast])
        if (name, where) not in self._tensors:
            meta = TensorMeta(shape, dtypes.BY_NAME[entry["dtype"]], where)
            bounds = tuple([(0, size) for size in shape]) if where is devices.CPU else box(meta, world.rank())
            if bounds is not None:
                tiles.check_files(self.folder, entry["tiles"], meta.dtype.itemsize, bounds)
            tensor = self._tensors[name, where] = memory.allocate(Layout(meta), _NAME)
            if bounds is not None:
                tiles.read(self.folder, entry["tiles"], memory.array_view(tensor.to_local(), write=True), bounds)
        return self._tensors[name, where]


def _has_state(value: Any) -> bool:
    """Whether replacing the value would leave some tensor or object unloaded."""
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_state, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Tensor | Stateful)


def _different(target: Any, keys: Keys) -> RuntimeError:
    return RuntimeError(f"{_NAME}: the {type(target).__name__} at {label(keys)} differs from what was saved")


def _check_present(wanted: Any, saved: Any, keys: Keys) -> None:
    if missing := [key for key in wanted if key not in saved]:
        raise RuntimeError(f"{_NAME}: the checkpoint lacks {missing[:8]} in {label(keys)}; it has {[*saved][:8]}")


def _model_for(target: Stateful, node: Any, entries: dict[str, Any], keys: Keys) -> Any:
    """The object's present state. What its `load_state_dict` would refuse is refused here, before any change."""
    present = target.state_dict()
    saved = dict(node["dict"]) if kind_of(node) == "dict" else {}

    def inside(part: Any, kind: str) -> Any:
        if kind_of(part) != kind:
            raise _different(target, keys)
        return dict(part[kind]) if kind == "dict" else part[kind]

    if isinstance(target, Module):
        _check_present(present, saved, keys)
        inside(node, "dict")
        for each in inside(node["metadata"], "dict").values() if node.get("metadata") else ():
            inside(each, "dict")
        if unexpected := [key for key in saved if key not in present]:
            raise RuntimeError(
                f"{_NAME}: the module at {label(keys)} lacks {unexpected[:8]}; give its state_dict() to load the rest"
            )
    if not isinstance(target, Optimizer):
        return present
    _check_present(("state", "param_groups"), saved, keys)
    groups = [inside(inside(group, "dict").get("params"), "list") for group in inside(saved["param_groups"], "list")]
    if any(kind_of(position) for positions in groups for position in positions):
        raise _different(target, keys)
    sizes, own_sizes = [*map(len, groups)], [len(group["params"]) for group in target.param_groups]
    if sizes != own_sizes:
        raise ValueError(f"{_NAME}: {label(keys)} has parameter groups of sizes {own_sizes}, but had {sizes}")
    # State that the optimizer has not made yet is read as its parameter is cut.
    states, models = inside(saved["state"], "dict"), {}
    for positions, group in zip(groups, target.param_groups):
        for position, parameter in zip(positions, group["params"]):
            own = inside(states[position], "dict") if states.get(position) else {}
            names = [(key, each["tensor"]) for key, each in own.items() if kind_of(each) == "tensor"]
            alike = {key: parameter for key, name in names if entries[name]["shape"] == list(parameter.shape)}
            models[position] = alike | target.state.get(parameter, {})
    return {"state": models}
