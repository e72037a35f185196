"""Plans a program for a world of any size from one process, without running it or holding its weights."""

from __future__ import annotations

import collections
import math
import time
import traceback
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from braidflow.core import world
from braidflow.core.devices import META
from braidflow.graph import encoding, stopwatch
from braidflow.graph.cache import compiling
from braidflow.graph.global_plan import MetaPlan
from braidflow.graph.ir import Computation, Value
from braidflow.graph.plan import Plan
from braidflow.runtime import sites
from braidflow.runtime.memory import human
from braidflow.runtime.threads import synchronize
from braidflow.sharding import boxing
from braidflow.sharding.bounds import box, overlap, sizes

__all__ = ["Figures", "GraphReport", "NothingToPlan", "Report", "plan"]

_MOST_RUNS = 4


class NothingToPlan(RuntimeError):
    """The program did not get as far as a graph on global tensors."""


class Figures(NamedTuple):
    """What one call of a graph takes on one rank."""

    # Its pieces of the parameters, buffers and optimizer state that the graph uses.
    state_bytes: int
    # The most that the arguments, the working values and the results take at once.
    working_bytes: int
    collectives: int
    sent_bytes: int
    plan_bytes: int
    # Tracing and planning. Generating kernels comes on top.
    compile_seconds: float


class GraphReport(NamedTuple):
    name: str
    # By rank. Ranks that do the same work on pieces of the same sizes share one measurement.
    ranks: Sequence[Figures]

    def __str__(self) -> str:
        equal = collections.defaultdict(list)
        for rank, figures in enumerate(self.ranks):
            equal[human(figures.state_bytes), human(figures.working_bytes), figures[2], human(figures[3])].append(rank)
        rows = [("ranks", "count", "state", "working", "collectives", "sent", "plan", "compile")]
        for (state, working, collectives, sent), ranks in equal.items():
            size, seconds = map(max, zip(*(self.ranks[rank][4:] for rank in ranks)))
            listed = _listed(ranks), str(len(ranks))
            rows.append((*listed, state, working, str(collectives), sent, human(size), f"{seconds:.2f} s"))
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        count = len(self.ranks)
        return "\n".join([f"{self.name} on {count} rank{'s' * (count != 1)}, for each call:", *lines])


class Report(NamedTuple):
    """The graphs are in the order of their first calls."""

    graphs: Sequence[GraphReport]
    # The line at which the program needed a tensor's values, if it did.
    stopped_at: sites.Site | None

    def __str__(self) -> str:
        ending = f"The program was followed as far as {self.stopped_at}, which needs a tensor's values."
        return "\n\n".join([*map(str, self.graphs), *[ending] * (self.stopped_at is not None)])


def _listed(ranks: Sequence[int]) -> str:
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and (len(runs[-1]) == 1 or rank - runs[-1][-1] == runs[-1][1] - runs[-1][0]):
            runs[-1].append(rank)
        elif runs and len(runs[-1]) == 2:
            runs.append([runs[-1].pop(), rank])
        else:
            runs.append([rank])
    texts = [
        ", ".join(map(str, run))
        if len(run) < 3
        else f"{run[0]}-{run[-1]}" + f" by {run[1] - run[0]}" * (run[1] - run[0] > 1)
        for run in runs
    ]
    return ", ".join(texts if len(texts) <= _MOST_RUNS else [*texts[: _MOST_RUNS - 1], "...", texts[-1]])


def _bytes(values: Iterable[Value]) -> int:
    return sum(each.meta.numel * each.meta.dtype.itemsize for each in values if not each.meta.is_number)


def _steps(own: Computation) -> list[boxing.Step]:
    return [node.attributes[0] for node in own.nodes if node.op.communication]


def _measure(graph: MetaPlan, argument_count: int, rank: int) -> tuple[Figures, list[boxing.Step]]:
    with compiling():
        start = time.perf_counter()
        own = graph.planner(rank)
        seconds = graph.tracing_seconds + time.perf_counter() - start
        working = _bytes(own.inputs[:argument_count]) + Plan(graph.name, own).peak_bytes
        steps = _steps(own)
        sent = sum(count * boxing.bytes_sent(step, rank) for step, count in collections.Counter(steps).items())
        size = encoding.size(own)
    return Figures(_bytes(own.inputs[argument_count:]), working, len(steps), sent, size, seconds), steps


