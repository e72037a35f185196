"""One side of a training benchmark, in a process of its own: each line of input asks for that many timed steps."""

import importlib
import json
import re
import sys
import time
from pathlib import Path

import numpy as np
from networks import NETWORKS, initialize


def main(library_name, network, batch, channels_last=False, threads=None):
    library = importlib.import_module(library_name)
    if threads:
        library.set_num_threads(threads)
    build, shape = NETWORKS[network]
    model = initialize(library, build(library))
    random = np.random.default_rng(1)
    images = library.tensor(random.standard_normal((batch, *shape), np.float32))
    labels = library.tensor(random.integers(0, 1000, batch))
    if channels_last:
        model = model.to(memory_format=library.channels_last)
        images = images.contiguous(memory_format=library.channels_last)
    optimizer = library.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    # The loss is ready before backward has run, so an asynchronous library must also wait for the rest.
    synchronize = getattr(library, "synchronize", lambda: None)

    for line in sys.stdin:
        seconds, losses = [], []
        for _ in range(int(line)):
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = library.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            synchronize()
            seconds.append(time.perf_counter() - start)
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
        layouts = sys.modules.get("braidflow.tensor.layouts")
        restores = layouts.counts["restored"] if layouts else 0
        print(json.dumps({"seconds": seconds, "losses": losses, "peak": peak, "restores": restores}), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
