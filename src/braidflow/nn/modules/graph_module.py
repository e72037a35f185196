"""A module's options for graphs."""

from __future__ import annotations

from typing import Any


class GraphModule:
    """What `module.to(GraphModule)` gives. The options stay with the module, and have no effect on eager calls."""

    __slots__ = ("_module",)

    def __init__(self, module: Any) -> None:
        self._module = module

    @property
    def activation_checkpointing(self) -> bool:
        """Whether the backward pass computes the module's working values again, so that they need not be kept."""
        return vars(self._module).get("_recomputed", False)

    @activation_checkpointing.setter
    def activation_checkpointing(self, value: bool) -> None:
        if not isinstance(value, bool):
            raise TypeError(f"activation_checkpointing must be True or False, not {value!r}")
        vars(self._module)["_recomputed"] = value
