"""Times compiling the ResNet-50 step, how that grows with the op count, and a graph's input check."""

import os
import subprocess
import sys
import tempfile
import time
import timeit

from networks import resnet50
from results import Row, record
from trainer import graph_step

import braidflow as flow
from braidflow.graph.python.arguments import flatten


def compile_seconds(depth, batch):
    """The first call returns once the step is compiled and queued."""
    model = resnet50(flow, depth)
    step = graph_step(flow, model, flow.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9), False)
    images, labels = flow.randn(batch, 3, 224, 224), flow.arange(batch)
    flow.synchronize()
    start = time.perf_counter()
    step(images, labels)
    return time.perf_counter() - start


def in_new_process(cache, depth, batch):
    command = [sys.executable, __file__, str(depth), str(batch)]
    return float(subprocess.check_output(command, env=os.environ | {"BRAIDFLOW_CACHE_DIR": cache}))


def check_seconds(count):
    """What a call does to find its inputs among those that have passed the check."""
    tensors = [flow.ones(index + 1, 3) for index in range(count)]
    passed = {flatten(tensors, {})[1]: None}
    return [each / 10_000 for each in timeit.repeat(lambda: passed[flatten(tensors, {})[1]], number=10_000, repeat=7)]


def rows():
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = (in_new_process(cache, 1, 16) for _ in range(4))
        yield Row("Compiling the ResNet-50 step, empty kernel cache", [cold])
        deeper = [f"{min(in_new_process(cache, depth, 1) for _ in range(2)):.1f}" for depth in (1, 2, 5, 10)]
        yield Row("The same, full cache", warm, notes=f"{', '.join(deeper)} s with 1, 2, 5 and 10 times the blocks")
    for count in (1, 16):
        seconds = [each / count for each in check_seconds(count)]
        yield Row(f"A graph's input check, for each tensor ({count} given)", seconds)


if __name__ == "__main__":
    print(compile_seconds(*map(int, sys.argv[1:]))) if sys.argv[1:] else record("compiling", rows())
