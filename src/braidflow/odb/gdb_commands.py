"""odb's gdb commands. gdb's own Python runs this file: `source` it, or start gdb with `braidflow odb`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import gdb

ROLES = ("normal", "scheduler", "worker")


class RangeBreakpoint(gdb.Breakpoint):
    """Stops where a thread of one role begins a profiler range."""

    def __init__(self, role: str) -> None:
        super().__init__(function=f"braidflow_odb_{role}")
        self.role = role

    def stop(self) -> bool:
        # An optimised build has no debug information, so the name comes from the first argument's register.
        frame = gdb.selected_frame()
        address = int(frame.read_register("x0" if "aarch64" in frame.architecture().name() else "rdi"))
        name = gdb.Value(address).cast(gdb.lookup_type("char").pointer()).string("utf-8", "replace")
        print(f"odb: range {name!r} on the {self.role} thread ({gdb.selected_thread().name})")
        return True


def _breakpoints() -> list[RangeBreakpoint]:
    return [each for each in gdb.breakpoints() if isinstance(each, RangeBreakpoint) and each.is_valid()]


def _arm(deleted: object = None) -> None:
    """While a breakpoint is enabled, the runtime opens its ranges and runs nothing inline."""
    armed = any(each.enabled and each is not deleted for each in _breakpoints())
    # Until braidflow is imported there is no flag; loading it brings us here again.
    with contextlib.suppress(gdb.error):
        gdb.selected_inferior().write_memory(int(gdb.parse_and_eval("(long) &braidflow_odb_armed")), bytes([armed]))


class BreakCommand(gdb.Command):
    def __init__(self, suffix: str, roles: Sequence[str]) -> None:
        self.__doc__ = f"Stop at each profiler range on braidflow's {' and '.join(roles)} threads. Undo with `delete`."
        super().__init__(f"odb-b-{suffix}", gdb.COMMAND_BREAKPOINTS)
        self.roles = roles

    def invoke(self, argument: str, from_tty: bool) -> None:
        self.dont_repeat()
        if argument:
            raise gdb.GdbError("odb's breakpoints take no argument; to stop at one op, use flow.odb.break_on")
        existing = {each.role: each for each in _breakpoints()}
        for role in self.roles:
            (existing.get(role) or RangeBreakpoint(role)).enabled = True
        _arm()


for _role in ROLES:
    BreakCommand(_role, [_role])
BreakCommand("all", ROLES)
gdb.events.new_objfile.connect(lambda event: _arm() if "_native" in event.new_objfile.filename else None)
gdb.events.breakpoint_modified.connect(lambda changed: _arm())
gdb.events.breakpoint_deleted.connect(_arm)
