"""Learns, from the bytecode of the functions that run, which attributes and variables a trace may depend on."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import os
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from braidflow.runtime.sites import PACKAGE

# A scope and a name in it. The scope of a global variable is the identity of its dict.
Key = tuple[Hashable, str]
ATTRIBUTE, CELL, _GLOBAL = "attribute", "cell", "global"

_SCOPES = {"ATTR": ATTRIBUTE, "METHOD": ATTRIBUTE, "DEREF": CELL, "GLOBAL": _GLOBAL}
_LAYERS = tuple(os.path.join(PACKAGE, *parts, "") for parts in (["nn", "modules"], ["models"]))
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
# What follows the load in `name += 1`, `name[0] += 1` and `name.append(...)`.
_TALLY = re.compile(r"(constant (copy )+item )?constant \+= |append ")
_WORDS = {
    **dict.fromkeys(["LOAD_CONST", "LOAD_SMALL_INT"], "constant"),
    **dict.fromkeys(["COPY", "DUP_TOP_TWO"], "copy"),
    **dict.fromkeys(["BINARY_SUBSCR", "[]"], "item"),
    "INPLACE_ADD": "+=",
}


class _Names(NamedTuple):
    read: set[Key]
    stored: set[Key]
    tallied: set[Key]
    # It computes the name of an attribute.
    is_dynamic: bool


def _word(instruction: dis.Instruction) -> str:
    word = instruction.argrepr if instruction.opname == "BINARY_OP" else instruction.opname
    return (
        "append" if word in ("LOAD_METHOD", "LOAD_ATTR") and instruction.argval == "append" else _WORDS.get(word, word)
    )


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> _Names:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    read, stored, tallied, is_dynamic = {(ATTRIBUTE, code.co_name)}, set[Key](), set[Key](), False
    for position, instruction in enumerate(instructions):
        action, _, kind = instruction.opname.partition("_")
        if kind not in _SCOPES:
            continue
        key, following = (_SCOPES[kind], instruction.argval), instructions[position + 1 : position + 8]
        if action != "LOAD":
            stored.add(key)
        else:
            (tallied if _TALLY.match(" ".join(map(_word, following)) + " ") else read).add(key)
        if kind == "GLOBAL" and instruction.argval in ("getattr", "hasattr", "setattr", "vars"):
            name = _constant_name(following)
            is_dynamic |= name is None
            (stored if instruction.argval == "setattr" else read).update([(ATTRIBUTE, name)] if name else [])
    return _Names(read, stored, tallied, is_dynamic)  # type: ignore[arg-type]


def _constant_name(arguments: list[dis.Instruction]) -> str | None:
    """The second argument of a call such as `getattr(self.config, "name")`, if it is a constant."""
    rest = [each for each in arguments[1:] if each.opname not in ("LOAD_ATTR", "PUSH_NULL")]
    is_joined = any(each.opname.startswith(("FORMAT", "BINARY", "LOAD_METHOD")) for each in rest[1:3])
    is_text = rest and rest[0].opname == "LOAD_CONST" and isinstance(rest[0].argval, str)
    return rest[0].argval if is_text and not is_joined else None


def is_library(file: str) -> bool:
    """Code whose own state is not the user's: ours, apart from the layers, and Python's, apart from its containers."""
    if file.startswith(PACKAGE):
        return not file.startswith(_LAYERS)
    is_standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in file
    return (is_standard and file != collections.__file__) or f"{os.sep}numpy{os.sep}" in file


class Usage:
    def __init__(self) -> None:
        self.read: set[Key] = set()
        self.stored: set[Key] = set()
        # Counters and logs: the code only adds to them.
        self.tallied: set[Key] = set()
        # Classes whose methods compute attribute names, so that any attribute may matter.
        self.open: set[type] = set()
        self.scopes: dict[int, dict[str, Any]] = {}
        # False if a debugger took over on the way.
        self.is_complete = True

    def learn(self, frame: FrameType) -> Iterable[Hashable]:
        """The keys and classes that the frame's code may use."""
        code, scope = frame.f_code, id(frame.f_globals)
        names, is_ours = _names(code), code.co_filename.startswith(PACKAGE)
        used: list[Any] = []
        for known, keys in zip((self.read, self.stored, self.tallied), names[:3]):
            keys = {(scope, name) if kind is _GLOBAL else (kind, name) for kind, name in keys}
            known |= keys
            used += keys
        if not is_ours:
            self.scopes[scope] = frame.f_globals
        # Apart from `forward`, our modules compute only the names of their own tables.
        if names.is_dynamic and (not is_ours or code.co_name == "forward"):
            used.append(type(frame.f_locals.get("self")))
            self.open.add(type(frame.f_locals.get("self")))
        return used

    @contextlib.contextmanager
    def watching(self, notify: Callable[[Iterable[Hashable]], None]) -> Iterator[None]:
        """`notify` hears of each name before any code has used it."""
        previous = sys.gettrace()
        finished: set[int] = set()
        codes: list[CodeType] = []
        imports: list[FrameType] = []

        def on_import_event(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "return":
                imports.pop()
            return on_import_event

        def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
            code = frame.f_code
            if id(code) not in finished and not imports:
                # What an import sets up must stay, whatever becomes of the trace.
                if code.co_name == "_find_and_load":
                    imports.append(frame)
                    return on_import_event
                if not (skipped := is_library(code.co_filename)):
                    notify(self.learn(frame))
                if skipped or not _names(code).is_dynamic:
                    finished.add(id(code))
                    codes.append(code)
            if previous is None:
                return None
            local = previous(frame, event, argument)
            # A coverage tool installs itself again when it is called.
            sys.settrace(on_call)
            return local

        sys.settrace(on_call)
        try:
            yield
        finally:
            self.is_complete &= sys.gettrace() is on_call
            if sys.gettrace() is on_call:
                sys.settrace(previous)
            # It refers to itself, and to all that the trace has seen.
            on_call = notify = None  # type: ignore[assignment]
