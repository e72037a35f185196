"""A loaded model. A call runs on its caller's thread, past the VM, so any number run at once."""

from __future__ import annotations

import contextvars
import copy
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from braidflow._native import swap_own_threads
from braidflow.backends import drivers
from braidflow.core import devices, dtypes
from braidflow.core.devices import CPU
from braidflow.core.settings import MOST_THREADS
from braidflow.lite import arrays
from braidflow.onnx.model import Port
from braidflow.onnx.session import Session
from braidflow.runtime.threads import get_num_threads
from braidflow.tensor.state import state

if TYPE_CHECKING:
    from braidflow.onnx.files import Source

T = TypeVar("T")


def _checked_threads(threads: int | None, default: int) -> int:
    if threads is not None and not 1 <= operator.index(threads) <= MOST_THREADS:
        raise ValueError(f"threads must be None or from 1 to {MOST_THREADS}, but is {threads}")
    return default if threads is None else operator.index(threads)


def _checked_precision(precision: Any, place: devices.device) -> dtypes.dtype:
    name = precision.name if isinstance(precision, dtypes.dtype) else precision
    if name not in ("float32", "float16"):
        raise ValueError(f"precision must be 'float32' or 'float16', but is {precision!r}")
    if name == "float16" and place is CPU:
        accelerators = devices.alternatives(devices.ACCELERATORS)
        raise ValueError(f"precision='float16' needs device={accelerators}; on the CPU, use 'float32' or int8")
    return dtypes.BY_NAME[name]


def _tuned(place: devices.device, function: Callable[..., T], *arguments: Any) -> T:
    if place is CPU:
        from braidflow.backends.cpu.tuning import tuning
    else:
        from braidflow.backends.gpu.tuning import tuning

    with tuning():
        return function(*arguments)


class Predictor:
    """An ONNX model, from a path, bytes or an `onnx.ModelProto`. Any thread may create, call, close or drop it.

    `threads` is how many work on one call, its caller included; by default, `get_num_threads()` as it is now. On a
    device, `precision="float16"` stores float32 tensors in half the space. Except on CUDA, `tune` times
    products' tilings.
    """

    def __init__(
        self,
        path: Source,
        device: str | devices.device = "cpu",
        threads: int | None = None,
        *,
        precision: str | dtypes.dtype = "float32",
        tune: bool = False,
    ) -> None:
        self._device = devices.resolve(device)
        if self._device is not CPU and not self._device.is_accelerator:
            known = devices.alternatives(["cpu", *devices.ACCELERATORS])
            raise ValueError(f"a predictor's device must be {known}, but is {device!r}")
        self._threads = _checked_threads(threads, get_num_threads())
        self._precision, self._tune = _checked_precision(precision, self._device), bool(tune)
        self._cpu_ops: set[str] = set()
        self._session: Session | None = self._isolated(self._load, path)

    def _load(self, path: Source) -> Session:
        # Only this needs the onnx package.
        from braidflow.onnx.reading import read_model

        drivers.require(self._device)
        graph = read_model(path)
        self._inputs, self._defaults, self._outputs = tuple(graph.inputs), tuple(graph.defaults), tuple(graph.outputs)
        is_narrow = self._precision is dtypes.float16
        self._widens = [is_narrow and port.dtype is not dtypes.float16 for port in graph.outputs]
        session = Session(graph, self._device, self._precision)
        session.prepare()
        return session

    def _isolated(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls it under this predictor's settings, and none of the thread's."""
        own, places = vars(state), devices.defaults.stack
        outer, depth, outer_threads = own.copy(), len(places), swap_own_threads(self._threads)
        try:
            own.clear()
            own["cpu_ops"] = self._cpu_ops
            places.append(CPU)
            # An empty context has none of the caller's variables, such as NumPy's error state.
            context = contextvars.Context()
            if self._tune:
                return context.run(_tuned, self._device, function, *arguments)
            return context.run(function, *arguments)
        finally:
            del places[depth:]
            own.clear()
            own.update(outer)
            swap_own_threads(outer_threads)

    def _open_session(self) -> Session:
        if (session := self._session) is None:
            raise RuntimeError("this predictor is closed; create another, or clone() one before closing it")
        return session

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """From NumPy arrays by name to new arrays, in the order of `output_names`.

        A sequence is a list of arrays, and an absent optional value is None.
        """
        return self._isolated(self._run, self._open_session(), inputs)

    def _run(self, session: Session, inputs: Mapping[str, Any]) -> list[Any]:
        outputs = session.run(arrays.tensors_for(inputs, self._inputs, self._defaults))
        return list(map(arrays.array_from, outputs, self._widens))

    def clone(self, threads: int | None = None) -> Predictor:
        """Another predictor with the same weights and plans, which is closed on its own."""
        made = copy.copy(self)
        made._open_session()
        made._threads = _checked_threads(threads, self._threads)
        return made

    def close(self) -> None:
        """Its memory is freed once its running calls have ended and its clones are closed or dropped."""
        self._session = None

    def __enter__(self) -> Predictor:
        self._open_session()
        return self

    def __exit__(self, *error: Any) -> None:
        self.close()

    @property
    def inputs(self) -> list[Port]:
        """Each has a `name`, a `dtype` and a `shape`, in which a symbolic size is a string and an unnamed one None."""
        return list(self._inputs)

    @property
    def outputs(self) -> list[Port]:
        return list(self._outputs)

    def get_input_names(self) -> list[str]:
        return [port.name for port in self._inputs]

    def get_output_names(self) -> list[str]:
        return [port.name for port in self._outputs]

    @property
    def input_names(self) -> list[str]:
        return self.get_input_names()

    @property
    def output_names(self) -> list[str]:
        return self.get_output_names()

    @property
    def device(self) -> devices.device:
        return self._device

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def precision(self) -> str:
        return self._precision.name

    @property
    def cpu_ops(self) -> list[str]:
        """The ops that calls so far have moved to the CPU, since the device has no kernel for them."""
        return sorted(self._cpu_ops.copy())

    def __repr__(self) -> str:
        sides = " -> ".join(f"({', '.join(map(str, ports))})" for ports in (self._inputs, self._outputs))
        return f"<{'closed ' * (self._session is None)}Predictor on {self._device}: {sides}>"
