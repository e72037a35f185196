"""The kernel IR: typed instructions in nested blocks."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from braidflow.kernel.values import Node


class Instruction(NamedTuple):
    opcode: str
    result: Node | None
    operands: tuple[Any, ...]
    detail: Any = None
    body: list[Instruction] | None = None


class Parameter(NamedTuple):
    """`length` 64-bit argument words under one name; a length of None is a single value and not a sequence."""

    name: str
    kind: Literal["integer", "float", "buffer", "table"]
    length: int | None


@dataclass
class Function:
    name: str
    parameters: list[Parameter] = field(default_factory=list)
    body: list[Instruction] = field(default_factory=list)
    # The exception's name and its message, with {value} and {bound}, for a failed check.
    failure: tuple[str, str] = ("", "")
