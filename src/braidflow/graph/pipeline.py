"""The order of the passes."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from braidflow.core import settings
from braidflow.graph.ir import Computation
from braidflow.graph.passes.common import share_common_work
from braidflow.graph.passes.dead_code import remove_dead_code
from braidflow.graph.passes.folding import fold_constants
from braidflow.graph.passes.fusion import fuse
from braidflow.graph.passes.layout import choose_layouts
from braidflow.graph.passes.recompute import recompute_cheap_values, recompute_regions
from braidflow.graph.passes.sink import sink_updates
from braidflow.graph.passes.stages import split_into_stages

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
}
FINAL: dict[str, Pass] = {"dead_code": remove_dead_code, "fusion": fuse, "sink": sink_updates}


def run_passes(computation: Computation, passes: Mapping[str, Pass], observe: Observer | None = None) -> Computation:
    skipped = settings.SKIP_PASSES.get() or ()
    for name, function in passes.items():
        if name not in skipped:
            computation = function(computation)
            if observe is not None:
                observe(name, computation)
    return computation
