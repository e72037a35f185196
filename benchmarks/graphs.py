"""Times compiled training steps against PyTorch's eager and compiled ones."""

import argparse
import os

import numpy as np
from networks import NETWORKS
from resnet50 import KEEP_MEMORY, WARM_STEPS, Side

BATCHES = {"resnet50": [16, 8, 4, 2, 1], "irregular": [16], "gpt": [8], "mlp": [32]}
ROUND_SECONDS = 0.5


def start(network, batch, narrow, eager_peers):
    """Yields the sides one by one, so that no two compile at the same time."""
    common = {"network": network, "batch": batch, "narrow": narrow}
    for mode in ("graph", "compile", "eager"):
        yield Side(f"braidflow {mode}", library_name="braidflow", mode=mode, **common)
    yield Side("PyTorch", library_name="torch", **common)
    tuning = {"channels_last": True} if len(NETWORKS[network].shape) == 3 else {"fused": True}
    name, environment = f"{next(iter(tuning))}, kept memory", os.environ | KEEP_MEMORY
    yield Side(f"PyTorch {name}", environment, library_name="torch", **tuning, **common)
    if not eager_peers:
        yield Side(f"PyTorch compile, {name}", environment, library_name="torch", mode="compile", **tuning, **common)


def compare(network, batch, options):
    sides = []
    for side in start(network, batch, options.bfloat16, options.eager_peers):
        report = side.run(WARM_STEPS)
        side.first, side.losses = report["seconds"][0], report["losses"]
        side.steps = max(1, int(ROUND_SECONDS / report["seconds"][-1]))
        sides.append(side)
        tolerance = 5e-2 if options.bfloat16 else 1e-2
        np.testing.assert_allclose(side.losses, sides[0].losses, tolerance, err_msg=f"{side.name} has other losses")
    for _ in range(options.rounds):
        for side in sides:
            side.seconds += side.run(side.steps)["seconds"]
    for side in sides:
        side.close()
        print(
            f"{batch:5}  {side.name:46}{side.median * 1e3:10.3f}{side.median / sides[0].median:6.2f}x"
            f"{side.first:9.1f}{side.report['peak'] / 2**20:10.0f}{side.losses[-1]:10.4f}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", choices=NETWORKS, default="resnet50")
    parser.add_argument("--batches", type=int, nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--bfloat16", action="store_true", help="train under autocast")
    parser.add_argument("--eager-peers", action="store_true", help="leave out torch.compile, which takes minutes")
    options = parser.parse_args()

    print(
        f"{'batch':>5}  {options.network:46}{'median ms':>10}{'ratio':>7}{'first s':>9}{'peak MiB':>10}{'2nd loss':>10}"
    )
    for batch in options.batches or BATCHES[options.network]:
        compare(options.network, batch, options)


if __name__ == "__main__":
    main()
