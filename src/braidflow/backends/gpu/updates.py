"""The fused update, as one elementwise launch for each parameter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from braidflow.backends.common.elementwise import map_elements
from braidflow.backends.common.program import Program, gpu_schedule
from braidflow.backends.common.updates import update_rows
from braidflow.kernel import Value


def _updated(*arguments: Any) -> Sequence[Value]:
    *values, rule, constants = arguments
    return rule(*values, *constants)


@gpu_schedule("fused_update")
def _fused_update(program: Program, *arguments: Any) -> None:
    *inputs, rule, constants, width, count = arguments
    for parameter, gradient, *states in update_rows(inputs, width, count):
        read = [parameter, gradient, *states, *inputs[width * count :]]
        map_elements(program, _updated, [parameter, *states], read, (rule, constants), [parameter.dtype] * len(read))
