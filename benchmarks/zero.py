"""A rank's memory for training a GPT with AdamW at each ZeRO stage, beside one process's.

`held` is what stays between steps: the parameters and the optimizer's state. `peak` is the most during a step.
"""

from __future__ import annotations

import argparse
import gc
import json
import subprocess
import sys
from pathlib import Path

import braidflow as flow

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import parallel_gpt

SIZES = parallel_gpt.Sizes(characters=128, context=32, width=256, heads=4, layers=8)
MICRO_BATCHES = 2
# The same on each rank as in one process, so that activations take the same room.
WINDOWS_A_RANK = 4


def measure(stage: int) -> list[int]:
    """The largest figures of any rank."""
    ranks = flow.env.get_world_size()
    gc.collect()
    flow.synchronize()
    before = flow.memory.allocated()
    _, graph, inputs = parallel_gpt.build(
        ranks, zero=stage, micro_batches=MICRO_BATCHES, sizes=SIZES, batch_size=WINDOWS_A_RANK * ranks
    )
    for _ in range(2):
        flow.memory.reset_peak()
        graph(*inputs)
        flow.synchronize()
    own = flow.tensor([[flow.memory.allocated() - before, flow.memory.peak() - before]])
    return own.to_global(flow.placement.all("cpu"), flow.sbp.split(0)).numpy().max(0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        figures = [measure(stage) for stage in range(4)]
        if flow.env.get_rank() == 0:
            print(json.dumps(figures))
        return
    command = [sys.executable, "-m", "braidflow", "launch", "-n", str(options.ranks), __file__, "--worker"]
    stages = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    alone = measure(0)
    names = ["one process", *(f"{options.ranks} ranks, {f'stage {at}' if at else 'no ZeRO'}" for at in range(4))]
    print(f"{'':20}{'held':>20}{'peak':>20}")
    for name, row in zip(names, [alone, *stages]):
        print(f"{name:20}" + "".join(f"{own / 2**20:9.1f} MiB {own / whole:5.2f}x" for own, whole in zip(row, alone)))


if __name__ == "__main__":
    main()