def _is_uneven(meta: Any) -> bool:
    where = meta.device
    counts = [math.prod(where.placement.shape[axis] for axis in where.axes_splitting(dim)) for dim in range(meta.ndim)]
    return any(size % count for size, count in zip(meta.shape, counts))


def _role(metas: Iterable[Any], steps: Iterable[boxing.Step]) -> Callable[[int], Hashable]:
    """Ranks with the same role have the same figures."""
    metas = {*metas, *(each for step in steps for each in step[1:])}
    places, uneven = {each.device.placement for each in metas}, [*filter(_is_uneven, metas)]
    exchanges = [step for step in steps if step.kind is boxing.Kind.EXCHANGE]

    def part(step: boxing.Step, rank: int) -> Hashable:
        held, wanted = box(step.source, rank), box(step.target, rank)
        if held is None:
            return None
        if not boxing.is_aligned(step):
            return boxing.bytes_sent(step, rank)
        kept = wanted and overlap(held, wanted)
        return kept and sizes(kept)

    def role(rank: int) -> Hashable:
        # The first rank along an axis has work of its own, such as adding a bias to a partial sum.
        firsts = [own and tuple(map(bool, own)) for own in (each.coordinates(rank) for each in places)]
        shapes = [own and sizes(own) for own in (box(each, rank) for each in uneven)]
        return *firsts, *shapes, *(part(step, rank) for step in exchanges)

    return role


def _report(graph: MetaPlan, argument_count: int) -> GraphReport:
    """Only the first rank of each role is planned. Its collectives may tell further roles apart."""
    logical = graph.logical
    values = (*logical.inputs, *(each for node in logical.nodes for each in (*node.operands, *node.outputs)))
    metas = {each.meta for each in (*values, *logical.outputs) if each.meta.device.sbp is not None}
    measured: dict[int, Figures] = {}
    steps: set[boxing.Step] = set()
    while True:
        role, firsts, known = _role(metas, steps), dict[Hashable, int](), len(steps)
        leaders = [firsts.setdefault(role(rank), rank) for rank in range(world.size())]
        for rank in sorted({*leaders} - measured.keys()):
            measured[rank], own = _measure(graph, argument_count, rank)
            steps.update(own)
        if len(steps) == known:
            return GraphReport(graph.name, [measured[leader] for leader in leaders])


def plan(function: Callable[..., Any], world_size: int, /, *arguments: Any, **keywords: Any) -> Report:
    """Calls the function as rank 0 of `world_size`, on the meta device, and reports on the graphs that it calls.

    The function ends early, and without an error, where it first reads, sends or saves values after a graph's call.
    """
    if type(world_size) is not int or world_size < 1:
        raise ValueError(f"plan: world_size must be an integer of at least 1, but got {world_size!r}")
    called: dict[MetaPlan, int] = {}
    stopped_at = None
    listener: Any = called.setdefault
    # Queued collectives belong to the real world.
    synchronize()
    with world.imagined(world_size):
        stopwatch.take()
        MetaPlan.listeners.append(listener)
        try:
            with META:
                function(*arguments, **keywords)
        except (RuntimeError, TypeError) as error:
            if "meta tensor" not in str(error) and not isinstance(error, world.OnlyImagined):
                raise
            frames = traceback.extract_tb(error.__traceback__)
            last = next((each for each in frames[::-1] if not each.filename.startswith(sites.PACKAGE)), frames[-1])
            stopped_at = sites.Site(last.filename, last.lineno or 0)
            if not called:
                raise NothingToPlan(
                    f"plan: at {stopped_at}, the program needs a tensor's values before it has called a graph, but "
                    "tensors have none while planning; make that one with device='cpu', or plan a function without it"
                ) from error
        finally:
            MetaPlan.listeners.remove(listener)
        if not called:
            raise NothingToPlan("plan: the program called no nn.Graph or compiled function on global tensors")
        return Report([_report(graph, count) for graph, count in called.items()], stopped_at)
