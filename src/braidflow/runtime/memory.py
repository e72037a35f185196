"""The allocator's budget and counters, in bytes."""

from __future__ import annotations

from braidflow import _native
from braidflow.core import settings
from braidflow.runtime.limits import usable_memory
from braidflow.runtime.live_tensors import live_tensors

# The rest is left to the interpreter and other programs, so that users meet our error and not the kernel's killer.
_BUDGET_SHARE = 0.9


def allocated() -> int:
    """What live tensors hold."""
    return _native.memory_counters()[0]


def cached() -> int:
    """What the allocator keeps for reuse."""
    in_use, reserved, _, _ = _native.memory_counters()
    return reserved - in_use


def peak() -> int:
    """The most that `allocated` has been since `reset_peak`."""
    return _native.memory_counters()[2]


def limit() -> int:
    return _native.memory_counters()[3]


def reset_peak() -> None:
    _native.reset_peak_memory()


def empty_cache() -> None:
    """Waits for queued work, and gives cached memory back to the system."""
    _native.empty_cache()


def summary(count: int = 10) -> str:
    """The counters, and the `count` largest live tensors with the lines that made them."""
    tensors = live_tensors()
    lines = [f"allocated {human(allocated())}, cached {human(cached())}, peak {human(peak())}, limit {human(limit())}"]
    lines += [
        f"{human(size):>12}  {meta}" + (f", made at {site}" if site else "") for size, meta, site in tensors[:count]
    ]
    if rest := tensors[count:]:
        lines.append(f"{human(sum(tensor.bytes for tensor in rest)):>12}  in {len(rest)} more")
    return "\n".join(lines)


def human(count: float) -> str:
    units = ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"]
    while count >= 1024 and len(units) > 1:
        count, units = count / 1024, units[1:]
    return f"{count:.4g} {units[0]}"


_configured = settings.MEMORY_LIMIT.get()
_native.set_memory_limit(int(usable_memory() * _BUDGET_SHARE) if _configured is None else _configured)
