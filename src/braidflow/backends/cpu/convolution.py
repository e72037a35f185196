"""Convolution and its two gradients, in any number of dimensions, on channels-last activations and weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from braidflow.backends.common.elementwise import arranged, copy
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.cpu import depthwise, winograd
from braidflow.backends.cpu.matmul import Ending, product_schedule
from braidflow.backends.cpu.product import Batch, is_shallow, multiply, multiply_transposed, unpacked_type
from braidflow.backends.cpu.product.epilogue import Unwritten
from braidflow.backends.cpu.window import Window
from braidflow.core.convolution import Convolution
from braidflow.core.dtypes import dtype
from braidflow.core.meta import TensorMeta
from braidflow.core.shapes import Shape, replaced
from braidflow.core.strides import channels_last_order, dense

# With fewer input channels than this, a tap's run is too short for the microkernel's loop.
_FEW_CHANNELS = 16


def _channels_last(program: Program, tensor: Operand, element: dtype) -> Operand:
    return arranged(program, tensor, channels_last_order(tensor.ndim), element)


def _pixel_strides(image: Operand) -> Shape:
    return replaced(image.strides, 1)


def _offset(position: Sequence[int], weight: Operand) -> int:
    return sum(index * stride for index, stride in zip(position, weight.strides[2:]))


def simplified(window: Window) -> Window:
    """A 1x1 window that visits every pixel is a plain matrix."""
    if len(window.taps) != 1 or any(window.taps[0][:-1]) or window.counts[1:] != window.limits:
        return window
    if any(step != 1 for step in window.steps):
        return window
    dims = [dim for dim, count in enumerate(window.counts) if count > 1] or [0]
    for strides in (window.strides, window.row_strides):
        if any(strides[outer] != strides[inner] * window.counts[inner] for outer, inner in itertools.pairwise(dims)):
            return window
    return Window(
        (window.rows,), (window.strides[dims[-1]],), (window.row_strides[dims[-1]],), taps=[window.taps[0][-1:]]
    )


def reads_whole_rows(weight_shape: Sequence[int], form: Convolution) -> bool:
    """On an image padded at its sides, a whole row of the filter is one contiguous run."""
    return form.groups == 1 and weight_shape[1] < _FEW_CHANNELS and weight_shape[-1] > 1 and form.dilation[-1] == 1


def _taps(weight: Operand, extents: Shape, dilation: Shape, padding: Shape) -> list[Shape]:
    return [
        (*(index * step - pad for index, step, pad in zip(position, dilation, padding)), _offset(position, weight))
        for position in itertools.product(*map(range, extents))
    ]


def uses_winograd(result: TensorMeta, weight: TensorMeta, form: Convolution) -> bool:
    filters = Operand(0, weight.dtype, tuple(weight.shape), dense(weight.shape))
    taps = _taps(filters, filters.shape[2:], form.dilation, form.padding)
    window = Window(replaced(result.shape, 1), (), (), steps=form.stride, taps=taps)
    is_plain = form.groups > 1 or reads_whole_rows(weight.shape, form)
    return not is_plain and winograd.is_faster(window, weight.dtype, weight.shape[1], weight.shape[0])


def forward_window(
    program: Program,
    source: Operand,
    on_grid: Operand,
    weight: Operand,
    form: Convolution,
    element: dtype,
    fill: int = 0,
) -> tuple[Operand, Window, int]:
    """The input made ready, the window on it, and the length of a tap's run."""
    extents, padding, run = weight.shape[2:], form.padding, weight.shape[1]
    if reads_whole_rows(weight.shape, form):
        source = _padded_at_sides(program, source, padding[-1], element, fill)
        extents, padding, run = (*extents[:-1], 1), (*padding[:-1], 0), run * extents[-1]
    else:
        source = _channels_last(program, source, element)
    counts, taps = replaced(on_grid.shape, 1), _taps(weight, extents, form.dilation, padding)
    return (
        source,
        Window(counts, _pixel_strides(source), _pixel_strides(on_grid), source.shape[2:], form.stride, taps),
        run,
    )


def _padded_at_sides(program: Program, image: Operand, pad: int, element: dtype, fill: int) -> Operand:
    if not pad:
        return _channels_last(program, image, element)
    last, width = image.ndim - 1, image.shape[-1]
    shape = replaced(image.shape, last, width + 2 * pad)
    padded = program.temporary(shape, element, channels_last_order(image.ndim))
    copy(program, padded.narrow(last, 0, pad), fill)
    copy(program, padded.narrow(last, pad + width, pad), fill)
    copy(program, padded.narrow(last, pad, width), image)
    return padded


def _phases(result: Operand, grad: Operand, weight: Operand, form: Convolution) -> Iterator[tuple[Operand, Window]]:
    for phase in itertools.product(*form.phases(result.shape[2:], weight.shape[2:])):
        positions = itertools.product(*(each.taps for each in phase))
        shifts = itertools.product(*(each.shifts for each in phase))
        taps = [(*shift, _offset(position, weight)) for shift, position in zip(shifts, positions)]
        part = result.sliced([each.pixels for each in phase])
        counts = replaced(part.shape, 1)
        yield part, Window(counts, _pixel_strides(grad), _pixel_strides(part), grad.shape[2:], (1,) * len(phase), taps)


