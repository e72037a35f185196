"""Times the fixed costs: a tiny op, the import, an idle process, and the first step from an empty kernel cache."""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile

from resnet50 import Side

import braidflow

ROUNDS = 7
ADD = """
import timeit, {0} as library
a, b = library.ones(4), library.ones(4)
assert (a + b).tolist() == [2] * 4
print(min(timeit.repeat("a + b", globals=globals(), number=20000, repeat=5)) / 20000 * 1e6)
"""
GLOBAL_ADD = """
import timeit, braidflow as flow
a, b = flow.ones(4), flow.ones(8, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
assert (b + b).tolist() == [2] * 8
if flow.env.get_rank() == 0:
    rounds = [[timeit.timeit(each, globals=globals(), number=5000) for each in ("a + a", "b + b")] for _ in range(40)]
    print(*(min(times) / 5000 * 1e6 for times in zip(*rounds)))
flow.comm.barrier()
"""
IMPORT = "import time; start = time.perf_counter(); import {0}; print((time.perf_counter() - start) * 1e3)"
IDLE = """
import time, braidflow as flow
(flow.ones(500, 500) @ flow.ones(500, 500)).sum().item()
time.sleep(0.5)
start = time.process_time()
time.sleep(5)
print((time.process_time() - start) / 5)
"""


def compare(title, program, unit):
    results = {"braidflow": [], "torch": []}
    for _ in range(ROUNDS):
        for name, values in results.items():
            values.append(float(subprocess.check_output([sys.executable, "-c", program.format(name)])))
    ours, theirs = map(statistics.median, results.values())
    print(f"{title}: {ours:.2f} {unit} against PyTorch's {theirs:.2f} {unit}, {ours / theirs:.2f} of its time")


def global_add():
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        print(GLOBAL_ADD, file=script, flush=True)
        command = [sys.executable, "-m", "braidflow.distributed.launch", "--nproc_per_node", "2", script.name]
        local, spread = map(float, subprocess.check_output(command).split())
    print(f"Adding two global tensors on 2 ranks: {spread:.2f} us, {spread / local:.2f} of the local op's time")


def first_steps():
    with tempfile.TemporaryDirectory() as cache:
        for state in ("an empty", "a full"):
            environment = os.environ | {"BRAIDFLOW_CACHE_DIR": cache}
            side = Side("braidflow", environment, library_name="braidflow", network="resnet50", batch=16)
            first, *later = side.run(4)["seconds"]
            side.close()
            extra = first - statistics.median(later)
            print(f"First ResNet-50 step from {state} cache: {first:.2f} s, {extra:.2f} s more than a warm step")
        print(f"Kernels compiled: {len(os.listdir(cache))}")


if __name__ == "__main__":
    # pip compiles PyTorch's bytecode when it installs it, but not an editable install's.
    compileall.compile_dir(os.path.dirname(braidflow.__file__), quiet=1)
    compare("Adding two 4-element tensors", ADD, "us")
    global_add()
    compare("Import", IMPORT, "ms")
    print(f"An idle process: {float(subprocess.check_output([sys.executable, '-c', IDLE])):.3%} of a core")
    first_steps()
