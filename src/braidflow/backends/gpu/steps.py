"""One launch of an accelerator's plan: a kernel of ours, or a call of a vendor's library."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from braidflow.backends.common.operand import Operand
from braidflow.backends.common.program import Program
from braidflow.core.shapes import round_up
from braidflow.kernel.ir import Parameter

if TYPE_CHECKING:
    from braidflow.backends.gpu.driver import Driver

# What cuDNN and cuBLAS may assume of an address.
LIBRARY_ALIGNMENT = 16


class Operands(NamedTuple):
    """One call's. A tensor is a buffer and a byte offset; a number has no buffer."""

    buffers: list[Any]
    addends: list[Any]


class LibraryCall:
    """Stands in for a kernel. `run` gets each tensor as (buffer, byte offset), and each number, by name."""

    failures: Sequence[tuple[str, str]] = ()
    checks_data = False

    def __init__(
        self, symbol: str, run: Callable[..., None], operands: Mapping[str, Any], written: Sequence[str]
    ) -> None:
        self.symbol, self.run, self.written = symbol, run, written
        tensors = {name: each for name, each in operands.items() if isinstance(each, Operand) and not each.is_number}
        self.parameters = [Parameter(name, "buffer" if name in tensors else "float", None) for name in operands]
        self.given = {word: each.kind for word, each in enumerate(self.parameters)}
        self.spans = {name: each.span * each.dtype.itemsize for name, each in tensors.items()}


def call_library(
    program: Program, name: str, run: Callable[..., None], written: Sequence[str], **operands: Any
) -> None:
    """Adds a step. The operands are numbers, and tensors with no negative stride; `written` names the results."""
    program.launch(LibraryCall(name, run, operands, written), 1, **operands)  # type: ignore[arg-type]


def _real(word: int) -> float:
    return struct.unpack("d", struct.pack("q", word))[0]


class Step:
    def __init__(self, driver: Driver, kernel: Any, tasks: int, scratch: int, words: Any, patches: Any) -> None:
        slots = dict(patches)
        assert slots.keys() <= kernel.given.keys(), f"{kernel.symbol} takes an address in a table"
        self.driver, self.kernel, self.tasks, self.scratch = driver, kernel, tasks, round_up(scratch, 64)
        # The words that change with each call, and for each the operand that is added to it, if any.
        self._given = [
            (_real(words[word]) if kind == "float" else words[word], slots.get(word))
            for word, kind in kernel.given.items()
        ]
        self._buffers = [slots.get(word) for word, kind in kernel.given.items() if kind == "buffer"]
        self.numbers = [slots[word] for word, kind in kernel.given.items() if kind != "buffer" and word in slots]
        self.failures: Sequence[tuple[str, str]] = kernel.failures

    def given(self, operands: Operands) -> list[Any]:
        # A float's word is zero until its number is added, and must keep the sign of a negative zero.
        addends = operands.addends
        return [word if slot is None else word + addends[slot] if word else addends[slot] for word, slot in self._given]

    def buffers(self, operands: Operands) -> list[Any]:
        return [None if slot is None else operands.buffers[slot] for slot in self._buffers]


class KernelStep(Step):
    def __init__(self, driver: Driver, kernel: Any, tasks: int, scratch: int, words: Any, patches: Any) -> None:
        super().__init__(driver, kernel, tasks, scratch, words, patches)
        real = "d" if driver.target.has_float64 else "f4x"
        self.packing = struct.Struct(
            "=qq" + ("".join(real if kind == "float" else "q" for kind in kernel.given.values()) or "8x")
        )
        self._words, self._compiled = driver.constant_buffer(np.array(words or [0], np.int64)), driver.compiled(kernel)

    def packed(self, operands: Operands) -> bytes:
        return self.packing.pack(self.tasks, self.scratch, *self.given(operands))

    def enqueue(
        self, operands: Operands, allocate: Callable[[int], Any], report: Any, table: Any = None, at: int = 0
    ) -> None:
        """With a table, the kernel finds what `packed` gives at that byte of it."""
        scratch, packed = allocate(self.scratch * self.tasks) if self.scratch else None, self.packed(operands)
        if self.kernel.spills:
            first = [allocate(len(packed))]
            self.driver.write(first[0], np.frombuffer(packed, np.uint8))
        else:
            first = [packed, table, np.int64(at)]
        self.driver.launch(self._compiled, self.tasks, [*first, self._words, scratch, report, *self.buffers(operands)])


class LibraryStep(Step):
    def enqueue(self, operands: Operands, allocate: Callable[[int], Any], *_: Any) -> None:
        """A tensor that starts at an odd place goes through a buffer of its own."""
        call, buffers, arguments, moved = self.kernel, iter(self.buffers(operands)), {}, []
        for (name, kind, _), value in zip(call.parameters, self.given(operands)):
            arguments[name] = place = (next(buffers), value) if kind == "buffer" else value
            if kind == "buffer" and call.spans[name] and self.driver.misalignment(*place) % LIBRARY_ALIGNMENT:
                arguments[name] = allocate(call.spans[name]), 0
                self.driver.copy(arguments[name], place, call.spans[name])
                moved += [(place, arguments[name], call.spans[name])] * (name in call.written)
        call.run(**arguments)
        for move in moved:
            self.driver.copy(*move)


def make_step(driver: Driver, kernel: Any, *fields: Any) -> KernelStep | LibraryStep:
    return (LibraryStep if isinstance(kernel, LibraryCall) else KernelStep)(driver, kernel, *fields)
