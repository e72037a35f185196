"""A program is the list of kernel launches that computes one op for one set of layouts."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from braidflow import _native
from braidflow._native import Kind
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.sweeps import Sweep
from braidflow.backends.drivers import driver_of
from braidflow.core import dtypes, settings
from braidflow.core import strides as stride_rules
from braidflow.core.devices import CPU, device
from braidflow.core.dtypes import dtype
from braidflow.core.meta import Layout, TensorMeta
from braidflow.kernel import Kernel
from braidflow.kernel.targets.processor import overflows_caches

Schedule = Callable[..., Any]
S = TypeVar("S", bound=Schedule)

# The CPU's, and those of the accelerators.
SCHEDULES: dict[str, Schedule] = {}
GPU_SCHEDULES: dict[str, Schedule] = {}

# Up to this much work, running on the caller's thread beats waking the worker.
_TINY_WORK = 1 << 14
_NUMBER_KINDS = {dtypes.bool: Kind.BOOL, dtypes.int64: Kind.INTEGER, dtypes.float64: Kind.FLOAT}


def _claim(tables: Sequence[dict[str, Schedule]], name: str) -> Callable[[S], S]:
    """Claims an op with `function(program, *inputs, *attributes)`, which may decline by returning NotImplemented."""

    def register(function: S) -> S:
        for table in tables:
            table[name] = function
        return function

    return register


schedule = functools.partial(_claim, [SCHEDULES])
gpu_schedule = functools.partial(_claim, [GPU_SCHEDULES])
portable = functools.partial(_claim, [SCHEDULES, GPU_SCHEDULES])


def schedules_for(place: device) -> Mapping[str, Schedule]:
    return driver_of(place).schedules if place.is_accelerator else SCHEDULES


def device_of(described: Iterable[Any]) -> device:
    """Where the first of these layouts that is on an accelerator lies; otherwise the CPU."""
    return next(
        (each.meta.device for each in described if type(each) is Layout and each.meta.device.is_accelerator), CPU
    )


def new_plan(
    place: device, name: str, inputs: Any, outputs: Any, temporaries: Any, launches: Any, *described: Any
) -> Any:
    """What runs these launches on the device."""
    if place.is_accelerator:
        return driver_of(place).plan(name, inputs, outputs, temporaries, launches, described[1:])
    steps = [(kernel.address, *fields, kernel.failures) for kernel, *fields in launches]
    return _native.Plan(name, inputs, outputs, temporaries, steps, *described)


class Launch(NamedTuple):
    kernel: Kernel
    tasks: int
    scratch: int
    words: list[int]
    # (word, slot): the slot's address, or a number's bits, is added to the word when the program runs.
    patches: list[tuple[int, int]]


class Program:
    """Slots are numbered inputs first, then outputs, then temporaries."""

    def __init__(
        self,
        name: str,
        inputs: Sequence[Layout | TensorMeta | None],
        outputs: Sequence[Layout],
        updated: Sequence[int] = (),
        destination: Layout | None = None,
    ) -> None:
        """Numbers come as metas. With a `destination`, the only output goes there and becomes the last input."""
        self.name = name
        self.metas = [layout.meta for layout in outputs]
        self.input_layouts = [*inputs] if destination is None else [*inputs, destination]
        self.output_layouts = [*outputs] if destination is None else []
        self.inputs = [_operand(slot, each) for slot, each in enumerate(inputs)]
        self.temporaries: list[int] = []
        self.launches: list[Launch] = []
        self._destination = _operand(len(inputs), destination)
        self._kinds = dict.fromkeys(updated, Kind.UPDATE)
        if destination is not None:
            self._kinds[len(inputs)] = Kind.OVERWRITE
        layouts = [each for each in (*self.input_layouts, *outputs) if isinstance(each, Layout)]
        self.device = device_of(layouts)
        # Roughly the cycles that the program takes; a schedule with heavy arithmetic adds to it.
        self.work = sum(layout.meta.numel for layout in layouts)
        # For the profiler: see `runtime.ranges.Range`.
        self.operations = 0
        # Describes the last launch. A graph's programs are never asked.
        self.sweep: Callable[[], Sweep] | None = None

    def output(self, index: int = 0, order: Sequence[int] | None = None) -> Operand:
        """An output, dense in the given physical order of dimensions; by default in its logical order."""
        if self._destination is not None:
            return self._destination
        layout = self.output_layouts[index]
        if order is not None:
            layout = Layout(layout.meta, layout.strides, stride_rules.dense(layout.meta.shape, order))
            self.output_layouts[index] = layout
        return Operand(len(self.inputs) + index, layout.meta.dtype, tuple(layout.meta.shape), layout.physical)

    def written(self) -> list[Operand]:
        """The outputs, and the inputs that are changed in place."""
        changed = [_operand(slot, self.input_layouts[slot]) for slot in self._kinds]
        return [*filter(None, changed), *map(self.output, range(len(self.output_layouts)))]

    def temporary(self, shape: Sequence[int], element: dtype, order: Sequence[int] | None = None) -> Operand:
        slot = len(self.input_layouts) + len(self.output_layouts) + len(self.temporaries)
        self.temporaries.append(math.prod(shape) * element.itemsize)
        return Operand(slot, element, tuple(shape), stride_rules.dense(shape, order))

    def enlarge(self, temporary: Operand, count: int) -> None:
        """For a temporary whose count of elements is known only after its first use."""
        index = temporary.slot - len(self.input_layouts) - len(self.output_layouts)
        self.temporaries[index] = count * temporary.dtype.itemsize

    def launch(self, kernel: Kernel, tasks: int, /, scratch: int = 0, **arguments: Any) -> None:
        """Runs tasks 0 to `tasks` - 1 in any order, after all earlier launches. `scratch` is in bytes a thread."""
        values: list[Any] = []
        tables = []
        for name, kind, count in kernel.parameters:
            value = arguments[name]
            if kind == "table":
                tables.append((len(values), value))
                values.append(0)
            elif count is None:
                values.append(float(value) if kind == "float" and not isinstance(value, Operand) else value)
            elif len(value) == count:
                values += value
            else:
                raise ValueError(f"{kernel.symbol}: {name} takes {count} values, not {len(value)}")
        for position, table in tables:
            values[position] = len(values)
            values += table
        patches = [(word, value.slot) for word, value in enumerate(values) if isinstance(value, Operand)]
        if tasks:
            self.sweep = None
            self.launches.append(Launch(kernel, tasks, scratch, [as_word(value) for value in values], patches))

    @property
    def touched_bytes(self) -> int:
        touched = [each for each in (*self.input_layouts, *self.output_layouts) if isinstance(each, Layout)]
        return sum(min(each.span, each.meta.numel) * each.meta.dtype.itemsize for each in touched)

    def streams(self, result: Operand) -> bool:
        """Whether a result is better written past the caches: it is large, and would leave them before it is read."""
        # A result that is small beside its inputs gains little, and its reader may still find it there.
        size = min(self.touched_bytes, 3 * result.numel * result.dtype.itemsize)
        # Outside a graph, a result tends to get the block that was freed last, which the caches still hold.
        return self.device is CPU and overflows_caches(size if self.name == "fused" else size // 2)

    def summary(self) -> tuple[Any, ...]:
        """For odb and the profiler: the input and output shapes, the operations, and the bytes."""
        read = [each.meta for each in self.input_layouts[: len(self.inputs)] if isinstance(each, Layout)]
        return [meta.shape for meta in read], [meta.shape for meta in self.metas], self.operations, self.touched_bytes

    def compile(self) -> Callable[[tuple[Any, ...]], Any]:
        inputs = [native_input(each, self._kinds.get(slot, Kind.READ)) for slot, each in enumerate(self.input_layouts)]
        outputs = [(layout, layout.span * layout.meta.dtype.itemsize) for layout in self.output_layouts]
        tiny = self.work <= _TINY_WORK
        plan = new_plan(self.device, self.name, inputs, outputs, self.temporaries, self.launches, tiny, *self.summary())
        if self.sweep is not None and settings.EAGER_FUSION.get() is not False:
            plan.end_in_sweep(*self.sweep())
        return plan.run


def native_input(described: Layout | TensorMeta | None, kind: Kind) -> tuple[Kind, object, int, int]:
    """How a native plan takes an input. `kind` applies if it is a tensor."""
    if isinstance(described, Layout):
        itemsize = described.meta.dtype.itemsize
        return kind, described, itemsize, described.span * itemsize
    return Kind.ABSENT if described is None else _NUMBER_KINDS[described.dtype], (), 0, 0


def _operand(slot: int, described: Layout | TensorMeta | None) -> Operand | None:
    if isinstance(described, Layout):
        return Operand(slot, described.meta.dtype, tuple(described.meta.shape), described.physical)
    return None if described is None else Operand(slot, described.dtype, (), (), is_number=True)


def as_word(value: Operand | float) -> int:
    if isinstance(value, Operand):
        return value.offset * value.dtype.itemsize
    return struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else int(value)
