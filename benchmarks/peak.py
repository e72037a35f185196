"""Measures the machine's float32 multiply-add peak and its memory's rate, with all the threads."""

from __future__ import annotations

import time
import timeit

import braidflow as flow
from braidflow.backends.common.program import Program
from braidflow.core.meta import Layout, TensorMeta
from braidflow.kernel import Builder, kernel
from braidflow.kernel.math import fma
from braidflow.kernel.targets.processor import current_target

CHAINS, ROUNDS = 12, 100_000
# A shared machine has slow spells, so the peak is the best rate that this process has seen.
_rates: list[float] = []


@kernel
def chains(builder: Builder) -> None:
    """Independent chains of multiply-adds, which touch no memory."""
    factor = builder.real("factor").cast(flow.float32).splat(builder.lanes)
    sums = [builder.variable(factor * index) for index in range(CHAINS)]
    for _ in builder.range(ROUNDS):
        for total in sums:
            total.value = fma(total.value, factor, factor)
    (builder.buffer("result", flow.float32) + builder.task * builder.lanes).store(sum(total.value for total in sums))


def peak_gflops() -> float:
    tasks, lanes = 64 * flow.get_num_threads(), current_target().lanes(flow.float32)
    program = Program("peak", [], [Layout(TensorMeta((tasks, lanes), flow.float32))])
    program.launch(chains(), tasks, factor=0.5, result=program.output())
    run = program.compile()
    times = []
    for _ in range(20):
        start = time.perf_counter()
        run(())
        flow.synchronize()
        times.append(time.perf_counter() - start)
    _rates.append(2 * tasks * ROUNDS * CHAINS * lanes / min(times) / 1e9)
    return max(_rates)


def read_bandwidth() -> float:
    """In bytes a second, from an array far larger than any cache."""
    array = flow.ones(1 << 28)
    return array.nbytes / min(timeit.repeat(lambda: array.max().item(), number=1, repeat=7))


if __name__ == "__main__":
    print(f"{peak_gflops():.0f} GFLOP/s and {read_bandwidth() / 1e9:.0f} GB/s on {flow.get_num_threads()} threads")
