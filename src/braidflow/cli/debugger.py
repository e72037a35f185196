"""`braidflow odb`: gdb, with odb's commands loaded."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

COMMANDS = Path(__file__).parents[1] / "odb" / "gdb_commands.py"
_BREAKPOINTS = "odb-b-normal, odb-b-scheduler, odb-b-worker or odb-b-all"


def start(program: Sequence[str]) -> None:
    """Replaces this process. A script waits for `run`; an interactive Python starts at once."""
    if program and not os.path.exists(program[0]):
        sys.exit(f"braidflow odb: there is no script {program[0]!r}")
    if shutil.which("gdb") is None:
        sys.exit("braidflow odb: gdb is not installed; on Debian or Ubuntu, run `apt install gdb`")
    if program:
        print(f"odb: set a breakpoint with {_BREAKPOINTS}, then type `run`.", flush=True)
    else:
        print(f"odb: press Ctrl-C for gdb, set a breakpoint with {_BREAKPOINTS}, then type `continue`.", flush=True)
    options = [
        "-quiet",
        "-iex",
        "set print thread-events off",
        "-x",
        str(COMMANDS),
        *([] if program else ["-ex", "run"]),
    ]
    os.execvp("gdb", ["gdb", *options, "--args", sys.executable, *program])
