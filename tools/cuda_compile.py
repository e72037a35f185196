"""Compiles with NVRTC every kernel that the op sample table and the example models generate. It needs no GPU."""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import os
import re
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import braidflow as flow
from braidflow.backends import cuda
from braidflow.backends.cuda import nvrtc
from braidflow.core import devices
from braidflow.core.op import forget_plans
from braidflow.kernel.targets.c import ENTRY
from braidflow.nn import functional as F
from braidflow.runtime.limits import usable_cores
from tests.ops.table import FLOATS, families, family
from tools.planning_driver import PlanningDriver

ARCHITECTURES = "sm_80", "sm_90"
# Past these, a run has lost its way to the device.
FEWEST_KERNELS, MOST_STOPPED = 1800, 40
# Starting NVRTC costs more than a small kernel does.
KERNELS_TOGETHER = 64
BACK_END = re.compile(r"braidflow/(backends/(gpu|cuda)|kernel/targets)/")


def _digits():
    from examples import digits

    images, labels = flow.zeros(32, 1, 8, 8), flow.zeros(32, dtype=flow.int64)
    return digits.make_model(), flow.optim.AdamW, lambda model: F.cross_entropy(model(images), labels)


def _resnet():
    images, labels = flow.zeros(2, 3, 224, 224), flow.zeros(2, dtype=flow.int64)
    optimizer = functools.partial(flow.optim.SGD, momentum=0.9)
    return flow.models.resnet50(), optimizer, lambda model: F.cross_entropy(model(images), labels)


def _gpt():
    from examples import char_gpt

    windows = flow.zeros(32, 65, dtype=flow.int64)
    return char_gpt.GPT(96, 64, 128, 4, 2, 0.1), flow.optim.AdamW, lambda model: char_gpt.loss_of(model, windows)


def _recommender():
    from examples import recommender

    ratings = flow.zeros(recommender.BATCH_SIZE, 3, dtype=flow.int64)
    return recommender.Recommender(2972, 1128, 3.2), flow.optim.LazyAdam, lambda model: sum(model(ratings))


MODELS = {"digits": _digits, "resnet": _resnet, "gpt": _gpt, "recommender": _recommender}


class _Step(flow.nn.Graph):
    def __init__(self, model, optimizer, backward):
        super().__init__()
        self.model, self.backward = model, backward
        self.add_optimizer(optimizer, is_sparse=isinstance(optimizer, flow.optim.LazyAdam))

    def build(self):
        self.backward()


def _train(name, narrow):
    with flow.device("cuda"):
        model, make_optimizer, loss_of = MODELS[name]()
    optimizer = make_optimizer(model.parameters(), 0.01)

    def loss():
        with flow.autocast("cuda", narrow) if narrow else contextlib.nullcontext():
            return loss_of(model)

    # An optimizer's first step makes its state, and so differs from the rest.
    for _ in range(2):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
    _Step(model, optimizer, lambda: loss().backward())()
    with flow.no_grad():
        model.eval()
        loss()


def _run_row(row, dtype, layout):
    """False if it stopped early, since it refuses the data that stand in for a kernel's results."""
    import torch

    from tests.backends.opencl.rows import OnDevice
    from tests.ops import test_table as table

    def completes(library):
        try:
            row.function(library, *table.build(library, row, dtype, layout))
            if row.order and row.inputs and dtype in FLOATS:
                table.derivatives(library, row, dtype, layout, min(row.order, 2 if dtype == "float64" else 1))
        except (RuntimeError, IndexError, ValueError, TypeError, ArithmeticError) as error:
            if any(BACK_END.search(frame.filename) for frame in traceback.extract_tb(error.__traceback__)):
                raise
            return False
        return True

    # Where PyTorch raises too, the row has bad arguments on purpose.
    if completes(OnDevice("cuda")) or not completes(torch):
        return True
    # With these bytes a check on the device comes out true, and floats are positive.
    with mock.patch.object(PlanningDriver, "fill", 1):
        return completes(OnDevice("cuda"))


