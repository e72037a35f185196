"""Checkpoints, in PyTorch's zip format and in safetensors."""

from braidflow.runtime import tracebacks
from braidflow.serialization.checkpoints import get_unsafe_globals_in_checkpoint, load, save
from braidflow.serialization.files import FormatError
from braidflow.serialization.safetensors_format import load_safetensors, save_safetensors
from braidflow.serialization.unpickling import add_safe_globals, clear_safe_globals, get_safe_globals, safe_globals

__all__ = [
    "FormatError",
    "add_safe_globals",
    "clear_safe_globals",
    "get_safe_globals",
    "get_unsafe_globals_in_checkpoint",
    "load",
    "load_safetensors",
    "safe_globals",
    "save",
    "save_safetensors",
]


tracebacks.guard(globals())
