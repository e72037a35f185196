"""A module's options for graphs."""

from __future__ import annotations

from typing import Any

from braidflow.core import placement as placements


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

    @property
    def stage_id(self) -> int | None:
        return vars(self._module).get("_stage_id")

    def set_stage(self, stage_id: int | None = None, placement: placements.placement | None = None) -> None:
        """Puts the module in a pipeline's stage: a graph moves the global tensors that it is given to `placement`.

        The number only names the stage, as the order of the stages follows from the data.
        """
        if stage_id is not None and (isinstance(stage_id, bool) or not hasattr(stage_id, "__index__")):
            raise TypeError(f"set_stage: stage_id must be an integer, but got {stage_id!r}")
        if stage_id is not None and stage_id < 0:
            raise ValueError(f"set_stage: stage_id must be at least 0, but got {stage_id}")
        if placement is not None and not isinstance(placement, placements.placement):
            raise TypeError(f"set_stage: placement must be a braidflow.placement, but got {placement!r}")
        vars(self._module).update(_stage_id=stage_id, _stage_placement=placement)
