"""Cross-entropy and negative log-likelihood with class indices, forward and backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from braidflow.backends.common.elementwise import TASK_ELEMENTS, arranged, copy, map_elements
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program, schedule
from braidflow.backends.common.reduction import reduce_elements
from braidflow.backends.cpu.lines import Line, Place, launch_lines, lines
from braidflow.backends.cpu.softmax import log_normalizer, probabilities
from braidflow.core.dtypes import arithmetic_type, dtype, float64, int64
from braidflow.core.shapes import ceil_divide
from braidflow.kernel import Builder, Kernel, Value, kernel
from braidflow.kernel.math import minimum, select
from braidflow.kernel.reducer import Reducer, add_states, float_zeros

_SUM = Reducer(lambda element: [(float64, 0)], add_states)
_RATIO = Reducer(float_zeros(2), add_states, finish=lambda state, count: [state[0] / state[1]])


class _Form(NamedTuple):
    element: dtype
    logits: bool
    weighted: bool
    smoothed: bool


@kernel
def _weigh_labels(builder: Builder, element: dtype, weighted: bool) -> None:
    """Checks each label and finds its weight, which is zero if it is ignored."""
    labels, shares = builder.buffer("labels", int64), builder.buffer("shares", arithmetic_type(element))
    weight = builder.buffer("weight", element) if weighted else None
    count, classes, ignored = (builder.integer(name) for name in ("count", "classes", "ignored"))
    first = builder.task * TASK_ELEMENTS
    for index, mask in builder.vectors(first, minimum(first + TASK_ELEMENTS, count), builder.lanes):
        label = (labels + index).load(builder.lanes, mask)
        counted = label != ignored if mask is None else (label != ignored) & mask
        message = "Target {value} is out of bounds for {bound} classes"
        builder.check(~counted | ((label >= 0) & (label < classes)), IndexError, message, label, classes)
        (shares + index).store(counted if weight is None else weight.gather(label, counted), mask)


class _Frame:
    """What both kernels share. A sample's loss is the sum over classes of -mass * log(probability)."""

    def __init__(self, builder: Builder, form: _Form) -> None:
        self.form = form
        self.source, self.labels = builder.buffer("source", form.element), builder.buffer("labels", int64)
        self.shares = builder.buffer("shares", arithmetic_type(form.element))
        self.ignored = builder.integer("ignored")
        if form.smoothed:
            self.smoothing = builder.real("smoothing").cast(form.element)
            self.weight = builder.buffer("weight", form.element) if form.weighted else None

    def label_mass(self, line: Line) -> Value:
        return line.load(self.shares) * (1 - self.smoothing) if self.form.smoothed else line.load(self.shares)

    def smoothing_mass(self, line: Line, place: Place) -> Value:
        even = self.smoothing / line.length.cast(self.form.element)
        return even if self.weight is None else even * place.look_up(self.weight)


@kernel
def _class_losses(builder: Builder, form: _Form, across: bool) -> None:
    frame, losses = _Frame(builder, form), builder.buffer("losses", arithmetic_type(form.element))

    def compute(line: Line) -> None:
        label = line.load(frame.labels)
        counted = label != frame.ignored
        peak, rest = log_normalizer(line, frame.source) if form.logits else (0, 0)
        loss = frame.label_mass(line) * (rest - (line.pick(frame.source, select(counted, label, 0)) - peak))
        if form.smoothed:
            loss += line.total(
                form.element,
                lambda place: frame.smoothing_mass(line, place) * (rest - (place.load(frame.source) - peak)),
            )
        line.store(losses, select(counted, loss, 0))

    for line in lines(builder, across):
        compute(line)


@kernel
def _class_gradients(builder: Builder, form: _Form, across: bool) -> None:
    frame, result = _Frame(builder, form), builder.buffer("result", form.element)
    scales = builder.buffer("scales", arithmetic_type(form.element))
    for line in lines(builder, across):
        label, scale, own = line.load(frame.labels), line.load(scales), frame.label_mass(line)
        probability = probabilities(line, frame.source, result) if form.logits else None
        whole = own + line.total(form.element, functools.partial(frame.smoothing_mass, line)) if form.smoothed else own
        for place in line.places():
            mass = select(place.steps() == label, own, 0)
            if form.smoothed:
                mass += frame.smoothing_mass(line, place)
            slope = 0 - mass if probability is None else probability(place) * whole - mass
            place.store(result, select(label != frame.ignored, slope * scale, 0))


class _Batch:
    """A call's operands in the physical order of its scores, with the labels checked and weighed."""

    def __init__(self, program: Program, inputs: Sequence[Any], logits: bool) -> None:
        input, target, weight, ignored, smoothing = inputs
        self.program, self.dim = program, min(1, input.ndim - 1)
        self.order = input.order if input.is_dense(input.order) else tuple(range(input.ndim))
        self.source = arranged(program, input, self.order)
        self.form = _Form(input.dtype, logits, weight is not None, smoothing is not None)
        self.sample_shape = target.shape
        self.sample_order = [dim - (dim > self.dim) for dim in self.order if dim != self.dim]
        self.shares = self.per_sample()
        self.arguments = {
            "labels": arranged(program, target, self.sample_order, int64),
            "weight": weight and arranged(program, weight),
            "shares": self.shares,
            "ignored": ignored,
            "smoothing": smoothing,
        }
        program.launch(
            _weigh_labels(input.dtype, weight is not None),
            ceil_divide(target.numel, TASK_ELEMENTS),
            count=target.numel,
            classes=input.shape[self.dim],
            **self.arguments,
        )

    def per_sample(self) -> Operand:
        return self.program.temporary(self.sample_shape, arithmetic_type(self.form.element), self.sample_order)

    def launch(self, generator: Callable[..., Kernel], **arguments: Operand) -> None:
        specialized = functools.partial(generator, self.form)
        launch_lines(
            self.program, specialized, self.source, self.dim, source=self.source, **self.arguments, **arguments
        )


def _forward(logits: bool, program: Program, *arguments: Any) -> None:
    *inputs, reduction = arguments
    batch, result = _Batch(program, inputs, logits), program.output()
    losses = batch.per_sample()
    batch.launch(_class_losses, losses=losses)
    if not batch.source.numel:
        copy(program, losses, 0)
    if reduction == "none":
        copy(program, result, losses)
    elif reduction == "sum":
        reduce_elements(program, _SUM, [result], [losses], range(losses.ndim))
    else:
        reduce_elements(program, _RATIO, [result], [losses, batch.shares], range(losses.ndim))


def _backward(logits: bool, program: Program, incoming: Operand, *arguments: Any) -> None:
    *inputs, reduction = arguments
    batch = _Batch(program, inputs, logits)
    scales = batch.per_sample()
    if reduction == "mean":
        divisor = program.temporary((), float64)
        reduce_elements(program, _SUM, [divisor], [batch.shares], range(scales.ndim))
        map_elements(program, Value.__truediv__, [scales], [incoming, divisor], read_as=[scales.dtype] * 2)
    else:
        copy(program, scales, incoming)
    batch.launch(_class_gradients, scales=scales, result=program.output(0, batch.order))


for _name, _logits in (("cross_entropy", True), ("nll_loss", False)):
    schedule(_name)(functools.partial(_forward, _logits))
    schedule(f"{_name}_backward")(functools.partial(_backward, _logits))
