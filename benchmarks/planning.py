"""Times compiling a GPT step as data parallelism grows, with 2-way tensor and 2-stage pipeline parallelism.

Each world is imagined by a new process, which compiles as its rank 0. Sending the plans is not included.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from results import Row, record

from braidflow.core import world
from braidflow.graph import drivers, encoding
from braidflow.graph.cache import compiling
from braidflow.graph.fingerprint import fingerprints
from braidflow.graph.global_plan import MetaPlan
from braidflow.runtime.memory import human

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import parallel_gpt  # noqa: E402

WORLDS = (8, 128, 1024)
SIZES = parallel_gpt.Sizes(characters=128, context=256, width=384, heads=6, layers=6)
TENSOR, PIPELINE, MICRO_BATCHES = 2, 2, 4
WINDOWS_A_REPLICA = 16
SAMPLED_RANKS = 4
LONGEST_NAIVE_SECONDS = 30


def compile_one_rank(count):
    """All that a rank does in the default mode: tracing, the fingerprint, planning and loading kernels."""
    data, plans = count // (TENSOR * PIPELINE), []
    _, graph, inputs = parallel_gpt.build(
        data,
        TENSOR,
        PIPELINE,
        micro_batches=MICRO_BATCHES,
        sizes=SIZES,
        batch_size=WINDOWS_A_REPLICA * data,
        device="meta",
    )
    MetaPlan.listeners.append(lambda plan, _: plans.append(plan))
    start = time.perf_counter()
    graph(*inputs)
    fingerprints(plans[0].logical)
    return time.perf_counter() - start, plans[0]


def plan_other_ranks(plan, count, is_full):
    """What `naive` adds on rank 0: the seconds, the bytes, and whether both are extrapolated."""
    sample = range(count - 1, 0, -(count // SAMPLED_RANKS))
    start = time.perf_counter()
    size = sum(map(len, drivers.in_turn(plan.planner, sample)))
    seconds, scale = time.perf_counter() - start, (count - 1) / len(sample)
    if seconds * scale > LONGEST_NAIVE_SECONDS and not is_full:
        return seconds * scale, size * scale, True
    size += sum(map(len, drivers.in_turn(plan.planner, [rank for rank in range(1, count) if rank not in sample])))
    return time.perf_counter() - start, size, False


def measure(count, naive):
    with world.imagined(count):
        seconds, plan = compile_one_rank(count)
        with compiling():
            others = plan_other_ranks(plan, count, naive == "full") if naive != "none" else None
        return seconds, len(encoding.encode(plan.computation)), others


def in_new_process(count, naive):
    return json.loads(subprocess.check_output([sys.executable, __file__, "--measure", str(count), naive]))


def row(count, naive):
    # The first of the two also fills the kernel cache.
    earlier, *_ = in_new_process(count, "none")
    seconds, size, (more_seconds, more_size, is_extrapolated) = in_new_process(count, naive)
    return Row(
        f"Planning a parallel GPT for one of {count} ranks",
        [min(earlier, seconds)],
        "our `naive` mode" + f", extrapolated from {SAMPLED_RANKS} ranks" * is_extrapolated,
        [seconds + more_seconds],
        notes=f"a plan of {human(size)} against {human(size + more_size)}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="really plan every rank for naive, which takes minutes")
    parser.add_argument("--worlds", type=int, nargs="+", default=WORLDS, metavar="N", help="multiples of 4, from 8")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return print(json.dumps(measure(int(options.measure[0]), options.measure[1])))
    if any(count < 8 or count % (TENSOR * PIPELINE) for count in options.worlds):
        parser.error(f"--worlds takes multiples of 4, from 8, but got {options.worlds}")
    return record("planning", (row(count, "full" if options.full else "quick") for count in options.worlds))


if __name__ == "__main__":
    main()
