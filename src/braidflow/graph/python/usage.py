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

_SCOPES = {"ATTR": ATTRIBUTE, "DEREF": CELL, "GLOBAL": _GLOBAL}
_LAYERS = tuple(os.path.join(PACKAGE, *parts, "") for parts in (["nn", "modules"], ["models"]))
# The one global variable of our layers that users change.
_HOOKS_OF_ALL = "EVERY_MODULE"
# These compute only the names of a module's own tables.
_TABLE_KEEPERS = tuple(os.path.join("modules", name) for name in ("tree.py", "state.py", "module.py"))
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
# What follows the load in `name += 1`, `name[0] += 1`, `name.append(...)` and `name[key].append(...)`.
_TALLY = re.compile(r"(constant (copy )+item )?constant \+= |((constant|variable) item )?append ")
_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
# Each release of Python has its own special forms of the plain instructions.
_PLAIN_FORMS = {
    **dict.fromkeys(["LOAD_FAST_BORROW", "LOAD_FAST_CHECK"], ["LOAD_FAST"]),
    **dict.fromkeys(["LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"], ["LOAD_CONST"]),
    **dict.fromkeys(["LOAD_METHOD", "LOAD_SUPER_ATTR"], ["LOAD_ATTR"]),
    **dict.fromkeys(["LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW"], ["LOAD_FAST", "LOAD_FAST"]),
    "STORE_FAST_LOAD_FAST": ["STORE_FAST", "LOAD_FAST"],
    "EXTENDED_ARG": [],
}
_WORDS = {
    "LOAD_CONST": "constant",
    **dict.fromkeys(["COPY", "DUP_TOP_TWO"], "copy"),
    **dict.fromkeys(["BINARY_SUBSCR", "[]"], "item"),
    **dict.fromkeys(_LOADS, "variable"),
    "INPLACE_ADD": "+=",
}


class _Names(NamedTuple):
    read: set[Key]
    stored: set[Key]
    tallied: set[Key]
    # The variables whose attributes it reaches by computed names. None stands for any other object.
    opened: set[str | None]


def _word(instruction: dis.Instruction) -> str:
    word = instruction.argrepr if instruction.opname == "BINARY_OP" else instruction.opname
    return "append" if word == "LOAD_ATTR" and instruction.argval == "append" else _WORDS.get(word, word)


def _plain_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        forms = _PLAIN_FORMS.get(instruction.opname)
        if forms is None:
            yield instruction
        elif len(forms) == 2:
            for form, variable in zip(forms, instruction.argval):
                yield instruction._replace(opname=form, opcode=dis.opmap[form], argval=variable)
        elif forms:
            # It keeps its opcode, which tells its effect on the stack.
            yield instruction._replace(opname=forms[0])


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> _Names:
    instructions = list(_plain_instructions(code))
    names = _Names({(ATTRIBUTE, code.co_name)}, set(), set(), set())
    for position, instruction in enumerate(instructions):
        action, _, kind = instruction.opname.partition("_")
        if kind not in _SCOPES:
            continue
        name, following = instruction.argval, instructions[position + 1 : position + 8]
        if action != "LOAD":
            names.stored.add((_SCOPES[kind], name))
            continue
        is_tally = _TALLY.match(" ".join(map(_word, following)) + " ")
        (names.tallied if is_tally else names.read).add((_SCOPES[kind], name))
        if name == "__dict__":
            names.opened.add(_variable([instructions[position - 1]]))
        elif name in ("asdict", "astuple", "attrgetter"):
            names.opened.add(None)
        elif kind == "GLOBAL" and name in ("getattr", "hasattr", "setattr", "delattr", "vars"):
            target, key = _first_arguments(instructions[position + 1 :])
            if [each.opname for each in key] == ["LOAD_CONST"]:
                (names.stored if name in ("setattr", "delattr") else names.read).add((ATTRIBUTE, key[0].argval))
            else:
                names.opened.add(_variable(target))
    return names


def _variable(expression: list[dis.Instruction]) -> str | None:
    return expression[0].argval if len(expression) == 1 and expression[0].opname in _LOADS else None


def _first_arguments(following: list[dis.Instruction]) -> tuple[list[dis.Instruction], list[dis.Instruction]]:
    """The code of a call's first two arguments, unless it branches. Each ends where the stack last has its depth."""
    depth, ends = 0, {}
    for position, instruction in enumerate(following, 1):
        if "JUMP" in instruction.opname:
            return [], []
        depth += dis.stack_effect(instruction.opcode, instruction.arg)
        if depth <= 0:
            break
        ends[depth] = position
    return following[: ends.get(1, 0)], following[ends.get(1, 0) : ends.get(2, 0)]


def openers(kind: type | None) -> list[type]:
    """The entries of `Usage.open` that apply to an object of this class. Optimizers change at each step."""
    if kind is None:
        return []
    return [kind] if any(base.__module__.startswith("braidflow.optim.") for base in kind.__mro__) else [kind, object]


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
        # Classes whose attributes the code reaches by computed names, so that any may matter; `object` for all.
        self.open: set[type] = set()
        self.scopes: dict[int, dict[str, Any]] = {}
        # The library functions that have run.
        self._called: set[str] = set()
        # False if a debugger took over on the way.
        self.is_complete = True

    def has_called(self, method: str) -> bool:
        return method in self._called and (ATTRIBUTE, method) in self.read

    def is_open(self, kind: type | None) -> bool:
        return bool(self.open) and not self.open.isdisjoint(openers(kind))

    def learn(self, frame: FrameType) -> Iterable[Hashable]:
        """The keys and classes that the frame's code may use."""
        code, scope = frame.f_code, id(frame.f_globals)
        names, is_ours = _names(code), code.co_filename.startswith(PACKAGE)
        used: list[Any] = []
        for known, keys in zip((self.read, self.stored, self.tallied), names[:3]):
            keys = {(scope, name) if kind is _GLOBAL else (kind, name) for kind, name in keys}
            known |= keys
            used += keys
        if not is_ours or (_GLOBAL, _HOOKS_OF_ALL) in names.read:
            self.scopes[scope] = frame.f_globals
        for name in names.opened:
            if not is_ours or (name == "self" and not code.co_filename.endswith(_TABLE_KEEPERS)):
                is_local = name in code.co_varnames + code.co_cellvars + code.co_freevars
                variables = frame.f_locals if is_local else frame.f_globals
                used.append(type(variables[name]) if name and name in variables else object)
                self.open.add(used[-1])
        return used

    @contextlib.contextmanager
    def watching(self, notify: Callable[[Iterable[Hashable]], None]) -> Iterator[None]:
        """`notify` hears of each name before any code has used it."""
        previous = sys.gettrace()
        finished: set[int] = set()
        codes: list[CodeType] = []
        imports: list[FrameType] = []
        # Python removes a trace function that raises.
        raised: list[None] = []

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
                if skipped := is_library(code.co_filename):
                    self._called.add(code.co_name)
                else:
                    try:
                        notify(self.learn(frame))
                    except BaseException:
                        raised.append(None)
                        raise
                if skipped or not _names(code).opened:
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
            self.is_complete &= bool(raised) or sys.gettrace() is on_call
            if sys.gettrace() in (on_call, None):
                sys.settrace(previous)
            # It refers to itself, and to all that the trace has seen.
            on_call = notify = None  # type: ignore[assignment]
