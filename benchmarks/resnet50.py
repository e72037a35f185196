"""Times a whole training step against PyTorch: forward, backward, SGD with momentum, and reading the loss."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from networks import NETWORKS, step_flops
from peak import peak_gflops

import braidflow as flow

WARM_STEPS = 2
# glibc gives large blocks back to the system, so PyTorch pays page faults at every step unless it is told not to.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


class Side:
    """A trainer process, which sleeps while the others take their turns."""

    def __init__(self, name, environment=None, **settings):
        command = [sys.executable, Path(__file__).with_name("trainer.py"), json.dumps(settings)]
        self.process = subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=environment)
        self.name, self.seconds = name, []

    def run(self, steps):
        print(steps, file=self.process.stdin, flush=True)
        self.report = json.loads(self.process.stdout.readline())
        # Lets this side's threads stop spinning before the next side starts.
        time.sleep(0.05)
        return self.report

    def close(self):
        self.process.communicate()

    @property
    def median(self):
        return statistics.median(self.seconds)


@contextlib.contextmanager
def busy_process():
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def compare(network, batch, rounds, busy):
    common = {"network": network, "batch": batch}
    sides = [Side("braidflow", library_name="braidflow", **common)]
    for threads in sorted({1, flow.get_num_threads() - 1, flow.get_num_threads()} - {0}) if busy else [None]:
        for channels_last in (False, True):
            name = "PyTorch" + " channels_last" * channels_last + (f", threads={threads}" if busy else "")
            sides.append(Side(name, library_name="torch", channels_last=channels_last, threads=threads, **common))
        environment = os.environ | KEEP_MEMORY
        name = "PyTorch channels_last, kept memory" + (f", threads={threads}" if busy else "")
        sides.append(Side(name, environment, library_name="torch", channels_last=True, threads=threads, **common))
    losses = [side.run(WARM_STEPS)["losses"] for side in sides]
    for side, own in zip(sides[1:], losses[1:]):
        np.testing.assert_allclose(losses[0], own, rtol=1e-2, err_msg=f"the losses differ from those of {side.name}")
    with busy_process() if busy else contextlib.nullcontext():
        for _ in range(rounds):
            for side in sides:
                side.seconds += side.run(max(2, 8 // batch))["seconds"]
    for side in sides:
        side.close()
    return sides, losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", choices=NETWORKS, default="resnet50")
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 8, 4, 2, 1])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--busy", action="store_true", help="run beside one busy process")
    options = parser.parse_args()

    peak, flops = peak_gflops(), step_flops(flow, options.network)
    print(f"{options.network}: {flops / 1e9:.1f} GFLOP an image; FMA peak {peak:.0f} GFLOP/s")
    print(
        f"{'batch':>5}  {'':46}{'median ms':>10}{'range':>13}{'ratio':>7}{'of peak':>9}{'peak MiB':>10}{'2nd loss':>10}"
    )
    for batch in options.batches:
        sides, losses = compare(options.network, batch, options.rounds, options.busy)
        for side, own in zip(sides, losses):
            spread = f"{min(side.seconds) * 1e3:.0f}-{max(side.seconds) * 1e3:.0f}"
            print(
                f"{batch:5}  {side.name:46}{side.median * 1e3:10.1f}{spread:>13}{side.median / sides[0].median:6.2f}x"
                f"{flops * batch / side.median / peak / 1e9:9.0%}{side.report['peak'] / 2**20:10.0f}{own[-1]:10.4f}"
            )
        print(f"{'':7}layout restores in braidflow: {sides[0].report['restores']}", flush=True)


if __name__ == "__main__":
    main()
