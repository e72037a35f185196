"""Describes one operation to cuDNN, builds its execution plan, and makes that a step of a program."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from braidflow.backends import cudnn as switches
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.backends.cuda.cudnn_loader import load_cudnn
from braidflow.backends.drivers import driver_of
from braidflow.backends.gpu.steps import call_library
from braidflow.core import dtypes, strides
from braidflow.core.dtypes import dtype
from braidflow.core.shapes import Shape, round_up

_TYPE_NAMES = {dtypes.float16: "HALF", dtypes.bfloat16: "BFLOAT16", dtypes.float32: "FLOAT"}
# Most engines index in 32 bits.
_MOST_ELEMENTS = (1 << 31) - 1
_WORKSPACE_ALIGNMENT = 256
# A workspace may take one part in so many of the device's memory.
_WORKSPACE_SHARE = 8
# Neither a handle nor an execution plan may be used by two threads at once.
_lock = threading.RLock()


class Port(NamedTuple):
    """How cuDNN sees a tensor. A number is read from the host at each call."""

    dtype: dtype
    shape: Shape
    strides: Shape
    is_number: bool = False

    @classmethod
    def dense(cls, element: dtypes.dtype, shape: Sequence[int], order: Sequence[int] | None = None) -> Port:
        return cls(element, tuple(shape), strides.dense(shape, order))


NUMBER = Port(dtypes.float32, (1, 1, 1, 1), (1, 1, 1, 1), is_number=True)


class Operation(NamedTuple):
    name: str
    # Takes the front end's graph, the attributes, and its input tensors by name. It gives the outputs, in order.
    add: Callable[..., Sequence[Any]]
    # The front end asks the GPU what it is before it validates some operations.
    validation_needs_gpu: bool = False


class Problem(NamedTuple):
    operation: Operation
    attributes: tuple[Hashable, ...]
    inputs: tuple[tuple[str, Port], ...]
    outputs: tuple[tuple[str, Port], ...]

    @property
    def ports(self) -> dict[str, Port]:
        return dict(self.inputs + self.outputs)


def describe(problem: Problem, handle: int | None = None) -> Any:
    """The front end's graph. A tensor's identifier is its place among the ports, counted from 1."""
    cudnn = load_cudnn()
    types = {element: getattr(cudnn.data_type, name) for element, name in _TYPE_NAMES.items()}
    graph = cudnn.pygraph(
        name=problem.operation.name,
        io_data_type=types[problem.inputs[0][1].dtype],
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
        handle=handle,
    )
    inputs = {
        name: graph.tensor(port.shape, port.strides, types[port.dtype], is_pass_by_value=port.is_number, name=name)
        for name, port in problem.inputs
    }
    outputs = problem.operation.add(graph, *problem.attributes, **inputs)
    for tensor, (_, port) in zip(outputs, problem.outputs, strict=True):
        tensor.set_output(True).set_dim(port.shape).set_stride(port.strides).set_data_type(types[port.dtype])
    for identifier, tensor in enumerate([*inputs.values(), *outputs], 1):
        tensor.set_uid(identifier)
    return graph


class Call:
    """A problem that cuDNN has accepted."""

    def __init__(self, driver: Any, problem: Problem, graph: Any, workspace_bytes: int) -> None:
        self.driver, self.problem, self.graph, self.workspace_bytes = driver, problem, graph, workspace_bytes
        self._ports = [(number, name, port.is_number) for number, (name, port) in enumerate(problem.ports.items(), 1)]

    def launch(self, program: Program, **operands: Operand) -> None:
        """Each operand's memory must be laid out as its port says."""
        if self.workspace_bytes:
            operands["workspace"] = program.temporary((self.workspace_bytes + _WORKSPACE_ALIGNMENT,), dtypes.uint8)
        written = [name for name, _ in self.problem.outputs]
        call_library(program, f"cudnn_{self.problem.operation.name}", self.run, written, **operands)

    def run(self, workspace: Any = None, **operands: Any) -> None:
        addresses, numbers = {}, []
        for identifier, name, is_number in self._ports:
            if is_number:
                numbers.append(np.array(operands[name], np.float32))
                addresses[identifier] = numbers[-1].ctypes.data
            else:
                buffer, offset = operands[name]
                addresses[identifier] = buffer.address + offset
        start = 0 if workspace is None else round_up(workspace[0].address + workspace[1], _WORKSPACE_ALIGNMENT)
        stream = self.driver.stream
        with _lock:
            handle = _handles(self.driver)[stream is not self.driver.queue]
            load_cudnn().set_stream(handle=handle, stream=stream.ptr)
            self.graph.execute(addresses, start, handle=handle)


@functools.cache
def _handles(driver: Any) -> tuple[int, int]:
    """For the queue, and for recordings, which would draw in other threads' work through a handle's own streams."""
    return load_cudnn().create_handle(), load_cudnn().create_handle()


def _build(driver: Any, problem: Problem, barred: Sequence[str], modes: Sequence[str]) -> Call:
    """All of planning that needs the GPU."""
    cudnn = load_cudnn()
    driver.activate()
    with _lock:
        graph = describe(problem, _handles(driver)[0])
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([getattr(cudnn.heur_mode, mode) for mode in modes])
        graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in barred])
        graph.deselect_workspace_greater_than(driver.limit // _WORKSPACE_SHARE)
        graph.check_support()
        graph.build_plans()
        return Call(driver, problem, graph, graph.get_workspace_size())


@functools.lru_cache(maxsize=1024)
def _planned(driver: Any, problem: Problem, barred: tuple[str, ...], modes: tuple[str, ...]) -> Call | None:
    try:
        if driver.runs_libraries:
            return _build(driver, problem, barred, modes)
        graph = describe(problem)
        if not problem.operation.validation_needs_gpu:
            graph.validate()
        return Call(driver, problem, graph, 0)
    except load_cudnn().cudnnGraphNotSupportedError:
        return None
    except RuntimeError as error:
        # The library's own refusals arrive as plain errors, like those of a broken installation.
        if "NOT_SUPPORTED" not in str(error):
            warnings.warn(f"{problem.operation.name} runs without cuDNN, which failed: {error}", RuntimeWarning, 2)
        return None


def barred_notes(element: dtype) -> tuple[str, ...]:
    """The kinds of engine that the switches rule out. On float32, tensor cores mean TF32."""
    rules = {
        "DOWN_CONVERT_INPUTS": True,
        "NONDETERMINISTIC": switches.deterministic or switches.all_deterministic,
        "TENSOR_CORE": element is dtypes.float32 and not switches.allow_tf32,
    }
    return tuple(note for note, is_barred in rules.items() if is_barred)


def plan(
    program: Program, operation: Operation, inputs: Mapping[str, Port], outputs: Mapping[str, Port], *attributes: Any
) -> Call | None:
    """None if cuDNN is off, missing, or has no engine. The program is not touched. The first input gives the type."""
    problem = Problem(operation, attributes, tuple(inputs.items()), tuple(outputs.items()))
    if not switches.enabled or not all(map(_is_supported, problem.ports.values())) or load_cudnn() is None:
        return None
    # Mode B takes longer to choose, and chooses better.
    modes = ("B", "A", "FALLBACK") if switches.benchmark else ("A", "FALLBACK")
    return _planned(driver_of(program.device), problem, barred_notes(problem.inputs[0][1].dtype), modes)


def _is_supported(port: Port) -> bool:
    return port.dtype in _TYPE_NAMES and 0 < strides.span(port.shape, port.strides) <= _MOST_ELEMENTS
