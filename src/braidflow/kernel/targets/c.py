"""Writes kernel IR as C, for a device's driver to compile. A task is a work-item.

Values are scalars, but for plain arithmetic on the vectors that a back end's own schedules ask for.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.kernel.ir import Function, Instruction
from braidflow.kernel.targets.processor import Target
from braidflow.kernel.values import Node

ENTRY = "run"
# What OpenCL promises for a kernel's arguments. Four pointers come before the buffers.
_ARGUMENT_BYTES = 1024
_MOST_BUFFERS = _ARGUMENT_BYTES // 8 - 4

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "quotient": "/", "remainder": "%"}
_OPERATORS |= {"and": "&", "or": "|", "xor": "^", "shift_left": "<<", "shift_right": ">>"}
_OPERATORS |= {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
# C leaves their signed overflow undefined, so they run on unsigned types.
_WRAPPING = ("add", "subtract", "multiply", "shift_left")
_FUNCTIONS = {"fmuladd": "fma", "nearbyint": "rint"}
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}

_PRELUDE = """\
static inline float from_bfloat16(ushort bits) { return as_float((uint)bits << 16); }
static inline ushort to_bfloat16(float value) {
  uint bits = as_uint(value);
  return isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
static inline float round_float16(float value) {
  ushort bits;
  vstore_half_rte(value, 0, (half*)&bits);
  return vload_half(0, (half*)&bits);
}
"""


class _Writer:
    """Each `_opcode` method writes an instruction and returns the text that stands for its result."""

    def __init__(self, function: Function, target: Target) -> None:
        assert target.dialect is not None
        self.target, self.dialect = target, target.dialect
        self.lines: list[str] = []
        self.declarations: list[str] = []
        self.names: dict[int, str] = {}
        # The address space of each pointer.
        self.spaces: dict[int, str] = {}
        # The words that may change with each call, with their kinds. The others lie in a buffer that is made once.
        self.given: dict[int, str] = {}
        word = 0
        for _, kind, length in function.parameters:
            if length is None and kind != "table":
                self.given[word] = kind
            word += 1 if length is None else length

    def scalar(self, element: dtype) -> str:
        if element.is_floating_point:
            return "double" if element is dtypes.float64 and self.target.has_float64 else "float"
        if element is dtypes.int8:
            return self.dialect.byte
        return "bool" if element is dtypes.bool else "u" * (not element.is_signed) + _INTEGERS[element.itemsize]

    def type(self, node: Node) -> str:
        if node.lanes > 1 and node.dtype is dtypes.bool:
            raise NotImplementedError("a device's kernels have no vectors of bool")
        return self.scalar(node.dtype) + ("" if node.lanes == 1 else str(node.lanes))

    def block(self, instructions: Sequence[Instruction]) -> None:
        for opcode, result, operands, detail, body in instructions:
            name: Any
            if opcode in _OPERATORS:
                name = self.binary(opcode, result, *operands)
            else:
                name = getattr(self, "_" + opcode)(result, detail if body is None else body, *operands)
            if result is not None:
                self.names[result.number] = name

    def name(self, node: Node) -> str:
        return self.names[node.number]

    def assign(self, result: Node, text: str) -> str:
        self.lines.append(f"const {self.type(result)} v{result.number} = {text};")
        return f"v{result.number}"

    def address(self, result: Node, space: str, text: str) -> str:
        self.spaces[result.number] = space
        self.lines.append(f"{space} char* const v{result.number} = {text};")
        return f"v{result.number}"

    def binary(self, opcode: str, result: Any, left: Node, right: Node) -> str:
        sign, names = _OPERATORS[opcode], [self.name(left), self.name(right)]
        if opcode in _WRAPPING and not left.dtype.is_floating_point and left.lanes == 1:
            names = [f"({'ulong' if left.dtype.itemsize == 8 else 'uint'}){each}" for each in names]
        return self.assign(result, f"{names[0]} {sign} {names[1]}")

    # Values

    def _task(self, result: Node, _: None) -> str:
        return "task"

    def _group(self, result: Node, _: None) -> str:
        return self.assign(result, "get_group_id(0)")

    def _member(self, result: Node, _: None) -> str:
        return self.assign(result, "get_local_id(0)")

    def _constant(self, result: Node, number: Any) -> str:
        element, kind = result.dtype, self.scalar(result.dtype)
        if not element.is_floating_point:
            return f"(({kind}){int(number) % 2**64 if element is not dtypes.bool else int(bool(number))}UL)"
        with np.errstate(over="ignore"):
            number = float(np.float32(number) if kind == "float" else number)
        if not math.isfinite(number):
            return f"(({kind}){'NAN' if math.isnan(number) else '-INFINITY' if number < 0 else 'INFINITY'})"
        return f"({number.hex()}{'f' * (kind == 'float')})"

    def _negate(self, result: Node, _: None, value: Node) -> str:
        wraps = not value.dtype.is_floating_point and value.lanes == 1
        return self.assign(result, f"-{'(ulong)' * wraps}{self.name(value)}")

    def _select(self, result: Node, _: None, *operands: Node) -> str:
        return self.assign(result, "{} ? {} : {}".format(*map(self.name, operands)))

    def _splat(self, result: Node, _: None, value: Node) -> str:
        return self.assign(result, f"({self.type(result)})({self.name(value)})")

    def _shuffle(self, result: Node, indices: Sequence[int], first: Node, second: Node) -> str:
        lanes = [f"{self.name(each)}.s{lane:x}" for each in (first, second) for lane in range(each.lanes)]
        return self.assign(result, f"({self.type(result)})({', '.join(lanes[index] for index in indices)})")

    def _extract(self, result: Node, _: None, value: Node, index: Node) -> str:
        return self.assign(result, f"((const {self.type(result)}*)&{self.name(value)})[{self.name(index)}]")

    def _bitcast(self, result: Node, _: None, value: Node) -> str:
        if dtypes.float64 in (result.dtype, value.dtype) and not self.target.has_float64:
            raise NotImplementedError("this op needs float64, which the device lacks; run it on the CPU")
        return self.assign(result, f"as_{self.type(result)}({self.name(value)})")

    def _cast(self, result: Node, _: None, value: Node) -> str:
        if result.lanes > 1:
            return self.assign(result, f"convert_{self.type(result)}({self.name(value)})")
        # Narrow integers wrap, as in PyTorch.
        wraps = value.dtype.is_floating_point and not result.dtype.is_floating_point and result.dtype.itemsize < 8
        wide = "(long)" if result.dtype is dtypes.uint32 else "(int)"
        return self.assign(result, f"({self.type(result)}){wide * wraps}{self.name(value)}")

    def by_lane(self, result: Node, texts: Sequence[str]) -> str:
        return self.assign(result, texts[0] if result.lanes == 1 else f"({self.type(result)})({', '.join(texts)})")

    def lanes(self, value: Node) -> list[str]:
        return [self.name(value) + f".s{lane:x}" * (value.lanes > 1) for lane in range(value.lanes)]

    def _round(self, result: Node, stored: dtype, value: Node) -> str:
        pattern = "from_bfloat16(to_bfloat16({}))" if stored is dtypes.bfloat16 else "round_float16({})"
        return self.by_lane(result, [*map(pattern.format, self.lanes(value))])

    def _intrinsic(self, result: Node, name: str, *operands: Node) -> str:
        return self.assign(result, f"{_FUNCTIONS.get(name, name)}({', '.join(map(self.name, operands))})")

    _library = _intrinsic

    # Memory

    def _word(self, result: Node, index: int) -> str:
        bits = f"given.words[{list(self.given).index(index)}]" if index in self.given else f"words[{index}]"
        if result.dtype.is_floating_point:
            bits = f"as_double({bits})" if self.target.has_float64 else f"as_float((uint){bits})"
        return self.assign(result, bits)

    def _buffer(self, result: Node, index: int) -> str:
        return self.address(result, "__global", f"buffer{index} + given.words[{list(self.given).index(index)}]")

    def _arguments(self, result: Node, _: None) -> str:
        return self.address(result, "__global", "(__global char*)words")

    def _scratch(self, result: Node, _: None) -> str:
        return self.address(result, "__global", "scratch + task * given.scratch")

    def array(self, result: Node, space: str, count: int) -> str:
        kind = "float" if result.dtype is dtypes.float32 else _INTEGERS[result.dtype.itemsize]
        declared = self.dialect.shared if space == "__local" else space
        self.declarations.append(f"{declared} {kind} array{result.number}[{count}] __attribute__((aligned(64)));")
        return self.address(result, space, f"({space} char*)array{result.number}")

    def _local(self, result: Node, count: int) -> str:
        return self.array(result, "__private", count)

    def _shared(self, result: Node, count: int) -> str:
        return self.array(result, "__local", count)

    def _barrier(self, result: None, _: None) -> None:
        self.lines.append("barrier(CLK_LOCAL_MEM_FENCE);")

    def _variable(self, result: Node, _: None) -> str:
        self.declarations.append(f"{self.type(result)} v{result.number};")
        return f"v{result.number}"

    def _read(self, result: Node, _: None, variable: Node) -> str:
        return self.assign(result, self.name(variable))

    def _write(self, result: None, _: None, variable: Node, value: Node) -> None:
        self.lines.append(f"{self.name(variable)} = {self.name(value)};")

    def _offset(self, result: Node, _: None, pointer: Node, offset: Node) -> str:
        text = f"{self.name(pointer)} + {self.name(offset)} * {pointer.dtype.itemsize}"
        return self.address(result, self.spaces[pointer.number], text)

    def _prefetch(self, *arguments: Any) -> None:
        pass

    def typed(self, pointer: Node) -> str:
        """Without float64, such an element is a float in the first half of its place."""
        stored = {dtypes.bool: "uchar", dtypes.float16: "half", dtypes.bfloat16: "ushort"}.get(pointer.dtype)
        return f"(({self.spaces[pointer.number]} {stored or self.scalar(pointer.dtype)}*){self.name(pointer)})"

    def read(self, pointer: Node, offset: Any) -> str:
        if pointer.dtype is dtypes.float16:
            return f"vload_half(0, {self.typed(pointer)} + {offset})"
        element = f"{self.typed(pointer)}[{self.spaced(pointer, offset)}]"
        return f"from_bfloat16({element})" if pointer.dtype is dtypes.bfloat16 else element

    def written(self, pointer: Node, offset: Any, value: str) -> str:
        if pointer.dtype is dtypes.float16:
            return f"vstore_half_rte({value}, 0, {self.typed(pointer)} + {offset});"
        value = f"to_bfloat16({value})" if pointer.dtype is dtypes.bfloat16 else value
        return f"{self.typed(pointer)}[{self.spaced(pointer, offset)}] = {value};"

    def spaced(self, pointer: Node, offset: Any) -> Any:
        return f"2 * {offset}" if pointer.dtype is dtypes.float64 and not self.target.has_float64 else offset

    def is_plain(self, element: dtype) -> bool:
        """Whether a vector of these lies in memory as it does in registers."""
        return element in (dtypes.float32, dtypes.int64) or (element is dtypes.float64 and self.target.has_float64)

    def masked(self, mask: Node | None, text: str) -> str:
        return text if mask is None else f"{self.name(mask)} ? {text} : 0"

    def _load(self, result: Node, _: None, pointer: Node, mask: Node | None) -> str:
        if result.lanes > 1 and self.is_plain(pointer.dtype) and mask is None:
            return self.assign(result, f"vload{result.lanes}(0, {self.typed(pointer)})")
        return self.by_lane(result, [self.masked(mask, self.read(pointer, lane)) for lane in range(result.lanes)])

    def _gather(self, result: Node, _: None, pointer: Node, offsets: Node, mask: Node | None) -> str:
        return self.by_lane(result, [self.masked(mask, self.read(pointer, each)) for each in self.lanes(offsets)])

    def put(self, pointer: Node, offsets: Sequence[Any], value: Node, mask: Node | None) -> None:
        condition = "" if mask is None else f"if ({self.name(mask)}) "
        self.lines += [condition + self.written(pointer, *pair) for pair in zip(offsets, self.lanes(value))]

    def _store(self, result: None, _: None, pointer: Node, value: Node, mask: Node | None) -> None:
        if value.lanes > 1 and self.is_plain(pointer.dtype) and mask is None:
            self.lines.append(f"vstore{value.lanes}({self.name(value)}, 0, {self.typed(pointer)});")
        else:
            self.put(pointer, range(value.lanes), value, mask)

    def _scatter(self, result: None, _: None, pointer: Node, offsets: Node, value: Node, mask: Node | None) -> None:
        self.put(pointer, self.lanes(offsets), value, mask)

    # Control flow

    def nested(self, opening: str, body: Sequence[Instruction]) -> None:
        self.lines.append(opening + " {")
        self.block(body)
        self.lines.append("}")

    def _loop(self, index: Node, body: Sequence[Instruction], start: Node, stop: Node, step: Node) -> str:
        name = self.names[index.number] = f"v{index.number}"
        self.nested(
            f"for (long {name} = {self.name(start)}; {name} < {self.name(stop)}; {name} += {self.name(step)})", body
        )
        return name

    def _break(self, result: None, _: None) -> None:
        self.lines.append("break;")

    def _if(self, result: None, body: Sequence[Instruction], condition: Node) -> None:
        self.nested(f"if ({self.name(condition)})", body)

    _rarely = _if

    def _fail(self, result: None, number: int, value: Node, bound: Node) -> None:
        """Of the tasks that fail, the first to arrive reports."""
        claim = f"atomic_cmpxchg((volatile __global int*)report, 0, {number}) == 0"
        self.lines += [f"if ({claim}) report[1] = {self.name(value)}, report[2] = {self.name(bound)};", "return;"]


class SourceKernel:
    """A built kernel as text. Its arguments are the given words, the other words, scratch, the report, and buffers.

    Given words that are passed by value are followed by a table and a place in it, where newer ones may lie.
    """

    def __init__(self, function: Function, target: Target) -> None:
        self.parameters, self.target, self.checks_data = function.parameters, target, function.checks_data
        self.failures, self.group_size = [each[:2] for each in function.failures], function.group_size
        writer = _Writer(function, target)
        writer.block(function.body)
        self.given = writer.given
        buffers = [word for word, kind in self.given.items() if kind == "buffer"]
        if len(buffers) > _MOST_BUFFERS:
            raise NotImplementedError(
                f"{function.name}: a kernel on a device takes at most {_MOST_BUFFERS} tensors, not {len(buffers)}; "
                "pass fewer at a time, or use the CPU"
            )
        # Whether the given words come in a buffer, since they would not fit among the arguments.
        self.spills = 8 * (2 + len(self.given) + 5 + len(buffers)) > _ARGUMENT_BYTES
        arguments = [
            "__global const Given* spilled" if self.spills else "const Given passed, __global char* table, long at",
            "__global const long* words",
            "__global char* scratch",
            "__global long* report",
        ]
        arguments += [f"__global char* buffer{word}" for word in buffers]
        dialect = writer.dialect
        entry = dialect.sized_entry.format(self.group_size) if self.group_size else dialect.entry
        self.text = "\n".join(
            [
                dialect.float64_prelude * target.has_float64,
                dialect.prelude + _PRELUDE,
                f"typedef struct {{ long tasks, scratch, words[{len(self.given) or 1}]; }} Given;",
                f"{entry} {ENTRY}({', '.join(arguments)}) {{",
                f"Given given = {'*spilled' if self.spills else 'passed'};",
                "" if self.spills else "if (table) given = *(__global const Given*)(table + at);",
                *writer.declarations,
                "const long task = get_global_id(0);",
                # A launch is rounded up to whole groups.
                "" if self.group_size else "if (task >= given.tasks) return;",
                *writer.lines,
                "}",
            ]
        )
        self.symbol = f"{function.name}_{hashlib.sha256(self.text.encode()).hexdigest()[:32]}"
