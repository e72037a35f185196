"""The default generator's state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from braidflow.ops.generator import default_generator, get_rng_state, initial_seed, manual_seed, seed, set_rng_state
from braidflow.runtime import tracebacks

__all__ = ["default_generator", "fork_rng", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]


@contextlib.contextmanager
def fork_rng(devices: Any = None, enabled: bool = True, *, device_type: str | None = None) -> Iterator[None]:
    """Puts the default generator's state back on leaving. It serves every device, so `devices` changes nothing."""
    with contextlib.ExitStack() as stack:
        if enabled:
            stack.callback(set_rng_state, get_rng_state())
        yield


tracebacks.guard(globals())
