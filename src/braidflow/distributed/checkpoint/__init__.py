"""Sharded checkpoints: each rank writes its own pieces, and they load at any world size, mesh and SBP."""

from braidflow.distributed.checkpoint.folder import FileSystemReader, FileSystemWriter
from braidflow.distributed.checkpoint.loading import load
from braidflow.distributed.checkpoint.saving import save
from braidflow.distributed.checkpoint.stateful import Stateful
from braidflow.runtime import tracebacks

__all__ = ["FileSystemReader", "FileSystemWriter", "Stateful", "load", "save"]

tracebacks.guard(globals())
