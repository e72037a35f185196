"""Mixes training, errors and serving in one process, and fails unless what the process holds levels off.

The first half of the run is the warm-up, in which bounded caches fill. The second half is sampled, and the lowest
sample of its last third may exceed the lowest of its first third only by an allowance.
"""

import argparse
import contextlib
import functools
import gc
import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

from endurance_work import ACTIVITIES

import braidflow as flow
from braidflow.core.op import REGISTRY
from braidflow.kernel import compiler

SAMPLES = 30
MIB = 1 << 20
PROCESS = Path("/proc/self")
MEMOIZED = type(functools.cache(int))


def resident():
    return int((PROCESS / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def children():
    """Those that have ended and were never waited for count too."""
    count = 0
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            count += f"\nPPid:\t{os.getpid()}\n".encode() in Path("/proc", name, "status").read_bytes()
    return count


def send_uncached(connection):
    for op in REGISTRY.values():
        op.plans.clear()
        op.plans_into.clear()
    for each in gc.get_objects():
        if type(each) is MEMOIZED and each.cache_info().maxsize:
            each.cache_clear()
    gc.collect()
    connection.send(sys.getallocatedblocks())


def uncached():
    """Python's allocations without the bounded caches, whose ebb and flow would hide a slow leak.

    A child empties them, so that here they stay full.
    """
    ours, theirs = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=send_uncached, args=[theirs])
    child.start()
    theirs.close()
    child.join()
    with ours:
        return ours.recv()


# How each is read, and by how much it may grow: the shapes that caches hold differ from sample to sample.
GAUGES = {
    "resident MiB": (lambda: resident() / MIB, 16),
    "tensors MiB": (lambda: flow.memory.allocated() / MIB, 1),
    "reserved MiB": (lambda: (flow.memory.allocated() + flow.memory.cached()) / MIB, 8),
    "OpenCL MiB": (lambda: flow.opencl.memory_allocated() / MIB, 1),
    "objects": (lambda: len(gc.get_objects()), 30_000),
    "uncached": (uncached, 2000),
    "kernels": (lambda: len(compiler._addresses), 5),
    "threads": (lambda: len(os.listdir(PROCESS / "task")), 0),
    "files": (lambda: len(os.listdir(PROCESS / "fd")), 0),
    "mappings": (lambda: len((PROCESS / "maps").read_text().splitlines()), 20),
    "children": (children, 0),
}


def sample():
    flow.synchronize()
    gc.collect()
    return {name: read() for name, (read, _) in GAUGES.items()}


def show(*cells):
    print("".join(f"{round(cell, 1) if isinstance(cell, float) else cell:>13}" for cell in cells), flush=True)


def growth(samples):
    """A leak raises the floor, which passing peaks do not."""
    third = len(samples) // 6
    first, last = samples[-3 * third : -2 * third], samples[-third:]
    return {name: min(each[name] for each in last) - min(each[name] for each in first) for name in GAUGES}


def endure(activities, minutes):
    """Gives the names of the gauges that kept growing."""
    flow.manual_seed(0)
    running = [each for seed, (start, turns) in enumerate(activities) for each in [start(random.Random(seed))] * turns]
    samples, rounds, began = [], 0, time.monotonic()
    show("minutes", "rounds", *GAUGES)
    for index in range(1, SAMPLES + 1):
        # However slow the machine, there is a round between two samples.
        while True:
            for activity in running:
                next(activity)
            rounds += 1
            if (elapsed := (time.monotonic() - began) / 60) >= minutes * index / SAMPLES:
                break
        samples.append(sample())
        if index % 3 == 0:
            show(elapsed, rounds, *samples[-1].values())
    grown = growth(samples)
    show("growth", "", *grown.values())
    show("allowed", "", *(allowance for _, allowance in GAUGES.values()))
    return [name for name, (_, allowance) in GAUGES.items() if grown[name] > allowance]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--only", nargs="+", choices=ACTIVITIES, default=list(ACTIVITIES), help="to find what grows")
    options = parser.parse_args()
    if growing := endure([ACTIVITIES[name] for name in options.only], options.minutes):
        sys.exit(f"still growing: {', '.join(growing)}")
    print("all level")


if __name__ == "__main__":
    main()
