"""Joins elementwise ops of one shape with each other, with a product before them, and with reductions after them.

A group takes the place of its last node. That is right as long as nothing outside it has read one of its values, so
the first such reader closes it. One walk over the nodes decides everything.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from braidflow.backends.common.elementwise import identity
from braidflow.backends.common.program import SCHEDULES
from braidflow.core import dtypes, strides
from braidflow.core.dtypes import dtype
from braidflow.core.op import Op
from braidflow.graph.ir import FUSED, Computation, Node, Value, meta_of
from braidflow.kernel import Builder
from braidflow.kernel.formula import Fold, Formula, Fusion, Head, Step
from braidflow.kernel.targets.processor import current_target

# Each product's dimension of columns: an epilogue can sum over all the others.
_PRODUCTS = {"convolution": 1, "transposed_convolution": 1, "linear": -1, "matmul": -1}
_PRODUCTS |= {"packed_convolution": 1, "packed_linear": -1}
_COPIES = ("copy", "zeros", "ones", "full")
# Bounds the time to compile one kernel, and the registers that it needs.
_MOST_NODES = 24


def _checks(op: Op, metas: Sequence[Any], attributes: tuple[Any, ...]) -> bool:
    """An op that checks its values keeps a kernel of its own, so that its error has its name and line."""
    read_as = op.operand_types(*metas, *attributes) if op.operand_types else [None] * len(metas)
    return _can_fail(op, tuple([kind or meta.dtype for kind, meta in zip(read_as, metas)]), attributes)


@functools.lru_cache(maxsize=1024)
def _can_fail(op: Op, types: tuple[dtype, ...], attributes: tuple[Any, ...]) -> bool:
    assert op.expression is not None
    trial = Builder("trial", current_target())
    op.expression(*(trial.constant(0, dtypes.arithmetic_type(kind), trial.lanes) for kind in types), *attributes)
    return trial.function.checks_data


def is_pointwise(node: Node) -> bool:
    if node.op.name not in _COPIES:
        if node.op.expression is None or node.op.name in SCHEDULES:
            return False
        return not _checks(node.op, tuple(map(meta_of, node.inputs)), node.attributes)
    # A copy into another order has a kernel of its own.
    result, shape = node.outputs[0].layout, node.outputs[0].meta.shape
    if any(each.meta.device is not result.meta.device for each in node.operands if not each.meta.is_number):
        return False
    order = strides.for_elementwise(shape, [(each.meta.shape, each.layout.strides) for each in node.operands])
    return not result.private and strides.equivalent(shape, result.strides, order if node.operands else _dense(result))


def _dense(layout: Any) -> Sequence[int]:
    return strides.dense(layout.meta.shape, strides.order_of(layout.strides))


def _is_fold(node: Node) -> bool:
    reducer = node.op.reducer
    return reducer is not None and not reducer.positions and node.op.name not in SCHEDULES


@dataclass(eq=False)
class _Group:
    shape: tuple[int, ...]
    # The direction and the micro-batch. Joining across either would keep a value alive until the later one.
    phase: tuple[bool, int]
    positions: list[int]
    head: Node | None = None
    dims: tuple[int, ...] | None = None
    is_open: bool = True

    def accepts(self, other: _Group) -> bool:
        head, dims = self.head or other.head, other.dims if self.dims is None else self.dims
        if (self.shape, self.phase) != (other.shape, other.phase) or (self.head and other.head):
            return False
        if other.dims not in (None, dims) or len(self.positions) + len(other.positions) > _MOST_NODES:
            return False
        rank = len(self.shape)
        return head is None or dims is None or {*range(rank)} - {*dims} == {_PRODUCTS[head.op.name] % rank}


def _start(node: Node, position: int) -> _Group | None:
    phase = node.backward, node.part
    if _is_fold(node):
        group = _Group(node.inputs[0].meta.shape, phase, [position], dims=tuple(sorted(node.attributes[0])))
    elif is_pointwise(node) or node.op.name in _PRODUCTS:
        head = node if node.op.name in _PRODUCTS else None
        group = _Group(node.outputs[0].meta.shape, phase, [position], head)
    else:
        return None
    return None if 0 in group.shape else group


def _with_early_folds(nodes: Sequence[Node]) -> list[Node]:
    """A reduction of one value goes before the first reader that would close the value's group, as a bias's does."""
    closers: dict[Value, int] = {}
    keys = []
    for position, node in enumerate(nodes):
        closer = closers.get(node.inputs[0], position) if _is_fold(node) and len(node.operands) == 1 else position
        is_early = closer < position and (nodes[closer].backward, nodes[closer].part) == (node.backward, node.part)
        keys.append(closer - 0.5 if is_early else position)
        if node.op.expression is None and not _is_fold(node) and node.op.name not in _COPIES:
            for value in node.operands:
                closers.setdefault(value, position)
    return [nodes[position] for position in sorted(range(len(nodes)), key=keys.__getitem__)]


def _group(nodes: Sequence[Node]) -> list[_Group | None]:
    """The group of each node."""
    groups: list[_Group | None] = []
    source: dict[Value, int] = {}
    for position, node in enumerate(nodes):
        own = _start(node, position)
        groups.append(own)
        # The latest first: of two products, it is the one whose result would be read back soonest.
        feeding = sorted((source[each] for each in node.operands if each in source), reverse=True)
        for earlier in feeding:
            other = groups[earlier]
            if other is not None and (own is None or node.op.name in _PRODUCTS or _is_fold(nodes[earlier])):
                other.is_open = False
        for earlier in feeding:
            other = groups[earlier]
            if other is None or other is own or own is None:
                continue
            if other.is_open and own.accepts(other):
                own.positions += other.positions
                own.head, own.dims = own.head or other.head, other.dims if own.dims is None else own.dims
                for member in other.positions:
                    groups[member] = own
            else:
                other.is_open = False
        source.update(dict.fromkeys(node.outputs, position))
    return groups


def _fused(group: _Group, members: Sequence[Node], escaping: set[Value]) -> Node:
    head, body = group.head, [node for node in members if node is not group.head]
    made = {value for node in members for value in node.outputs}
    inputs: list[Any] = [head.outputs[0]] if head else []
    registers: dict[Any, int] = dict.fromkeys(inputs, 0)
    for node in body:
        for index, each in enumerate(node.inputs):
            key = each if type(each) is Value else (id(node), index)
            if key not in made and key not in registers:
                registers[key] = len(inputs)
                inputs.append(each)
    steps: list[Step] = []
    count = len(inputs)

    def precision(value: Value, explicit: bool) -> dtype:
        # bfloat16 has float32's range, so skipping its rounding only adds accuracy.
        exact = explicit or value in escaping or value.meta.dtype is not dtypes.bfloat16
        return value.meta.dtype if exact else dtypes.float32

    def add_step(expression: Any, operands: Any, read_as: Any, constants: Any, results: Sequence[Value]) -> None:
        nonlocal count
        types = tuple([precision(each, expression is identity and each not in inputs[:1]) for each in results])
        steps.append(Step(expression, tuple(operands), tuple(read_as), constants, types))
        registers.update(zip(results, range(count, count + len(results))))
        count += len(results)

    if head is not None:
        add_step(identity, [0], [None], (), head.outputs)
    folds, stored, reduced = [], [value for value in inputs[: bool(head)] if value in escaping], list[Value]()
    for node in body:
        operands = [registers[each if type(each) is Value else (id(node), at)] for at, each in enumerate(node.inputs)]
        if _is_fold(node):
            folds.append(Fold(node.op.reducer, tuple(operands), node.inputs[0].meta.dtype))
            reduced += node.outputs
            continue
        if node.op.name in _COPIES:
            add_step(identity, operands, [None], (), node.outputs)
        else:
            rule = node.op.operand_types
            read_as = rule(*map(meta_of, node.inputs), *node.attributes) if rule else [None] * len(operands)
            add_step(node.op.expression, operands, read_as, node.attributes, node.outputs)
        stored += [value for value in node.outputs if value in escaping]
    formula = Formula(tuple(steps), tuple([registers[value] for value in stored]), tuple(folds))
    first = head and Head(head.op.name, len(head.inputs), head.attributes, head.outputs[0].meta.dtype)
    return Node(
        FUSED,
        (*head.inputs, *inputs[1:]) if head else tuple(inputs),
        (Fusion(formula, group.shape, group.dims or (), first),),
        (*stored, *reduced),
        (head or members[0]).site,
        members[0].backward,
        label="+".join(dict.fromkeys(node.op.name for node in members)),
    )


def fuse(computation: Computation) -> Computation:
    computation = computation._replace(nodes=_with_early_folds(computation.nodes))
    groups = _group(computation.nodes)
    owners = {value: group for node, group in zip(computation.nodes, groups) for value in node.outputs}
    escaping = set(computation.results)
    for node, group in zip(computation.nodes, groups):
        escaping.update(value for value in node.operands if group is None or owners.get(value) is not group)
    nodes = []
    for position, (node, group) in enumerate(zip(computation.nodes, groups)):
        # A lone conversion is fused too, so that it keeps its source's physical order.
        if group is None or (len(group.positions) == 1 and not (node.op.name == "copy" and node.operands)):
            nodes.append(node)
        elif position == group.positions[0]:
            fused = _fused(group, [computation.nodes[member] for member in sorted(group.positions)], escaping)
            nodes += [fused] if fused.outputs else []
    return computation._replace(nodes=nodes)
