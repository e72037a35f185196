"""`braidflow plan`: what a script's graphs would take on each of any number of ranks."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from collections.abc import Sequence
from typing import Any

from braidflow.planning import NothingToPlan, plan


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="show each rank's memory, communication and compile time for a world of any size, without running",
        description="Runs the script as rank 0, on the meta device, until it ends or reads a value after a graph's "
        "call. With script.py:function, it calls that function and not the script's main part.",
    )
    parser.add_argument("-n", "--ranks", type=int, required=True, metavar="N", help="the size of the world")
    parser.add_argument("script", metavar="script.py[:function]")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="the script's own arguments")


def _execute(path: str, function: str | None) -> None:
    try:
        names = runpy.run_path(path, run_name="__main__" if function is None else None)
        if function is not None:
            if not callable(names.get(function)):
                sys.exit(f"braidflow plan: {path} has no function {function!r}")
            names[function]()
    except SystemExit as ending:
        if ending.code:
            raise


def run(count: int, script: str, arguments: Sequence[str]) -> None:
    path, _, function = (script, "", None) if os.path.exists(script) or ":" not in script else script.rpartition(":")
    if not os.path.isfile(path):
        sys.exit(f"braidflow plan: there is no script {path!r}")
    if count < 1:
        sys.exit(f"braidflow plan: -n must be at least 1, but is {count}")
    sys.argv = [path, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    try:
        print(plan(_execute, count, path, function))
    except NothingToPlan as error:
        sys.exit(f"braidflow {error}")
