"""Times the fixed costs: a tiny op, a chain of ops, the import, an idle process, and a first step with no kernels."""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile

from results import Row, record
from sides import KEEP_MEMORY, trainer

import braidflow

ROUNDS = 7
ADD = """
import timeit, {0} as library
a, b = library.ones(4), library.ones(4)
assert (a + b).tolist() == [2] * 4
print(min(timeit.repeat("a + b", globals=globals(), number=20000, repeat=5)) / 20000)
"""
GLOBAL_ADD = """
import timeit, braidflow as flow
a, b = flow.ones(4), flow.ones(8, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
assert (b + b).tolist() == [2] * 8
if flow.env.get_rank() == 0:
    rounds = [[timeit.timeit(each, globals=globals(), number=5000) for each in ("a + a", "b + b")] for _ in range(40)]
    print(*(min(times) / 5000 for times in zip(*rounds)))
flow.comm.barrier()
"""
CHAIN = """
import statistics, timeit, {0} as library
x, wait = library.linspace(-4, 4, 1 << 22), getattr(library, "synchronize", lambda: None)
def gelu():
    y = 0.5 * x * (1 + library.tanh(0.7978846 * (x + 0.044715 * x * x * x)))
    wait()
    return y
assert library.allclose(gelu(), library.nn.functional.gelu(x, approximate="tanh"), atol=1e-5)
print(statistics.median(timeit.repeat(gelu, number=1, repeat=30)))
"""
IMPORT = "import time; start = time.perf_counter(); import {0}; print(time.perf_counter() - start)"
IDLE = """
import time, braidflow as flow
(flow.ones(500, 500) @ flow.ones(500, 500)).sum().item()
time.sleep(0.5)
start = time.process_time()
time.sleep(5)
print((time.process_time() - start) / 5)
"""


def compare(title, program, target, tuned=False):
    results = {"braidflow": [], "torch": []}
    for _ in range(ROUNDS):
        for name, values in results.items():
            variables = os.environ | (KEEP_MEMORY if tuned and name == "torch" else {})
            values.append(float(subprocess.check_output([sys.executable, "-c", program.format(name)], env=variables)))
    return Row(title, results["braidflow"], "PyTorch" + " tuned" * tuned, results["torch"], target)


def global_add():
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        print(GLOBAL_ADD, file=script, flush=True)
        command = [sys.executable, "-m", "braidflow.distributed.launch", "--nproc_per_node", "2", script.name]
        local, spread = map(float, subprocess.check_output(command).split())
    return Row("The same on global tensors of 2 ranks", [spread], "our local op", [local])


def first_steps():
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "full"):
            side = trainer("", {"BRAIDFLOW_CACHE_DIR": cache}, library_name="braidflow", network="resnet50", batch=4)
            first, *later = side.run(4)["seconds"]
            side.close()
            yield Row(f"A first eager ResNet-50 step's extra time, {state} cache", [first - statistics.median(later)])


def rows():
    yield compare("Adding two 4-element tensors", ADD, 0.5)
    yield global_add()
    yield compare("GELU written as nine eager ops, 4,194,304 elements", CHAIN, None, tuned=True)
    yield compare("`import`", IMPORT, 4)
    yield Row("An idle process", notes=f"{float(subprocess.check_output([sys.executable, '-c', IDLE])):.3%} of a core")
    yield from first_steps()


if __name__ == "__main__":
    # pip compiles PyTorch's bytecode when it installs it, but not an editable install's.
    compileall.compile_dir(os.path.dirname(braidflow.__file__), quiet=1)
    record("overheads", rows())
