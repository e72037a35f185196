"""Convolution and its two gradients, of any rank. Images are padded first, so no kernel checks bounds."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from braidflow.backends.common.elementwise import arranged, copy
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.gpu.products.contraction import contract, contract_columns
from braidflow.backends.gpu.products.epilogue import Ending, Epilogue, product_schedule
from braidflow.backends.gpu.products.matmul import factor_type, readable
from braidflow.core.convolution import Convolution, Phase
from braidflow.core.shapes import Shape
from braidflow.core.strides import channels_last_order


def _padded(program: Program, image: Operand, margins: Sequence[tuple[int, int]], is_depthwise: bool) -> Operand:
    """The image, in memory that has so many zeros before and after it in each spatial dimension."""
    order = channels_last_order(image.ndim)
    if not any(map(any, margins)):
        return arranged(program, image, order) if is_depthwise else readable(program, image)
    sizes = [size + sum(margin) for size, margin in zip(image.shape[2:], margins)]
    element = image.dtype if is_depthwise else factor_type(program, image.dtype)
    whole = program.temporary((*image.shape[:2], *sizes), element, order)
    start = sum(before * stride for (before, _), stride in zip(margins, whole.strides[2:]))
    inner = whole.window(image.shape, whole.strides, start)
    copy(program, whole, 0)
    copy(program, inner, image)
    return inner


# A dimension of a contraction is named by a word, or by a word and a spatial dimension. An operand is described by
# the size and stride of those that it moves along.
Dims = dict[str, tuple[int, int]]


def _spatial(name: str, sizes: Sequence[int], strides: Sequence[int]) -> Dims:
    return {f"{name} {dim}": pair for dim, pair in enumerate(zip(sizes, strides))}


def _grouped(operand: Operand, dim: int, groups: int, name: str) -> Dims:
    size, stride = operand.shape[dim] // groups, operand.strides[dim]
    return {"group": (groups, size * stride), name: (size, stride)}


def _image(image: Operand, groups: int, channel: str) -> Dims:
    return {
        "image": (image.shape[0], image.strides[0]),
        **_grouped(image, 1, groups, channel),
        **_spatial("pixel", image.shape[2:], image.strides[2:]),
    }


def _filters(weight: Operand, groups: int) -> Dims:
    return {
        **_grouped(weight, 0, groups, "output"),
        "input": (weight.shape[1], weight.strides[1]),
        **_spatial("tap", weight.shape[2:], weight.strides[2:]),
    }


def _sliding(image: Operand, channel: str, pixels: Shape, taps: Shape, form: Convolution) -> tuple[Operand, Dims]:
    """What each tap reads at each pixel."""
    strides = image.strides[2:]
    corner = image.window(image.shape, image.strides, -sum(pad * by for pad, by in zip(form.padding, strides)))
    return corner, {
        **_image(image, form.groups, channel),
        **_spatial("pixel", pixels, [step * by for step, by in zip(form.stride, strides)]),
        **_spatial("tap", taps, [step * by for step, by in zip(form.dilation, strides)]),
    }


def _contract(
    program: Program,
    left: tuple[Operand, Dims],
    right: tuple[Operand, Dims],
    epilogue: Epilogue,
    result: Callable[[Operand], Dims],
    column: str,
) -> None:
    """Sums over the dimensions that the result lacks. With groups for columns, it uses the direct kernel."""
    sizes = {name: size for name, (size, _) in (left[1] | right[1]).items()}
    # Dimensions are walked as they lie in the left factor.
    names = sorted(sizes, key=lambda name: -abs(left[1][name][1]) if name in left[1] else 0)
    present = result(epilogue.operands[-1])
    kept = [*(name for name in names if name in present and name != column), column]
    summed = [name for name in names if name not in present]

    def placed(operand: Operand, dims: Dims, names: Sequence[str]) -> Operand:
        return operand.window([sizes[name] for name in names], [dims[name][1] if name in dims else 0 for name in names])

    factors = placed(*left, kept + summed), placed(*right, kept + summed)
    epilogue = epilogue.viewed(lambda each: placed(each, result(each), kept))
    (contract_columns if column == "group" else contract)(program, *factors, epilogue)


def _is_depthwise(image: Operand, form: Convolution) -> bool:
    return form.groups > 1 and image.shape[1] == form.groups


def _groups_last(program: Program, operand: Operand, dims: Dims) -> tuple[Operand, Dims]:
    """The operand with its groups next to each other, as the direct kernel needs."""
    if dims["group"][1] == 1:
        return operand, dims
    sizes, strides = zip(*dims.values())
    order = sorted(range(len(dims)), key=lambda dim: [*dims][dim] == "group")
    result = arranged(program, operand.window(sizes, strides), order)
    return result, dict(zip(dims, zip(sizes, result.strides)))


def _convolve(
    program: Program, image: Operand, weight: Operand, epilogue: Epilogue, form: Convolution, read: str, made: str
) -> None:
    """The image has its margins. `read` and `made` name its channels and the result's."""
    windows = _sliding(image, read, epilogue.shape[2:], weight.shape[2:], form)
    result = functools.partial(_image, groups=form.groups, channel=made)
    if _is_depthwise(image, form):
        filters = _groups_last(program, weight, _filters(weight, form.groups))
        return _contract(program, windows, filters, epilogue, result, "group")
    weight = readable(program, weight)
    _contract(program, windows, (weight, _filters(weight, form.groups)), epilogue, result, made)


@product_schedule("convolution")
def _forward(
    program: Program, ending: Ending, input: Operand, weight: Operand, bias: Operand | None, form: Convolution
) -> None:
    with ending(channels_last_order(input.ndim)) as epilogue:
        image = _padded(program, input, [(pad, pad) for pad in form.padding], _is_depthwise(input, form))
        _convolve(program, image, weight, epilogue.biased(bias and bias.along(1, input.ndim)), form, "input", "output")


def _margins(phases: Sequence[Phase], size: int) -> tuple[int, int]:
    reading = [each for each in phases if each.taps]
    lowest = min((each.shifts[-1] for each in reading), default=0)
    return max(-lowest, 0), max([0, *(each.shift + len(each.pixels) - size for each in reading)])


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
    with ending(channels_last_order(grad.ndim)) as epilogue:
        epilogue = epilogue.biased(bias and bias.along(1, grad.ndim))
        phases = form.phases(epilogue.shape[2:], weight.shape[2:])
        image = _padded(program, grad, [*map(_margins, phases, grad.shape[2:])], _is_depthwise(grad, form))
        for phase in itertools.product(*phases):
            pixels, taps, shifts, dilations = zip(*phase)
            own = Convolution((1,) * len(phase), tuple(-shift for shift in shifts), dilations, form.groups)
            part = epilogue.viewed(functools.partial(Operand.sliced, ranges=pixels))
            _convolve(program, image, weight.sliced(taps), part, own, "output", "input")


@product_schedule("convolution_weight_grad")
def _weight_gradient(
    program: Program, ending: Ending, grad: Operand, input: Operand, form: Convolution, size: Shape
) -> None:
    with ending(None) as epilogue:
        is_depthwise = _is_depthwise(input, form)
        image = _padded(program, input, [(pad, pad) for pad in form.padding], is_depthwise)
        windows = _sliding(image, "input", grad.shape[2:], epilogue.shape[2:], form)
        grad = grad if is_depthwise else readable(program, grad)
        right = grad, _image(grad, form.groups, "output")
        right = _groups_last(program, *right) if is_depthwise else right
        result = functools.partial(_filters, groups=form.groups)
        _contract(program, windows, right, epilogue, result, "group" if is_depthwise else "output")
