"""ONNX's back-end interface: `prepare(model, device).run(inputs)`. The module itself is the back end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

try:
    import onnx
    from onnx.backend import base
except ImportError as error:
    raise ImportError("ONNX's back-end interface needs the onnx package: pip install 'braidflow[onnx]'") from error

from braidflow.backends.drivers import BACKENDS
from braidflow.lite.predictor import Predictor


class Prepared(base.BackendRep):
    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self._outputs = base.namedtupledict("Outputs", predictor.output_names)

    def run(self, inputs: Any) -> tuple[Any, ...]:
        """The inputs go by name or in order. The outputs can be indexed by either."""
        if not isinstance(inputs, Mapping):
            names, inputs = self.predictor.input_names, [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(inputs) != len(names):
                raise ValueError(f"the model takes {len(names)} inputs, {names}, but got {len(inputs)}")
            inputs = dict(zip(names, inputs))
        return self._outputs(*self.predictor.run(inputs))


def supports_device(device: str) -> bool:
    kind = device.lower().partition(":")[0]
    return kind == "cpu" or (kind in BACKENDS and BACKENDS[kind].is_available())


def prepare(model: Any, device: str = "CPU", **settings: Any) -> Prepared:
    """`settings` are the other arguments of `Predictor`."""
    return Prepared(Predictor(model, device.lower(), **settings))


def run_model(model: Any, inputs: Any, device: str = "CPU", **settings: Any) -> tuple[Any, ...]:
    return prepare(model, device, **settings).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: str = "CPU",
    outputs_info: Any = None,
    opset_version: int | None = None,
    **settings: Any,
) -> tuple[Any, ...]:
    """`outputs_info` is not needed: the outputs' types and shapes follow from the inputs."""
    if not isinstance(inputs, Mapping):
        inputs = dict(zip(filter(None, node.input), inputs, strict=True))
    sides = [
        [onnx.helper.make_empty_tensor_value_info(name) for name in names if name] for names in (inputs, node.output)
    ]
    opset = onnx.helper.make_opsetid(
        node.domain, opset_version or (1 if node.domain else onnx.defs.onnx_opset_version())
    )
    model = onnx.helper.make_model(onnx.helper.make_graph([node], node.op_type, *sides), opset_imports=[opset])
    return run_model(model, inputs, device, **settings)
