"""Times a training step with DistributedDataParallel on 2 ranks of 1 thread, against PyTorch's on gloo."""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from networks import NETWORKS, initialize
from results import against_fastest, record
from sides import KEEP_MEMORY
from trainer import eager_step

RANKS = 2
# Both libraries arrange their buckets anew after the first step.
WARM_STEPS = 3


def serve(library_name, folder, network, batch, channels_last=False):
    """One rank. Each line in its pipe asks for that many timed steps, and between those it sleeps."""
    library = importlib.import_module(library_name)
    library.set_num_threads(1)
    distributed, rank = library.distributed, int(os.environ["RANK"])
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    network = NETWORKS[network]
    model = initialize(library, network.build(library))
    inputs, labels = (each.chunk(RANKS)[rank].clone() for each in network.data(library, batch * RANKS))
    if channels_last:
        model = model.to(memory_format=library.channels_last)
        inputs = inputs.contiguous(memory_format=library.channels_last)
    model = library.nn.parallel.DistributedDataParallel(model)
    # At a higher rate, rounding alone moves the third loss of a small batch by a percent.
    step = eager_step(library, model, library.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9), narrow=False)
    synchronize = getattr(library, "synchronize", lambda: None)
    with open(f"{folder}/{rank}") as requests:
        for line in requests:
            seconds, losses = [], []
            distributed.barrier()
            for _ in range(int(line)):
                start = time.perf_counter()
                losses.append(step(inputs, labels).item())
                synchronize()
                seconds.append(time.perf_counter() - start)
            distributed.barrier()
            if rank == 0:
                print(json.dumps({"seconds": seconds, "losses": losses}), flush=True)
    distributed.destroy_process_group()


class Side:
    """The ranks of one library, which sleep while the others take their turns."""

    def __init__(self, name, library_name, variables=None, **settings):
        self.name, self.seconds, self.folder = name, [], tempfile.TemporaryDirectory()
        pipes = [Path(self.folder.name, str(rank)) for rank in range(RANKS)]
        for pipe in pipes:
            os.mkfifo(pipe)
        # Opening for both directions does not wait for a rank, which may have failed to start.
        self.pipes = [os.open(pipe, os.O_RDWR) for pipe in pipes]
        program = [
            __file__,
            "--serve",
            json.dumps(settings | {"library_name": library_name, "folder": self.folder.name}),
        ]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | (variables or {})
        if library_name == "braidflow":
            starts = [(["-m", "braidflow.distributed.launch", "--nproc_per_node", str(RANKS)], {})]
        else:
            starts = [([], {"RANK": str(rank)}) for rank in range(RANKS)]
        self.processes = [
            subprocess.Popen([sys.executable, *start, *program], stdin=-3, stdout=-1, text=True, env=environment | own)
            for start, own in starts
        ]

    def run(self, steps):
        for pipe in self.pipes:
            os.write(pipe, f"{steps}\n".encode())
        report = json.loads(self.processes[0].stdout.readline())
        # Lets this side's threads stop spinning before the next side starts.
        time.sleep(0.05)
        return report

    def close(self):
        for pipe in self.pipes:
            os.close(pipe)
        for process in self.processes:
            process.communicate()
        self.folder.cleanup()

    @property
    def median(self):
        return statistics.median(self.seconds)


def compare(network, batch, rounds):
    common = {"network": network, "batch": batch}
    sides = [
        Side("braidflow", "braidflow", **common),
        Side("PyTorch", "torch", **common),
        Side("PyTorch tuned", "torch", KEEP_MEMORY, channels_last=True, **common),
    ]
    losses = [side.run(WARM_STEPS)["losses"] for side in sides]
    for _ in range(rounds):
        for side in sides:
            side.seconds += side.run(max(1, 2 // batch))["seconds"]
    for side in sides:
        side.close()
    for side, own in zip(sides[1:], losses[1:]):
        np.testing.assert_allclose(losses[0], own, rtol=1e-2, err_msg=f"the losses differ from those of {side.name}")
    notes = f"{sides[1].median / sides[0].median:.2f}x plain PyTorch"
    work = f"DDP on {RANKS} ranks of 1 thread, {network}, batch {batch} a rank"
    return against_fastest(work, sides[0].seconds, {side.name: side.seconds for side in sides[1:]}, notes=notes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", choices=["resnet50", "irregular"], default="resnet50")
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 4, 1], help="images on each rank")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--serve", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(**options.serve)
    return record("ddp", (compare(options.network, batch, options.rounds) for batch in options.batches))


if __name__ == "__main__":
    main()
