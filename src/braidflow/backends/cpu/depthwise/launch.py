"""Cuts a depthwise convolution into strips and tasks."""

from __future__ import annotations

import math
from typing import Any

from braidflow.backends.common.elementwise import TASK_ELEMENTS, copy
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.common.reduction import reduce_elements
from braidflow.backends.cpu.depthwise import kernels
from braidflow.backends.cpu.depthwise.prologue import Prologue
from braidflow.backends.cpu.depthwise.strips import BLOCK, MOST_PIXELS, Strip
from braidflow.backends.cpu.product.blocking import even_block, wanted_tasks
from braidflow.backends.cpu.product.epilogue import rounding
from braidflow.backends.cpu.product.launch import SUM_OF_PIECES
from braidflow.backends.cpu.window import Window
from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.core.shapes import ceil_divide, round_up
from braidflow.kernel import Kernel
from braidflow.kernel.targets.processor import current_target

# The most taps along a line of the filter that registers hold.
_LONGEST_LINE = 7
# Results wait for their epilogue in the first cache.
_HELD_ELEMENTS = 2048
_MOST_PIECES = 64
# The part of the core's cache for the source that a prologue has changed.
_STAGED_SHARE = 0.5


class _Launch:
    def __init__(self, program: Program, window: Window, element: dtype, channels: int, spread: int = 1) -> None:
        self.program, self.channels, self.width, self.stride = (
            program,
            channels,
            window.counts[-1],
            window.row_strides[-1],
        )
        self.ragged = channels % current_target().lanes(dtypes.arithmetic_type(element)) != 0
        self.taps, step = sorted(window.taps), window.steps[-1]
        shifts = tuple(sorted({tap[-2] for tap in self.taps}))
        is_unrolled = 0 < len(shifts) <= _LONGEST_LINE
        # A strip costs about two pixels more than it has.
        counts = range(MOST_PIXELS // spread * spread, 0, -spread)
        pixels = min(counts, key=lambda count: ceil_divide(self.width, count) * (count + 2))
        self.strip = Strip(pixels, step, shifts if is_unrolled else (0,), spread)
        self.lines = [(*tap[:-2], 0 if is_unrolled else tap[-2]) for tap in self.taps[:: len(self.strip.shifts)]]
        self.window = window._replace(
            counts=(*window.counts[:-1], ceil_divide(self.width, pixels)),
            row_strides=(*window.row_strides[:-1], self.stride * pixels),
            steps=(*window.steps[:-1], self.strip.advance),
            taps=[(*line[:-1], line[-1] + place, 0) for line in self.lines for place in self.strip.reads],
        )
        # In 64-bit words: the table and the zeros.
        self.used = round_up((len(self.window.taps) + 1) * BLOCK + channels + 16, 8)
        self.task_strips = round_up(ceil_divide(TASK_ELEMENTS, pixels * channels), BLOCK // 4)
        self.operations = 2 * window.rows * channels * len(window.taps) // spread
        program.operations += self.operations
        program.work += window.rows * channels * len(window.taps) // 8

    @property
    def tasks(self) -> int:
        return ceil_divide(self.window.rows, self.task_strips)

    def stage(self, itemsize: int) -> list[range]:
        """Cuts tasks of whole rows whose part of the dense source fits the core's cache, and gives those parts."""
        window, shifts = self.window, [tap[0] for tap in self.window.taps]
        height, step, count = window.counts[1], window.steps[0], window.counts[0] * window.counts[1]
        row_size = math.prod(window.limits[1:]) * self.channels
        fitting = int(current_target().cache_bytes * _STAGED_SHARE) // (step * row_size * itemsize)
        # A task computes again the rows that it shares with its neighbours, so it needs more of its own.
        fewest = ceil_divide(2 * (max(shifts) - min(shifts)), step)
        rows = even_block(count, max(min(fitting, count // wanted_tasks(8 * self.operations)), fewest), 1)
        self.task_strips = rows * window.rows // count

        def offset(row: int, shift: int) -> int:
            within = min(max(row % height * step + shift, 0), window.limits[0])
            return (row // height * window.limits[0] + within) * row_size

        return [
            range(offset(first, min(shifts)), offset(min(first + rows, count) - 1, max(shifts) + 1))
            for first in range(0, count, rows)
        ]

    def __call__(self, built: Kernel, held: int = 0, /, **arguments: Any) -> None:
        extents = self.window.rows, self.task_strips, self.channels, len(self.lines), self.width, self.stride
        scratch = 8 * (self.used + held)
        self.program.launch(built, self.tasks, scratch, extents=extents, **self.window.arguments(), **arguments)


class FilterSums:
    """The filter's gradient, of which each task of the input gradient's launches sums a piece."""

    def __init__(self, program: Program, image: Operand, weight: Operand) -> None:
        """The image lies as the input gradient does."""
        self.program, self.image, self.weight = program, image, weight
        self.pieces, self.count = program.temporary((0,), dtypes.arithmetic_type(image.dtype)), 0

    def arguments(self, tasks: int) -> dict[str, Any]:
        own = self.pieces.window((), (), self.count * self.weight.numel)
        self.count += tasks
        self.program.enlarge(self.pieces, self.count * self.weight.numel)
        return {"image": self.image, "pieces": own, "filter_size": self.weight.numel}

    def merge(self, result: Operand) -> None:
        pieces = self.pieces.window((self.count, *result.shape), (self.weight.numel, *self.weight.strides))
        reduce_elements(self.program, SUM_OF_PIECES, [result], [pieces], [0])


def can_spread(weight: Operand, stride: int) -> bool:
    return weight.shape[-1] <= _LONGEST_LINE and stride <= MOST_PIXELS // 2


def convolve(
    program: Program,
    result: Operand,
    source: Operand,
    window: Window,
    weight: Operand,
    bias: Operand | None,
    spread: int = 1,
    prologue: Prologue | None = None,
    filter_sums: FilterSums | None = None,
) -> None:
    """The weight is contiguous in channels, at each tap's offset.

    The window sees the source's last dimension with `spread` - 1 gaps after each pixel. The prologue applies to the
    source, or to the image of the `filter_sums` if there are any.
    """
    channels = weight.shape[0]
    result = rounding(program, result, channels)
    epilogue = result.epilogue
    launch = _Launch(program, window, result.dtype, channels, spread)
    if epilogue.form.terms or filter_sums:
        # Each task's sums are written and read once more.
        launch.task_strips *= 4
    pitch, rows = round_up(channels, 32) + 16, min(ceil_divide(_HELD_ELEMENTS, channels), kernels.MOST_HELD_ROWS)
    if filter_sums:
        program.operations += launch.operations
    staged = launch.stage(source.dtype.itemsize) if prologue and not filter_sums else []
    forms = epilogue.form, prologue and prologue.form, filter_sums is not None
    launch(
        kernels.depthwise(result.dtype, window.rank, launch.strip, launch.ragged, bias is not None, *forms),
        (rows + MOST_PIXELS) * pitch + ceil_divide(max(map(len, staged), default=0) * source.dtype.itemsize, 8),
        first_elements=[each.start for each in staged],
        source=source,
        on_grid=result.offset * result.dtype.itemsize,
        weight=weight,
        offsets=[tap[-1] for tap in launch.taps],
        bias=bias,
        held=(launch.used, pitch, rows),
        **epilogue.arguments(launch.tasks),
        **(prologue.arguments() if prologue else {}),
        **(filter_sums.arguments(launch.tasks) if filter_sums else {}),
    )


def weight_gradient(program: Program, result: Operand, grad: Operand, window: Window, source: Operand) -> None:
    """The result is (taps, channels)."""
    if not window.rows:
        return copy(program, result, 0)
    launch = _Launch(program, window, grad.dtype, result.shape[1])
    launch.task_strips = round_up(ceil_divide(launch.window.rows, _MOST_PIECES), 4 * launch.task_strips)
    pieces = program.temporary((launch.tasks, *result.shape), dtypes.arithmetic_type(grad.dtype))
    overhangs = launch.width % launch.strip.pixels != 0
    built = kernels.depthwise_weight_grad(grad.dtype, window.rank, launch.strip, launch.ragged, overhangs)
    launch(built, source=source, on_grid=grad, pieces=pieces)
    return reduce_elements(program, SUM_OF_PIECES, [result], [pieces], [0])
