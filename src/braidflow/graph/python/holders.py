"""Python's mutable objects behind one interface: what each holds, how it has changed, and how to change it."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

# Stands for an entry that is not there.
MISSING: Any = object()
# (parent, template, key), or None above a root. The text is only made for messages.
Path = Any


def spelled(path: Path) -> str:
    parts = []
    while path is not None:
        path, template, key = path
        parts.append(template.format(key))
    return "".join(reversed(parts))


def entries(target: Any, names: Iterable[str] | None = None) -> dict[Any, Any]:
    """A dict's items, a class's own attributes, these attributes of an object, or a collection's items by position."""
    if isinstance(target, dict):
        return dict(target.items())
    if isinstance(target, type):
        return dict(vars(target))
    if names is None:
        return dict(enumerate(target))
    found = {}
    for name in names:
        with contextlib.suppress(AttributeError, ValueError):
            found[name] = getattr(target, name)
    return found


def assign(target: Any, values: Mapping[Any, Any]) -> None:
    for key, value in values.items():
        if isinstance(target, dict) and value is MISSING:
            target.pop(key, None)
        elif isinstance(target, dict | list):
            target[key] = value
        elif value is MISSING:
            delattr(target, key)
        else:
            object.__setattr__(target, key, value) if not isinstance(target, type) else setattr(target, key, value)


def refill(target: Any, items: Iterable[Any]) -> None:
    target.clear()
    target.update(items) if isinstance(target, set) else target.extend(items)


class Holder:
    """With a `scope`, the entries are variables or attributes, which matter only if the code names them."""

    __slots__ = ("target", "path", "scope", "names", "held", "followed", "reached_by", "owner")

    def __init__(self, target: Any, path: Path, scope: Hashable = None, names: Any = None, owner: Any = None) -> None:
        self.target, self.path, self.scope, self.names, self.owner = target, path, scope, names, owner
        self.held = entries(target, names)
        self.followed: dict[Any, Any] = {}
        # For a container, the variable or attribute that it was found in.
        self.reached_by: Hashable = None

    @property
    def is_collection(self) -> bool:
        return self.scope is None and not isinstance(self.target, dict)

    def changes(self) -> dict[Any, Any]:
        now, held = entries(self.target, self.names), self.held
        return {key: now.get(key, MISSING) for key in held | now if now.get(key, MISSING) is not held.get(key, MISSING)}

    def restore(self, keys: Iterable[Any]) -> None:
        if self.is_collection:
            refill(self.target, self.held.values())
        else:
            assign(self.target, {key: self.held.get(key, MISSING) for key in keys})

    def guard(self) -> tuple[Any, ...]:
        """An entry for `_native.unchanged`."""
        if self.is_collection:
            return self.target, tuple(self.held.values())
        if isinstance(self.target, dict):
            # In the order of the dict's own table, which an OrderedDict's need not be.
            watched = self.followed if self.scope else self.held
            return self.target, tuple(
                [each for key in dict.keys(self.target) for each in (key, watched.get(key, NotImplemented))]
            )
        steady = {name: value for name, value in self.followed.items() if getattr(self.target, name, None) is value}
        return self.target, tuple(steady.values()), tuple(steady)
