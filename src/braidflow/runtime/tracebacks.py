"""Keeps tracebacks short: an error that leaves a public function carries the user's frames and at most two of ours."""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any

from braidflow._native import EntryPoint
from braidflow.core import settings
from braidflow.runtime.sites import PACKAGE

# These run too often, or too deep inside Python's own machinery, and raise from their own frame if at all.
_UNWRAPPED = {"__hash__", "__del__", "__getattr__", "__init_subclass__", "__class_getitem__"}

_shows_all = bool(settings.FULL_TRACEBACKS.get())


def _entries(error: BaseException) -> Iterator[types.TracebackType]:
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _is_ours(entry: types.TracebackType) -> bool:
    return entry.tb_frame.f_code.co_filename.startswith(PACKAGE)


def _relink(error: BaseException, kept: list[types.TracebackType]) -> None:
    for entry, following in zip(kept, [*kept[1:], None]):
        entry.tb_next = following
    error.__traceback__ = kept[0] if kept else None


def shorten(error: BaseException) -> None:
    """Of our frames, keeps the one that the user's code last called and the one that raised."""
    if _shows_all:
        return
    entries = list(_entries(error))
    ours = [index for index, entry in enumerate(entries) if _is_ours(entry)]
    entered = [index for index in ours if index - 1 not in ours]
    dropped = set(ours) - {*entered[-1:], *ours[-1:]}
    _relink(error, [entry for index, entry in enumerate(entries) if index not in dropped])
    seen = [error]
    while (earlier := seen[-1].__cause__ or seen[-1].__context__) is not None and earlier not in seen:
        _relink(earlier, [entry for entry in _entries(earlier) if not _is_ours(entry)])
        seen.append(earlier)


def _is_own_function(value: Any) -> bool:
    # Generated methods, as of dataclasses, have no file, and neither do the frames that they add.
    return (
        type(value) is types.FunctionType and value.__module__ is not None and value.__module__.startswith("braidflow")
    )


def _entry_point(function: Any, module: str, name: str) -> Any:
    wrapper: Any = EntryPoint(function, shorten)
    # The public name is the one that pickle can find again.
    wrapper.__module__, wrapper.__qualname__, wrapper.__doc__ = module, name, function.__doc__
    return wrapper


def _guard_class(owner: type, seen: set[type]) -> None:
    for each in owner.__mro__:
        if each in seen or not each.__module__.startswith("braidflow.") or each.__module__ == "braidflow._native":
            continue
        seen.add(each)
        for name, member in list(vars(each).items()):
            if name in _UNWRAPPED or (name.startswith("_") and not name.endswith("__")):
                continue
            place = each.__module__, f"{each.__qualname__}.{name}"
            if _is_own_function(member):
                setattr(each, name, _entry_point(member, *place))
            elif type(member) in (classmethod, staticmethod) and _is_own_function(member.__func__):
                setattr(each, name, type(member)(_entry_point(member.__func__, *place)))
            elif type(member) is property and _is_own_function(member.fset):
                setattr(each, name, member.setter(_entry_point(member.fset, *place)))


_guarded: set[type] = set()


def guard(*namespaces: dict[str, Any]) -> None:
    """Makes entry points of the public functions in these modules' namespaces, and of their classes' methods."""
    for namespace in namespaces:
        for name, value in list(namespace.items()):
            if _is_own_function(value) and not name.startswith("_"):
                namespace[name] = _entry_point(value, namespace["__name__"], name)
            elif isinstance(value, type):
                _guard_class(value, _guarded)
