"""A driver for the "cuda" device that plans every op and runs none, so that its kernels can be had without a GPU."""

import collections
import time

import numpy as np

from braidflow.backends.common.program import GPU_SCHEDULES
from braidflow.backends.cuda import libraries, nvrtc
from braidflow.backends.gpu.driver import Driver
from braidflow.backends.gpu.steps import LibraryCall


class PlanningDriver(Driver):
    """It has an H100's sizes. Its memory is the host's, where each byte that a kernel should have written is `fill`."""

    is_gpu, largest_group, fill = True, 1024, 0
    limit = largest_buffer = 80 << 30
    target = nvrtc.target_for("sm_90", 132)

    def __init__(self, place, uses_libraries):
        if uses_libraries:
            self.schedules, self.products = collections.ChainMap(libraries.SCHEDULES, GPU_SCHEDULES), libraries.PRODUCTS
        # The text of each kernel, by its symbol.
        self.kernels = {}
        super().__init__(place)

    def plan(self, name, inputs, outputs, temporaries, launches, summary):
        for kernel, *_ in launches:
            if isinstance(kernel, LibraryCall):
                kernel.run = lambda **operands: None
        return super().plan(name, inputs, outputs, temporaries, launches, summary)

    def compiled(self, kernel):
        self.kernels[kernel.symbol] = kernel.text

    def launch(self, compiled, tasks, arguments):
        pass

    def allocated(self):
        return 0

    def new_buffer(self, size):
        return np.full(size, self.fill, np.uint8) if self.fill else np.zeros(size, np.uint8)

    def constant_buffer(self, words):
        return np.frombuffer(words.tobytes(), np.uint8).copy()

    def read(self, buffer, destination, offset):
        destination.reshape(-1).view(np.uint8)[:] = buffer[offset : offset + destination.nbytes]

    def read_later(self, source, size):
        return source[0][source[1] : source[1] + size].copy().view

    def write(self, buffer, source, is_pinned=False):
        buffer[: source.nbytes] = source.reshape(-1).view(np.uint8)

    def copy(self, destination, source, size):
        destination[0][destination[1] : destination[1] + size] = source[0][source[1] : source[1] + size]

    def free_cached(self):
        pass

    def mark(self):
        return time.perf_counter()

    def seconds_between(self, first, second):
        return second - first

    def drain(self):
        pass
