"""Carries the mock into new Python processes, whose start runs `startup/sitecustomize.py`."""

from __future__ import annotations

import os
from pathlib import Path

from braidflow.mock_torch import libraries
from braidflow.mock_torch.finder import ROOTS

_STARTUP = str(Path(__file__).parent / "startup")
# The imports that a new process waits for. Until one comes it loads nothing, and may still set its environment.
_TRIGGERS = "_BRAIDFLOW_MOCKED_IMPORTS"


def include() -> None:
    exclude()
    adapted = (name.partition(".")[0] for name in libraries.AFTER_IMPORT)
    os.environ[_TRIGGERS] = ",".join(dict.fromkeys([*ROOTS, *adapted]))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))


def exclude() -> None:
    os.environ.pop(_TRIGGERS, None)
    if others := [each for each in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if each != _STARTUP]:
        if others != [""]:
            os.environ["PYTHONPATH"] = os.pathsep.join(others)
