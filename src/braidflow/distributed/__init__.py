"""PyTorch's `torch.distributed`, over MPI."""

import importlib as _importlib
import typing as _typing

from braidflow.distributed.collectives import *
from braidflow.distributed.groups import *
from braidflow.distributed.messages import *
from braidflow.distributed.objects import *
from braidflow.distributed.work import Work
from braidflow.runtime import tracebacks as _tracebacks


def __getattr__(name: str) -> _typing.Any:
    """Checkpoints load on first use."""
    if name != "checkpoint":
        raise AttributeError(f"module 'braidflow.distributed' has no attribute {name!r}")
    return _importlib.import_module("braidflow.distributed.checkpoint")


_tracebacks.guard(globals())
