"""One side of a training benchmark, in a process of its own: each line of input asks for that many timed steps."""

import contextlib
import functools
import importlib
import json
import re
import sys
import time
from pathlib import Path

from networks import NETWORKS, initialize


def eager_step(library, model, optimizer, narrow):
    def step(inputs, labels):
        optimizer.zero_grad()
        with library.autocast(inputs.device.type, library.bfloat16) if narrow else contextlib.nullcontext():
            loss = library.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


def graph_step(library, model, optimizer, narrow):
    class Step(library.nn.Graph):
        def __init__(self):
            super().__init__()
            self.model = model
            self.add_optimizer(optimizer)
            self.config.enable_amp(narrow, dtype=library.bfloat16)

        def build(self, inputs, labels):
            loss = library.nn.functional.cross_entropy(self.model(inputs), labels)
            loss.backward()
            return loss

    return Step()


def prepare(library, network, batch, mode="eager", narrow=False, channels_last=False, device="cpu", **options):
    """The step, as a function without arguments. The mode is "eager", "compile" or "graph"."""
    network = NETWORKS[network]
    model, (inputs, labels) = initialize(library, network.build(library)), network.data(library, batch)
    model, inputs, labels = model.to(device), inputs.to(device), labels.to(device)
    if channels_last:
        model = model.to(memory_format=library.channels_last)
        inputs = inputs.contiguous(memory_format=library.channels_last)
    options |= {"momentum": 0.9} if network.optimizer == "SGD" else {}
    optimizer = getattr(library.optim, network.optimizer)(model.parameters(), lr=1e-4, **options)
    model = library.compile(model) if mode == "compile" else model
    step = (graph_step if mode == "graph" else eager_step)(library, model, optimizer, narrow)
    return functools.partial(step, inputs, labels)


def count_operations(step):
    from braidflow.runtime import ranges

    with ranges.recording() as found:
        step()
    return sum(each.operations for each in found if each.kind is ranges.Kind.RUN)


def main(library_name, threads=None, device="cpu", **settings):
    library = importlib.import_module(library_name)
    if threads:
        library.set_num_threads(threads)
    if device == "cuda":
        # PyTorch's defaults, stated so that both libraries round alike.
        library.backends.cudnn.allow_tf32, library.backends.cuda.matmul.allow_tf32 = True, False
    step = prepare(library, device=device, **settings)
    # The loss is ready before backward has run, so an asynchronous library must also wait for the rest.
    synchronize = getattr(library if device == "cpu" else getattr(library, device), "synchronize", lambda: None)

    operations = 0
    for line in sys.stdin:
        seconds, losses = [], []
        for _ in range(int(line)):
            start = time.perf_counter()
            losses.append(step().item())
            synchronize()
            seconds.append(time.perf_counter() - start)
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
        if library_name == "braidflow" and device == "cpu" and not operations:
            operations = count_operations(step)
        print(json.dumps({"seconds": seconds, "losses": losses, "peak": peak, "operations": operations}), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
