"""Compares OpenCL matmul with CLBlast's on the same queue, in turns, and times some of ResNet-50's convolutions."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import functools
import statistics
import time
from collections.abc import Callable

import numpy as np
import pyopencl as cl
from results import Row, record

import braidflow as flow
from braidflow.backends.drivers import driver_of

ROW_MAJOR, NO_TRANSPOSE = 101, 111
# Input channels, output channels, image size, filter size, stride.
CONVOLUTIONS = [(3, 64, 224, 7, 2), (64, 64, 56, 3, 1), (256, 64, 56, 1, 1), (256, 256, 14, 3, 1), (512, 512, 7, 3, 1)]

driver = driver_of(flow.empty(0, device="opencl").device)


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    driver.synchronize()
    return time.perf_counter() - start


def clblast_product(left: np.ndarray, right: np.ndarray) -> tuple[Callable[[], None], cl.Buffer]:
    """What queues the product of two square matrices, and where the result goes."""
    sgemm = ctypes.CDLL("libclblast.so.1").CLBlastSgemm
    buffers = [driver.constant_buffer(each) for each in (left, right, np.zeros_like(left))]
    size, queue = ctypes.c_size_t(len(left)), ctypes.c_void_p(driver.queue.int_ptr)

    def run() -> None:
        first, second, result = ((ctypes.c_void_p(each.int_ptr), ctypes.c_size_t(0), size) for each in buffers)
        form = (ROW_MAJOR, NO_TRANSPOSE, NO_TRANSPOSE, size, size, size)
        status = sgemm(*form, ctypes.c_float(1), *first, *second, ctypes.c_float(0), *result, ctypes.byref(queue), None)
        if status:
            raise RuntimeError(f"CLBlastSgemm failed with status {status}")

    return run, buffers[-1]


def compare_matmul(size: int, rounds: int) -> Row:
    arrays = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    ours = functools.partial(flow.matmul, *(flow.tensor(each).to("opencl") for each in arrays))
    theirs, buffer = clblast_product(*arrays)
    theirs()
    driver.read(buffer, found := np.empty_like(arrays[0]), 0)
    for result in (ours().cpu().numpy(), found):
        np.testing.assert_allclose(result, arrays[0].astype(np.float64) @ arrays[1], atol=2e-6 * size)
    own, other = zip(*[(seconds(ours), seconds(theirs)) for _ in range(rounds)])
    notes = f"{2e-9 * size**3 / statistics.median(own):.0f} GFLOP/s on {flow.opencl.get_device_name()}"
    return Row(f"OpenCL matmul, {size} square", own, "CLBlast, untuned", other, notes=notes)


def time_convolution(batch: int, rounds: int, inputs: int, outputs: int, size: int, extent: int, stride: int) -> None:
    image = flow.randn(batch, inputs, size, size).contiguous(memory_format=flow.channels_last)
    weight = flow.randn(outputs, inputs, extent, extent)
    convolve = functools.partial(flow.nn.functional.conv2d, stride=stride, padding=extent // 2)
    run = functools.partial(convolve, image.to("opencl"), weight.to("opencl"))
    expected = convolve(image, weight).numpy()
    np.testing.assert_allclose(run().cpu().numpy(), expected, atol=1e-5 * np.abs(expected).max())
    rate = 2e-9 * expected.size * weight[0].numel() / statistics.median(seconds(run) for _ in range(rounds))
    print(f"conv {extent}x{extent}/{stride}, {inputs} to {outputs} at {size}x{size}, batch {batch}: {rate:.1f} GFLOP/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tune", action="store_true")
    options = parser.parse_args()
    print(driver.identity)
    with flow.opencl.tuning() if options.tune else contextlib.nullcontext():
        record("opencl", [compare_matmul(options.size, options.rounds)])
        for batch in options.batches:
            for layer in CONVOLUTIONS:
                time_convolution(batch, options.rounds, *layer)


if __name__ == "__main__":
    main()
