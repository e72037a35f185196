"""`nn.Graph`, which compiles a model's inference or its whole training step."""

from braidflow.nn.graph.config import GraphConfig
from braidflow.nn.graph.graph import Graph
from braidflow.nn.modules.graph_module import GraphModule
from braidflow.runtime import tracebacks as _tracebacks

__all__ = ["Graph", "GraphConfig", "GraphModule"]

_tracebacks.guard(globals())
