"""Imports cuDNN's Python front end, when it is first needed."""

from __future__ import annotations

import functools
from typing import Any


@functools.cache
def load_cudnn() -> Any:
    """None if the front end, or a library beneath it, is missing."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib  # type: ignore[import-untyped]

        # The front end opens both by name, which does not find pip's copies unless they are loaded already.
        for name in ("cudart", "cudnn"):
            load_nvidia_dynamic_lib(name)
        import cudnn

        cudnn.backend_version()
    except (ImportError, OSError, RuntimeError):
        return None
    return cudnn
