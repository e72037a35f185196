"""Times a product under other tiles and blocks than the cost model's, and remembers the fastest on disk."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import hashlib
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from braidflow import _native
from braidflow.backends.common.program import Program, Schedule, new_plan
from braidflow.backends.cpu.product.leanings import ALTERNATIVES, Leanings, leaning
from braidflow.core import settings
from braidflow.core.meta import Layout
from braidflow.kernel import disk_cache

# A smaller product could not repay its trials.
_LEAST_OPERATIONS = 1 << 24
# A gain below this share is more likely noise.
_MARGIN = 0.02
_ROUNDS = 7
_LINE_BYTES = 64

_enabled = contextvars.ContextVar("tuning", default=False)


@contextlib.contextmanager
def tuning() -> Iterator[None]:
    """Inside it, the products that this thread plans are tuned."""
    token = _enabled.set(True)
    try:
        yield
    finally:
        _enabled.reset(token)


def _threads() -> int:
    """Those that will run the product: a predictor has a count of its own."""
    own = _native.swap_own_threads(0)
    _native.swap_own_threads(own)
    return own or _native.get_threads()


def _planned(empty: Program, schedule: Schedule, arguments: Sequence[Any], chosen: Leanings) -> Program:
    program = copy.copy(empty)
    program.output_layouts, program.temporaries, program.launches = [*empty.output_layouts], [], []
    with leaning(chosen):
        schedule(program, *arguments)
    return program


def _description(program: Program) -> str:
    return repr([(kernel.symbol, *rest) for kernel, *rest in program.launches])


def _zeros(size: int) -> np.ndarray:
    """Written, since pages that never were would all be the same one. A run's last word may reach past the end."""
    block = np.full(size + 2 * _LINE_BYTES, 0, np.uint8)
    return block[-block.ctypes.data % _LINE_BYTES :]


def _runner(program: Program, operands: Sequence[np.ndarray | None]) -> Callable[[], float]:
    """It runs the program on the calling thread, past the VM, and returns the seconds. Numbers are zero."""
    blocks = [*operands, *map(_zeros, program.temporaries)]
    launches = []
    for launch in program.launches:
        words = [*launch.words]
        for word, slot in launch.patches:
            words[word] += 0 if (block := blocks[slot]) is None else block.ctypes.data
        launches.append(launch._replace(words=words, patches=[]))
    plan = new_plan(program.device, program.name, [], [], [], launches, False, [], [], 0, 0)

    def run(_alive: Any = blocks) -> float:
        outer = _native.swap_own_threads(_threads())
        try:
            start = time.perf_counter()
            plan.run(())
            return time.perf_counter() - start
        finally:
            _native.swap_own_threads(outer)

    return run


def seconds(programs: Sequence[Program], operands: Sequence[np.ndarray | None]) -> list[float]:
    """They take turns, so that a slow spell of the machine falls on all."""
    runners = [_runner(program, operands) for program in programs]
    rounds = [[run() for run in runners] for _ in range(1 + _ROUNDS)]
    return [statistics.median(own) for own in zip(*rounds[1:])]


def _search(plan: Callable[[Leanings], Program], untuned: Program) -> Leanings:
    """One leaning after another, each on top of those that have won."""
    best = Leanings()
    operands = [
        _zeros(each.span * each.meta.dtype.itemsize) if isinstance(each, Layout) else None
        for each in (*untuned.input_layouts, *untuned.output_layouts)
    ]
    _native.wait_for_rest()
    for name, values in ALTERNATIVES.items():
        distinct: dict[str, tuple[Leanings, Program]] = {}
        for candidate in (best, *(best._replace(**{name: value}) for value in values)):  # type: ignore[arg-type]
            program = plan(candidate)
            distinct.setdefault(_description(program), (candidate, program))
        if len(distinct) > 1:
            candidates, programs = zip(*distinct.values())
            times = seconds(programs, operands)
            times[0] *= 1 - _MARGIN
            best = candidates[times.index(min(times))]
    return best


def _choose(plan: Callable[[Leanings], Program]) -> Leanings:
    untuned = plan(Leanings())
    if untuned.operations < _LEAST_OPERATIONS:
        return Leanings()
    # A kernel's symbol covers the processor, and its arguments the sizes.
    problem = repr((_description(untuned), _threads(), ALTERNATIVES))
    key = "tuned_" + hashlib.sha256(problem.encode()).hexdigest()[:40]
    if (stored := disk_cache.read(key)) is not None:
        return Leanings(*json.loads(stored))
    winner = _search(plan, untuned)
    disk_cache.write(key, json.dumps(winner).encode())
    return winner


def tunable(schedule: Schedule) -> Schedule:
    def run(program: Program, *arguments: Any) -> Any:
        if not (_enabled.get() or settings.CPU_TUNE.get()):
            return schedule(program, *arguments)
        with leaning(_choose(functools.partial(_planned, program, schedule, arguments))):
            return schedule(program, *arguments)

    return run