def _cases(group):
    if group in MODELS:
        for narrow in (None, flow.float16, flow.bfloat16):
            yield f"{group}-{narrow.name if narrow else 'float32'}", functools.partial(_train, group, narrow)
    else:
        for row in family(group):
            others = [(row.dtypes[0], layout) for layout in ("strided", "private") if row.inputs]
            for dtype, layout in [(dtype, "plain") for dtype in row.dtypes] + others:
                yield f"{group}-{row.name}-{dtype}-{layout}", functools.partial(_run_row, row, dtype, layout)


def collect(group, pattern):
    """For a model or a file of samples: each kernel's case and text by its symbol, and the cases that stopped early."""
    warnings.simplefilter("ignore")
    place, kernels, stopped = devices.resolve("cuda"), {}, set()
    for uses_libraries in (True, False):
        forget_plans()
        driver = cuda.contexts[place] = PlanningDriver(place, uses_libraries)
        for case, run in _cases(group):
            try:
                if re.search(pattern, case) and run() is False:
                    stopped.add(case)
            except Exception as error:
                raise RuntimeError(f"{case} cannot be planned for CUDA") from error
            while driver.kernels:
                symbol, text = driver.kernels.popitem()
                kernels.setdefault(symbol, (case, text))
    return kernels, stopped


def joined(texts):
    """One translation unit, with the prelude that all kernels start with, and a namespace for each."""
    parts = [text.partition("typedef struct { long tasks") for text in texts]
    return parts[0][0] + "".join(
        f"#define {ENTRY} {ENTRY}{number}\nnamespace kernel{number} {{\n{start}{rest}\n}}\n#undef {ENTRY}\n"
        for number, (_, start, rest) in enumerate(parts)
    )


def failures(kernels, architecture):
    """A message for each of these names and texts that does not compile."""
    try:
        nvrtc.compile_source(joined([text for _, text in kernels]), architecture)
    except RuntimeError as error:
        if len(kernels) == 1:
            return [f"{kernels[0][0]}: {error}"]
        half = len(kernels) // 2
        return failures(kernels[:half], architecture) + failures(kernels[half:], architecture) or [str(error)]
    return []


def main(arguments=None):
    groups = [*MODELS, *families()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=groups, default=groups, help="models, and files of samples")
    parser.add_argument("--cases", default="", metavar="REGEX", help="for names such as arithmetic-add-float16-plain")
    parser.add_argument("--jobs", type=int, default=usable_cores(), metavar="N")
    options = parser.parse_args(arguments)
    # The workers tell by its frames whether an error is the back end's.
    os.environ["BRAIDFLOW_FULL_TRACEBACKS"] = "1"
    kernels, stopped, compiling, waiting = {}, set(), [], []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for found, raised in pool.map(collect, options.groups, itertools.repeat(options.cases)):
            waiting += [
                (f"{symbol} of {case}", text) for symbol, (case, text) in found.items() if symbol not in kernels
            ]
            kernels |= found
            stopped |= raised
        print(f"found {len(kernels)} kernels; stopped early for want of real data: {sorted(stopped)}", flush=True)
        if len(stopped) > MOST_STOPPED:
            sys.exit(f"{len(stopped)} cases stopped early, but at most {MOST_STOPPED} may")
        for start, architecture in itertools.product(range(0, len(waiting), KERNELS_TOGETHER), ARCHITECTURES):
            compiling.append(pool.submit(failures, waiting[start : start + KERNELS_TOGETHER], architecture))
        if failed := [message for each in compiling for message in each.result()]:
            sys.exit("\n".join([*failed, f"{len(failed)} compilations failed"]))
    fewest = FEWEST_KERNELS if options.groups == groups and not options.cases else 1
    if len(kernels) < fewest:
        sys.exit(f"expected at least {fewest} kernels, but found {len(kernels)}")
    print(f"{len(kernels)} kernels compile with NVRTC for {' and '.join(ARCHITECTURES)}")


if __name__ == "__main__":
    main()
