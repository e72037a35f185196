"""Runs one node on constants, through the lowerings that a predictor uses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from braidflow.core.devices import CPU
from braidflow.core.errors import OutOfMemoryError
from braidflow.lite.optimizing.editing import Editor
from braidflow.onnx import registry
from braidflow.onnx.evaluation import Evaluator
from braidflow.onnx.model import ModelError
from braidflow.onnx.reading import read_model
from braidflow.onnx.structure import described
from braidflow.tensor import Tensor, memory


def computed(editor: Editor, node: Any, given: Mapping[str, np.ndarray] | None = None) -> dict[str, np.ndarray] | None:
    """Its outputs by name. None if it has no lowering, may vary from call to call, or makes no plain tensors."""
    given = given or {}
    names = [*filter(None, node.output)]
    inputs = [
        numpy_helper.from_array(given[name], name) if name in given else editor.constants[name]
        for name in dict.fromkeys(filter(None, node.input))
    ]
    outline = helper.make_graph([node], "constants", [], [*map(helper.make_empty_tensor_value_info, names)], inputs)
    model = helper.make_model(outline, opset_imports=editor.model.opset_import, ir_version=editor.model.ir_version)
    try:
        graph = read_model(model)
    except ModelError:
        return None
    if any(getattr(registry.find(each.op, each.version), "varies", True) for each in graph.nodes):
        return None
    evaluator = Evaluator(CPU)
    scope: dict[str, Any] = dict(evaluator.constants(graph))
    for each in graph.nodes:
        evaluator.run(each, scope)
    results: dict[str, Any] = {name: getattr(scope[name], "tensor", scope[name]) for name in names}
    if not all(isinstance(each, Tensor) for each in results.values()):
        return None
    try:
        return {name: memory.array_view(each) for name, each in results.items()}
    except OutOfMemoryError:
        raise
    except (IndexError, RuntimeError) as error:
        # Kernels report bad indices only now.
        raise ModelError(f"the {described(node)} fails on its constant inputs: {error}") from error