def _is_depthwise(weight: Operand, form: Convolution) -> bool:
    return form.groups > 1 and weight.shape[:2] == (form.groups, 1)


def _image_type(result: Operand, weight: Operand, form: Convolution) -> dtype:
    return result.dtype if _is_depthwise(weight, form) else unpacked_type(result.dtype)


def depthwise_filters(program: Program, weight: Operand, element: dtype) -> Operand:
    return arranged(program, weight, (*range(1, weight.ndim), 0), element)


def depthwise_phases(
    result: Operand, grad: Operand, weight: Operand, form: Convolution
) -> Iterator[tuple[Operand, Window, int]]:
    """With each one's spread. A phase for every other pixel of a row would fetch its neighbours from memory too."""
    spread = form.stride[-1] if depthwise.can_spread(weight, form.stride[-1]) else 1
    phased = form._replace(stride=(*form.stride[:-1], form.stride[-1] // spread))
    return ((part, window, spread) for part, window in _phases(result, grad, weight, phased))


def _filters(program: Program, weight: Operand, form: Convolution, element: dtype) -> Operand:
    if _is_depthwise(weight, form):
        return depthwise_filters(program, weight, element)
    return _channels_last(program, weight, element)


def _row_length(weight: Operand) -> int:
    return math.prod(weight.shape[1:])


def _multiply(
    program: Program,
    result: Operand,
    source: Operand,
    window: Window,
    weights: Operand,
    bias: Operand | None,
    groups: Batch,
) -> None:
    if groups.size == 1 and winograd.is_faster(window, result.dtype, *weights.shape):
        winograd.convolve(program, result, source, window, weights, bias)
    else:
        multiply(program, result, source, simplified(window), weights, bias, [groups])


@product_schedule("convolution")
def _forward(
    program: Program, ending: Ending, input: Operand, weight: Operand, bias: Operand | None, form: Convolution
) -> None:
    with ending(channels_last_order(input.ndim)) as result:
        weight = _filters(program, weight, form, result.dtype)
        bias = bias and arranged(program, bias, None, result.dtype)
        source, window, run = forward_window(program, input, result, weight, form, _image_type(result, weight, form))
        if _is_depthwise(weight, form):
            return depthwise.convolve(program, result, source, window, weight, bias)
        columns, length = weight.shape[0] // form.groups, _row_length(weight)
        groups = Batch(form.groups, weight.shape[1], columns * length, columns, columns)
        _multiply(program, result, source, window, weight.window((run, columns), (1, length)), bias, groups)


@product_schedule("transposed_convolution")
def _input_gradient(
    program: Program,
    ending: Ending,
    grad: Operand,
    weight: Operand,
    bias: Operand | None,
    form: Convolution,
    size: Shape,
) -> None:
    with ending(channels_last_order(grad.ndim)) as result:
        grad = _channels_last(program, grad, _image_type(result, weight, form))
        weight = _filters(program, weight, form, result.dtype)
        bias = bias and arranged(program, bias, None, result.dtype)
        if _is_depthwise(weight, form):
            for part, window, spread in depthwise_phases(result, grad, weight, form):
                depthwise.convolve(program, part, grad, window, weight, bias, spread)
            return
        run, columns, length = weight.shape[0] // form.groups, weight.shape[1], _row_length(weight)
        groups = Batch(form.groups, run, run * length, columns, columns)
        for part, window in _phases(result, grad, weight, form):
            if not window.taps and not isinstance(part, Unwritten):
                copy(program, part, 0 if bias is None else bias.along(1, part.ndim))
            else:
                _multiply(program, part, grad, window, weight.window((run, columns), (length, 1)), bias, groups)


def _gradient_takes_epilogue(grad: Operand, weight: TensorMeta, form: Convolution) -> bool:
    counts = replaced(grad.shape, 1)
    if weight.shape[2:] == (3, 3) and not winograd.sums_at_once(Window(counts, (), ())):
        return False
    return form.groups == 1 and is_shallow(math.prod(counts), weight.shape[0], math.prod(weight.shape[1:]))


@product_schedule("convolution_weight_grad")
def _weight_gradient(
    program: Program, ending: Ending, grad: Operand, input: Operand, form: Convolution, size: Shape
) -> None:
    weight = program.metas[0]
    with ending(channels_last_order(grad.ndim), _gradient_takes_epilogue(grad, weight, form), False) as result:
        grad = _channels_last(program, grad, result.dtype)
        source, window, _ = forward_window(program, input, grad, result, form, result.dtype)
        rows, length = result.shape[0] // form.groups, _row_length(result)
        if _is_depthwise(result, form):
            return depthwise.weight_gradient(
                program, result.window((length, form.groups), (1, length)), grad, window, source
            )
        matrix, groups = (
            result.window((rows, length), (length, 1)),
            Batch(form.groups, rows, result.shape[1], rows * length),
        )
        if form.groups == 1 and winograd.is_faster(window, result.dtype, rows, result.shape[1]):
            return winograd.weight_gradient(program, matrix, grad, window, source)
        multiply_transposed(program, matrix, grad, simplified(window), source, [groups])
