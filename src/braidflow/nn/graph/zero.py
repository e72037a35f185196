"""ZeRO: data-parallel ranks share out what each would otherwise hold a copy of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from braidflow.nn.graph.setup import Setup
from braidflow.ops.global_tensors import moved
from braidflow.optim import Optimizer
from braidflow.optim.fused import FusedOptimizer
from braidflow.sharding.zero import data_axis, scattered
from braidflow.tensor import Tensor
from braidflow.tensor.grad_mode import no_grad


@no_grad()
def prepare(setup: Setup, inputs: Sequence[Tensor]) -> int | None:
    """Before a trace. It returns the data-parallel axis, if ZeRO is on, and at stage 3 splits the parameters."""
    if not setup.config.zero_stage:
        return None
    if not setup.optimizers:
        raise RuntimeError(f"{setup.name}: ZeRO splits what optimizers hold, but there is none; call add_optimizer()")
    groups = [group for optimizer in setup.optimizers for group in optimizer.param_groups]
    parameters = [each for group in groups for each in group["params"] if each.is_global]
    if not parameters:
        raise RuntimeError(
            f"{setup.name}: ZeRO needs global parameters, but the optimizers have only local ones; "
            "call model.to_global(placement, sbp.broadcast) first"
        )
    axis = data_axis([each._layout.meta for each in inputs])
    for parameter in parameters if setup.config.zero_stage == 3 else ():
        where = scattered(parameter._layout.meta, axis)
        if where is not parameter._layout.meta.device:
            parameter.data = moved(parameter, where)
            vars(parameter)["_gathered_axis"] = axis
    return axis


@no_grad()
def split_state(optimizer: Optimizer, parameters: Sequence[Tensor], axis: int) -> None:
    """Before each step, as state may have been loaded or made since the last."""
    if isinstance(optimizer, FusedOptimizer):
        optimizer._state_axis = axis
        return
    for parameter in parameters:
        where = scattered(parameter._layout.meta, axis)
        state: dict[str, Any] = optimizer.state.get(parameter, {}) if parameter.is_global else {}
        for name, value in state.items():
            if isinstance(value, Tensor) and value.is_global and value.shape == parameter.shape:
                state[name] = moved(value, where)
