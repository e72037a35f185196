"""The order of the passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from braidflow.core import settings, world
from braidflow.core.devices import CPU
from braidflow.graph.drivers import compile_on_every_rank
from braidflow.graph.global_plan import GlobalPlan, MetaPlan, is_on_meta
from braidflow.graph.ir import Computation
from braidflow.graph.localizing import localize
from braidflow.graph.passes.common import share_common_work
from braidflow.graph.passes.dead_code import remove_dead_code
from braidflow.graph.passes.depthwise import join_depthwise
from braidflow.graph.passes.folding import fold_constants
from braidflow.graph.passes.fusion import fuse
from braidflow.graph.passes.layout import choose_layouts
from braidflow.graph.passes.recompute import recompute_cheap_values, recompute_regions
from braidflow.graph.passes.regather import gather_at_use
from braidflow.graph.passes.schedule import hoist_reductions, interleave_stages
from braidflow.graph.passes.sink import sink_updates
from braidflow.graph.passes.slopes import keep_slopes
from braidflow.graph.passes.stages import split_into_stages
from braidflow.graph.passes.updates import join_updates
from braidflow.graph.plan import Plan
from braidflow.tensor.autocast import casting_to

Pass = Callable[[Computation], Computation]
# It is told each stage's name and result.
Observer = Callable[[str, Computation], None]

# These see the forward and the backward pass together.
JOINT: dict[str, Pass] = {
    "dead_code": remove_dead_code,
    "stages": split_into_stages,
    "common": share_common_work,
    "constants": fold_constants,
    "layout": choose_layouts,
    "checkpoints": recompute_regions,
    "recompute": recompute_cheap_values,
    "slopes": keep_slopes,
}
FINAL: dict[str, Pass] = {
    "dead_code": remove_dead_code,
    "fusion": lambda computation: join_updates(join_depthwise(fuse(computation))),
    "sink": sink_updates,
}
# With global tensors, the first see what all ranks do, and the others one rank's part.
LOGICAL: dict[str, Pass] = {name: JOINT[name] for name in ("dead_code", "common", "checkpoints")}
LOGICAL |= {"pipeline": interleave_stages, "reductions": hoist_reductions, "gathers": gather_at_use}
LOCAL: dict[str, Pass] = {name: function for name, function in JOINT.items() if name != "checkpoints"}
LOCAL["common"] = functools.partial(share_common_work, keeps_recomputation=True)


def run_passes(computation: Computation, passes: Mapping[str, Pass], observe: Observer | None = None) -> Computation:
    skipped = settings.SKIP_PASSES.get() or ()
    for name, function in passes.items():
        if name not in skipped:
            computation = function(computation)
            if observe is not None:
                observe(name, computation)
    return computation


def optimize(computation: Computation, observe: Observer | None = None) -> Computation:
    """The passes that see the forward and the backward pass together."""
    return run_passes(computation, LOGICAL if computation.is_global else JOINT, observe)


def plan_for_rank(logical: Computation, rank: int, observe: Observer | None = None) -> Computation:
    """A pure function: any process gets the same answer for any rank."""
    own = localize(logical, rank)
    if observe is not None:
        observe(f"rank {rank}", own)
    return run_passes(run_passes(own, LOCAL, observe), FINAL, observe)


def make_plan(name: str, computation: Computation, observe: Observer | None = None) -> Plan | GlobalPlan:
    """For an optimized computation."""
    if not computation.is_global:
        return Plan(name, run_passes(computation, FINAL, observe))
    logical = remove_dead_code(computation)

    def planner(rank: int) -> Computation:
        # A plan must not depend on the thread that makes it.
        with casting_to(None), CPU:
            return plan_for_rank(logical, rank, observe if rank == world.rank() else None)

    return (MetaPlan if is_on_meta(name, logical) else compile_on_every_rank)(name, logical, planner)
