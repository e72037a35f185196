"""Lowers kernel IR to LLVM's text form."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from braidflow.core import dtypes
from braidflow.core.dtypes import dtype
from braidflow.kernel.ir import Function, Instruction
from braidflow.kernel.values import Node, Pointer

# Replaced by the kernel's name and hash, which cannot be part of the hashed text.
SYMBOL = "braidflow.kernel.symbol"

# Instruction names for floating, signed and unsigned operands.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", None, None),
    "quotient": (None, "sdiv", "udiv"),
    "remainder": (None, "srem", "urem"),
    "and": (None, "and", "and"),
    "or": (None, "or", "or"),
    "xor": (None, "xor", "xor"),
    "shift_left": (None, "shl", "shl"),
    "shift_right": (None, "ashr", "lshr"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
}
_FLOATS = {dtypes.float32: "float", dtypes.float64: "double"}
_PAIR_SUMS = {256: "llvm.x86.avx2.pmadd.wd", 512: "llvm.x86.avx512.pmaddw.d.512"}
_PAIR_DOTS = {"vdpbf16ps": "llvm.x86.avx512bf16.dpbf16ps.512", "bfdot": "llvm.aarch64.neon.bfdot.v4f32.v8bf16"}


def _vector(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _stored_type(element: dtype) -> str:
    return _FLOATS.get(element) or f"i{8 * element.itemsize}"


def _scalar_type(element: dtype) -> str:
    return "i1" if element is dtypes.bool else _stored_type(element)


def _type(node: Node) -> str:
    return "ptr" if isinstance(node, Pointer) else _vector(_scalar_type(node.dtype), node.lanes)


def _suffix(scalar: str, lanes: int) -> str:
    return ("" if lanes == 1 else f"v{lanes}") + {"float": "f32", "double": "f64"}.get(scalar, scalar)


def _literal(number: Any, element: dtype) -> str:
    if element is dtypes.bool:
        return "true" if number else "false"
    if element.is_floating_point:
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", element.numpy.type(number)).hex().upper()
    half = 1 << (8 * element.itemsize - 1)
    return str((int(number) + half) % (2 * half) - half)


def _spread(scalar: str, literal: Any, lanes: int) -> str:
    return str(literal) if lanes == 1 else f"splat ({scalar} {literal})"


class _Lowering:
    """Each `_opcode` method writes an instruction and returns the text that stands for its result."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.allocations: list[str] = []
        self.declarations: dict[str, None] = {}
        self.names: dict[int, str] = {}
        # The 16 bits of each value that is known to be a bfloat16, so that it is never rounded a second time.
        self.narrow_bits: dict[str, str] = {}
        self.numbers = itertools.count()
        self.loops: list[str] = []
        self.ending: list[str] = []

    def block(self, instructions: Sequence[Instruction]) -> None:
        for opcode, result, operands, detail, body in instructions:
            name: Any
            if opcode in _BINARY:
                name = self.binary(opcode, *operands)
            else:
                name = getattr(self, "_" + opcode)(result, detail if body is None else body, *operands)
            if result is not None:
                self.names[result.number] = name

    def name(self, node: Node) -> str:
        return self.names[node.number]

    def typed(self, node: Node) -> str:
        return f"{_type(node)} {self.name(node)}"

    def assign(self, text: str, lines: list[str] | None = None) -> str:
        name = f"%v{next(self.numbers)}"
        (self.lines if lines is None else lines).append(f"{name} = {text}")
        return name

    def call(self, returns: str, function: str, *arguments: tuple[str, str]) -> str:
        self.declarations[f"declare {returns} @{function}({', '.join(kind for kind, _ in arguments)})"] = None
        text = f"call {returns} @{function}({', '.join(map(' '.join, arguments))})"
        if returns != "void":
            return self.assign(text)
        self.lines.append(text)
        return ""

    def binary(self, opcode: str, left: Node, right: Node) -> str:
        instruction = _BINARY[opcode][0 if left.dtype.is_floating_point else 1 if left.dtype.is_signed else 2]
        if instruction is None:
            raise TypeError(f"the kernel language has no {opcode} of {left.dtype}")
        if left.dtype is dtypes.bool and opcode == "add":
            instruction = "or"
        return self.assign(f"{instruction} {self.typed(left)}, {self.name(right)}")

    # Values

    def _task(self, result: Node, _: None) -> str:
        return "%task"

    def _constant(self, result: Node, number: Any) -> str:
        return _literal(number, result.dtype)

    def _vector(self, result: Node, numbers: Sequence[Any]) -> str:
        return "<" + ", ".join(f"{_scalar_type(result.dtype)} {_literal(each, result.dtype)}" for each in numbers) + ">"

    def _negate(self, result: Node, _: None, value: Node) -> str:
        return self.assign(f"fneg {self.typed(value)}")

    def _select(self, result: Node, _: None, *operands: Node) -> str:
        return self.assign("select " + ", ".join(map(self.typed, operands)))

    def _splat(self, result: Node, _: None, value: Node) -> str:
        if not self.name(value).startswith("%"):
            return f"splat ({self.typed(value)})"
        kind = _type(result)
        first = self.assign(f"insertelement {kind} poison, {self.typed(value)}, i64 0")
        return self.assign(f"shufflevector {kind} {first}, {kind} poison, <{result.lanes} x i32> zeroinitializer")

    def _extract(self, result: Node, _: None, value: Node, index: Node) -> str:
        return self.assign(f"extractelement {self.typed(value)}, {self.typed(index)}")

    def _shuffle(self, result: Node, indices: Sequence[int], first: Node, second: Node) -> str:
        order = ", ".join(f"i32 {index}" for index in indices)
        return self.assign(f"shufflevector {self.typed(first)}, {self.typed(second)}, <{len(indices)} x i32> <{order}>")

    def _bitcast(self, result: Node, _: None, value: Node) -> str:
        return self.assign(f"bitcast {self.typed(value)} to {_type(result)}")

    def _cast(self, result: Node, _: None, value: Node) -> str:
        source, target, lanes = value.dtype, result.dtype, value.lanes
        if source.is_floating_point and not target.is_floating_point:
            # Narrow integers wrap, as in PyTorch; `freeze` keeps an out-of-range value from being undefined.
            wide = _vector("i32" if target.itemsize < 4 or target is dtypes.int32 else "i64", lanes)
            name = self.assign(f"{'fptoui' if target is dtypes.uint64 else 'fptosi'} {self.typed(value)} to {wide}")
            name = self.assign(f"freeze {wide} {name}")
            return name if wide == _type(result) else self.assign(f"trunc {wide} {name} to {_type(result)}")
        if source.is_floating_point:
            instruction = "fpext" if target.itemsize > source.itemsize else "fptrunc"
        elif target.is_floating_point:
            instruction = "sitofp" if source.is_signed else "uitofp"
        elif _type(value) == _type(result):
            return self.name(value)
        else:
            instruction = "trunc" if target.itemsize < source.itemsize else "sext" if source.is_signed else "zext"
        return self.assign(f"{instruction} {self.typed(value)} to {_type(result)}")

    def _round(self, result: Node, stored: dtype, value: Node) -> str:
        if stored is dtypes.bfloat16:
            return self.to_bfloat16(value)
        return self.widen(self.narrow(value, stored), stored, value.lanes)

    def _intrinsic(self, result: Node, name: str, *operands: Node) -> str:
        function = f"llvm.{name}.{_suffix(_scalar_type(result.dtype), result.lanes)}"
        return self.call(_type(result), function, *((_type(each), self.name(each)) for each in operands))

    def _quad_dot(self, result: Node, instruction: str, addend: Node, unsigned: Node, signed: Node) -> str:
        """Without VNNI, the even and the odd bytes are widened and multiplied in pairs, which is exact too."""
        kind, bits = _type(result), 32 * result.lanes

        def seen_as(other: str, *nodes: Node) -> list[str]:
            return [self.assign(f"bitcast {self.typed(each)} to {other}") for each in nodes]

        if instruction == "vpdpbusd":
            quads = _vector("i8", 4 * result.lanes)
            factors = [(quads, each) for each in seen_as(quads, unsigned, signed)]
            return self.call(kind, f"llvm.x86.avx512.vpdpbusd.{bits}", (kind, self.name(addend)), *factors)
        pairs, total = _vector("i16", 2 * result.lanes), self.name(addend)
        left, right = seen_as(pairs, unsigned, signed)

        def shifted(shift: str, operand: str) -> str:
            return self.assign(f"{shift} {pairs} {operand}, splat (i16 8)")

        for first, second in ((shifted("shl", left), shifted("shl", right)), (left, right)):
            factors = [(pairs, shifted("lshr", first)), (pairs, shifted("ashr", second))]
            total = self.assign(f"add {kind} {total}, {self.call(kind, _PAIR_SUMS[bits], *factors)}")
        return total

    def _pair_dot(self, result: Node, instruction: str, addend: Node, *pairs: Node) -> str:
        kind = _vector("bfloat", 2 * result.lanes)
        factors = [(kind, self.assign(f"bitcast {self.typed(each)} to {kind}")) for each in pairs]
        return self.call(_type(result), _PAIR_DOTS[instruction], (_type(addend), self.name(addend)), *factors)

    def _library(self, result: Node, name: str, *operands: Node) -> str:
        scalar = _FLOATS[result.dtype]
        function = name + ("f" if result.dtype is dtypes.float32 else "")
        if result.lanes == 1:
            return self.call(scalar, function, *((scalar, self.name(each)) for each in operands))
        vector = "poison"
        for lane in range(result.lanes):
            arguments = [(scalar, self.assign(f"extractelement {self.typed(each)}, i64 {lane}")) for each in operands]
            element = self.call(scalar, function, *arguments)
            vector = self.assign(f"insertelement {_type(result)} {vector}, {scalar} {element}, i64 {lane}")
        return vector

    # Memory

    def _arguments(self, result: Node, _: None) -> str:
        return "%arguments"

    def _word(self, result: Node, index: int) -> str:
        address = self.assign(f"getelementptr i64, ptr %arguments, i64 {index}")
        return self.assign(f"load {_type(result)}, ptr {address}, align 8")

    def _buffer(self, result: Node, index: int) -> str:
        return self._word(result, index)

    def _scratch(self, result: Node, _: None) -> str:
        return "%scratch"

    def _local(self, result: Node, count: int) -> str:
        return self.assign(f"alloca [{count} x {_stored_type(result.dtype)}], align 64", self.allocations)

    def _variable(self, result: Node, _: None) -> str:
        return self.assign(f"alloca {_type(result)}", self.allocations)

    def _read(self, result: Node, _: None, variable: Node) -> str:
        return self.assign(f"load {_type(result)}, ptr {self.name(variable)}")

    def _write(self, result: None, _: None, variable: Node, value: Node) -> None:
        self.lines.append(f"store {self.typed(value)}, ptr {self.name(variable)}")

    def _pointer(self, result: Node, _: None, address: Node) -> str:
        return self.assign(f"inttoptr {self.typed(address)} to ptr")

    def _address(self, result: Node, _: None, pointer: Node) -> str:
        return self.assign(f"ptrtoint {self.typed(pointer)} to i64")

    def _offset(self, result: Node | None, _: None, pointer: Node, offset: Node) -> str:
        return self.assign(f"getelementptr {_stored_type(pointer.dtype)}, {self.typed(pointer)}, {self.typed(offset)}")

    def _prefetch(self, result: None, detail: tuple[bool, int], pointer: Node) -> None:
        flags = (int(detail[0]), 4 - detail[1], 1)
        self.call("void", "llvm.prefetch.p0", ("ptr", self.name(pointer)), *(("i32", str(flag)) for flag in flags))

    def masked(self, action: str, pointer: Node, offsets: Node | None, mask: Node | None, lanes: int, data: str) -> str:
        """One of LLVM's four masked memory intrinsics; `data` is what is stored, or read outside the mask."""
        scalar = _stored_type(pointer.dtype)
        if lanes == 1:
            address_text = self.name(pointer) if offsets is None else self._offset(None, None, pointer, offsets)
            return self.masked_scalar(action in ("load", "gather"), scalar, address_text, mask, data)
        kind = _vector(scalar, lanes)
        if offsets is None:
            address, address_suffix = ("ptr", self.name(pointer)), "p0"
        else:
            address, address_suffix = (_vector("ptr", lanes), self._offset(None, None, pointer, offsets)), f"v{lanes}p0"
        active = (_vector("i1", lanes), "splat (i1 true)" if mask is None else self.name(mask))
        function = f"llvm.masked.{action}.{_suffix(scalar, lanes)}.{address_suffix}"
        alignment = ("i32", str(pointer.dtype.itemsize))
        if action in ("load", "gather"):
            return self.call(kind, function, address, alignment, active, (kind, data))
        return self.call("void", function, (kind, data), address, alignment, active)

    def masked_scalar(self, reads: bool, scalar: str, address: str, mask: Node | None, data: str) -> str:
        """The intrinsics take only vectors, so a scalar outside the mask uses a spare place instead."""
        spare = self.assign(f"alloca {scalar}", self.allocations)
        place = self.assign(f"select i1 {'true' if mask is None else self.name(mask)}, ptr {address}, ptr {spare}")
        self.lines.append(f"store {scalar} {data}, ptr {spare if reads else place}, align 1")
        return self.assign(f"load {scalar}, ptr {place}, align 1") if reads else ""

    def _load(self, result: Node, _: None, pointer: Node, mask: Node | None) -> str:
        if mask is None:
            kind = _vector(_stored_type(pointer.dtype), result.lanes)
            raw = self.assign(f"load {kind}, {self.typed(pointer)}, align {pointer.dtype.itemsize}")
        else:
            raw = self.masked("load", pointer, None, mask, result.lanes, "zeroinitializer")
        return self.widen(raw, pointer.dtype, result.lanes)

    def _store(self, result: None, _: None, pointer: Node, value: Node, mask: Node | None) -> None:
        raw = self.narrow(value, pointer.dtype)
        if mask is None:
            kind = _vector(_stored_type(pointer.dtype), value.lanes)
            self.lines.append(f"store {kind} {raw}, {self.typed(pointer)}, align {pointer.dtype.itemsize}")
        else:
            self.masked("store", pointer, None, mask, value.lanes, raw)

    def _stream(self, result: None, _: None, pointer: Node, value: Node) -> None:
        raw, kind = self.narrow(value, pointer.dtype), _vector(_stored_type(pointer.dtype), value.lanes)
        size = min(value.lanes * pointer.dtype.itemsize, 64)
        self.lines.append(f"store {kind} {raw}, {self.typed(pointer)}, align {size}, !nontemporal !{{i32 1}}")
        # Unlike other stores, these may reach memory after the news that the task has ended.
        self.ending = ["fence seq_cst"]

    def _gather(self, result: Node, _: None, pointer: Node, offsets: Node, mask: Node | None) -> str:
        raw = self.masked("gather", pointer, offsets, mask, result.lanes, "zeroinitializer")
        return self.widen(raw, pointer.dtype, result.lanes)

    def _scatter(self, result: None, _: None, pointer: Node, offsets: Node, value: Node, mask: Node | None) -> None:
        self.masked("scatter", pointer, offsets, mask, value.lanes, self.narrow(value, pointer.dtype))

    def widen(self, raw: str, stored: dtype, lanes: int) -> str:
        """From a type's form in memory to its form in registers."""
        short, word, single, half = (_vector(scalar, lanes) for scalar in ("i16", "i32", "float", "half"))
        if stored is dtypes.bool:
            return self.assign(f"icmp ne {_vector('i8', lanes)} {raw}, zeroinitializer")
        if stored is dtypes.float16:
            return self.assign(f"fpext {half} {self.assign(f'bitcast {short} {raw} to {half}')} to {single}")
        if stored is dtypes.bfloat16:
            bits = self.assign(
                f"shl {word} {self.assign(f'zext {short} {raw} to {word}')}, {_spread('i32', 16, lanes)}"
            )
            name = self.assign(f"bitcast {word} {bits} to {single}")
            self.narrow_bits[name] = raw
            return name
        return raw

    def narrow(self, value: Node, stored: dtype) -> str:
        short, half = (_vector(scalar, value.lanes) for scalar in ("i16", "half"))
        if stored is dtypes.bool:
            return self.assign(f"zext {self.typed(value)} to {_vector('i8', value.lanes)}")
        if stored is dtypes.float16:
            return self.assign(f"bitcast {half} {self.assign(f'fptrunc {self.typed(value)} to {half}')} to {short}")
        if stored is dtypes.bfloat16:
            return self.narrow_bits[self.to_bfloat16(value)]
        return self.name(value)

    def to_bfloat16(self, value: Node) -> str:
        """The nearest float32 that bfloat16 can hold, ties to even. x86's instruction would lose subnormal numbers."""
        if self.name(value) in self.narrow_bits:
            return self.name(value)
        short, word, flags = (_vector(scalar, value.lanes) for scalar in ("i16", "i32", "i1"))

        def apply(instruction: str, operand: str, number: int) -> str:
            return self.assign(f"{instruction} {word} {operand}, {_spread('i32', number, value.lanes)}")

        bits = self.assign(f"bitcast {self.typed(value)} to {word}")
        bias = apply("add", apply("and", apply("lshr", bits, 16), 1), 0x7FFF)
        raised = self.assign(f"add {word} {bits}, {bias}")
        # The carry would turn some NaNs into infinities.
        is_nan = self.assign(f"fcmp uno {self.typed(value)}, {self.name(value)}")
        chosen = self.assign(
            f"select {flags} {is_nan}, {word} {_spread('i32', 0x7FC00000, value.lanes)}, {word} {raised}"
        )
        name = self.assign(f"bitcast {word} {apply('and', chosen, -0x10000)} to {_type(value)}")
        self.narrow_bits[name] = self.assign(f"trunc {word} {apply('lshr', chosen, 16)} to {short}")
        return name

    # Control flow

    def _loop(self, index: Node, body: Sequence[Instruction], start: Node, stop: Node, step: Node) -> str:
        label = f"loop{next(self.numbers)}"
        name = self.names[index.number] = f"%{label}.index"
        enters = self.assign(f"icmp slt {self.typed(start)}, {self.name(stop)}")
        self.lines += [
            f"br i1 {enters}, label %{label}.before, label %{label}.after",
            f"{label}.before:",
            f"br label %{label}",
            f"{label}:",
            f"{name} = phi i64 [{self.name(start)}, %{label}.before], [%{label}.next, %{label}.end]",
        ]
        self.loops.append(label)
        self.block(body)
        self.loops.pop()
        self.lines += [
            f"br label %{label}.end",
            f"{label}.end:",
            f"%{label}.next = add nsw i64 {name}, {self.name(step)}",
            f"%{label}.again = icmp slt i64 %{label}.next, {self.name(stop)}",
            f"br i1 %{label}.again, label %{label}, label %{label}.after",
            f"{label}.after:",
        ]
        return name

    def _break(self, result: None, _: None) -> None:
        self.lines += [f"br label %{self.loops[-1]}.after", f"unreached{next(self.numbers)}:"]

    def _if(self, result: None, body: Sequence[Instruction], condition: Node, weights: str = "") -> None:
        label = f"if{next(self.numbers)}"
        self.lines += [f"br {self.typed(condition)}, label %{label}, label %{label}.after{weights}", f"{label}:"]
        self.block(body)
        self.lines += [f"br label %{label}.after", f"{label}.after:"]

    def _rarely(self, result: None, body: Sequence[Instruction], condition: Node) -> None:
        self._if(result, body, condition, ', !prof !{!"branch_weights", i32 1, i32 2000}')

    def _fail(self, result: None, number: int, value: Node, bound: Node) -> None:
        second = self.assign("getelementptr i64, ptr %report, i64 1")
        self.lines += [
            f"store {self.typed(value)}, ptr %report",
            f"store {self.typed(bound)}, ptr {second}",
            f"ret i32 {number}",
            f"unreached{next(self.numbers)}:",
        ]


def lower(function: Function) -> str:
    """A module with one function, of the type that native/pool.h calls `Kernel`."""
    lowering = _Lowering()
    lowering.block(function.body)
    return "\n".join(
        [
            f"define i32 @{SYMBOL}(ptr noalias readonly %arguments, i64 %task, ptr %scratch, ptr %report) #0 {{",
            *lowering.allocations,
            *lowering.lines,
            *lowering.ending,
            "ret i32 0",
            "}",
            *lowering.declarations,
            'attributes #0 = { nounwind "prefer-vector-width"="512" "no-builtins" }',
        ]
    )
