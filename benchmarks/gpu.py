"""Times training steps on a GPU against PyTorch's eager mode, with torch.compile beside it.

It fails if a side fails, if the losses differ, or if a target is missed.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
from networks import NETWORKS
from results import HEADINGS, against_fastest, record
from sides import trainer

ROUND_SECONDS = 0.2
# A graph is recorded on its second call, and again while its tensors find their places.
COMPARED_STEPS, SETTLING_STEPS = 2, 6
# Each one's title, its batches, and the target of each of braidflow's modes.
SUITES = {
    "resnet50": ("ResNet-50", [16, 8, 4, 2, 1], {"graph": 1.25, "eager": 1.0}),
    "gpt": ("GPT", [8], {"graph": None, "eager": None}),
    "mlp": ("MLP", [32], {"graph": None, "eager": None}),
}
EAGER_PEERS = "PyTorch", "PyTorch tuned"


def start(network, batch, options):
    """The sides of one comparison, by name."""
    common = {"network": network, "batch": batch}
    tuning = {"fused": True, "channels_last": len(NETWORKS[network].shape) == 3}
    peers = {"PyTorch": {}, "PyTorch tuned": tuning, "torch.compile": {"mode": "compile", **tuning}}
    ours = [
        trainer(mode, library_name="braidflow", mode=mode, device=options.device, **common)
        for mode in SUITES[network][2]
    ]
    # Every comparison compiles at once, so none may take all the cores.
    variables, device = {"TORCHINDUCTOR_COMPILE_THREADS": "2"}, "cuda" if options.device == "cuda" else "cpu"
    theirs = [trainer(name, variables, library_name="torch", device=device, **common, **peers[name]) for name in peers]
    return {side.name: side for side in ours + theirs}


def warm(side):
    side.losses = side.run(COMPARED_STEPS)["losses"]
    side.run(SETTLING_STEPS)


def warm_together(sides, seconds):
    """Stops those that are not ready in time, and gives the reason for each that has failed."""
    with ThreadPoolExecutor(len(sides)) as pool:
        warming = {pool.submit(warm, side): side for side in sides}
        done, late = wait(warming, seconds)
        for each in late:
            warming[each].process.kill()
    failed = {warming[each]: str(each.exception()) for each in done if each.exception()}
    return failed | {warming[each]: f"{warming[each].name} was not ready in {seconds:g} s" for each in late}


def compare(network, batch, sides, failed, rounds, problems):
    title, _, targets = SUITES[network]
    work, ready = f"{title}, batch {batch}", {name: side for name, side in sides.items() if side not in failed}
    # No target depends on torch.compile, so its absence is only noted.
    problems += [
        f"{work}: {failed[side]}" for name, side in sides.items() if side in failed and name != "torch.compile"
    ]
    if "PyTorch" not in ready:
        return
    steps = {name: max(3, round(ROUND_SECONDS / min(side.run(2)["seconds"]))) for name, side in ready.items()}
    for _ in range(rounds):
        for name, side in ready.items():
            side.seconds += side.run(steps[name])["seconds"]
    plain, compiled = ready["PyTorch"], sides["torch.compile"]
    peers = {name: ready[name].seconds for name in EAGER_PEERS if name in ready}
    for side in (ready[mode] for mode in targets if mode in ready):
        beside = failed.get(compiled) or f"{compiled.median / side.median:.2f}x torch.compile"
        notes = f"{plain.median / side.median:.2f}x plain PyTorch; {beside}"
        row = against_fastest(f"{work}, {side.name}", side.seconds, peers, target=targets[side.name], notes=notes)
        if not np.allclose(side.losses, plain.losses, 1e-2, 0):
            problems.append(f"{row.work}: the losses are {side.losses}, but PyTorch's are {plain.losses}")
        if row.misses:
            problems.append(f"{row.work}: {row.ratio:.2f}x misses the target of {row.target}x")
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["resnet50", "gpt"])
    parser.add_argument(
        "--device", choices=["cuda", "opencl"], default="cuda", help="with opencl, PyTorch is on the CPU"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm-seconds", type=float, default=180, help="how long the sides may take to compile")
    options = parser.parse_args()
    started = {(name, batch): start(name, batch, options) for name in options.suites for batch in SUITES[name][1]}
    everyone, problems = [side for sides in started.values() for side in sides.values()], []
    try:
        failed = warm_together(everyone, options.warm_seconds)
        print(" | ".join(HEADINGS))
        comparisons = (compare(*key, sides, failed, options.rounds, problems) for key, sides in started.items())
        record("gpu", (row for rows in comparisons for row in rows))
    finally:
        for side in everyone:
            side.process.kill()
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
