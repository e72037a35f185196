"""`braidflow opt`: optimises an ONNX model offline, and shows what a predictor's plan makes of it."""

from __future__ import annotations

import argparse
import collections
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from braidflow.core import settings
from braidflow.core.devices import CPU
from braidflow.graph.fast_memory import plan_fast_memory
from braidflow.graph.ir import FUSED, Computation, Node
from braidflow.ops.creation import zeros
from braidflow.runtime.memory import human

Shape = tuple[int, ...]
_RECORDS = ("layer_norm", "gelu", "scaled_dot_product_attention")
# The buffers in fast memory that are listed.
_MOST_LISTED = 10


def _shape(text: str) -> tuple[str, Shape]:
    if (found := re.fullmatch(r"(.+)=(\d+(?:x\d+)*)?", text)) is None:
        raise argparse.ArgumentTypeError(f"must be like input=1x3x224x224, but is {text!r}")
    return found[1], tuple(map(int, re.findall(r"\d+", found[2] or "")))


def _size(text: str) -> int:
    try:
        return settings.byte_count(text)
    except (KeyError, ValueError):
        raise argparse.ArgumentTypeError(f"must be a size such as 65536, 512KiB or 1MiB, but is {text!r}") from None


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("opt", help="optimise an ONNX model offline, and print what each pass did")
    parser.add_argument("model", metavar="in.onnx")
    parser.add_argument("-o", "--output", required=True, metavar="out.onnx")
    parser.add_argument("--external-data", action="store_true", help="put the weights in out.onnx.data, even if small")
    parser.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="NAME=1x3x224x224",
        help="an input's shape, for the report on the plan; the model keeps its symbolic sizes",
    )
    parser.add_argument("--fast-memory", type=_size, metavar="SIZE", help="place the busiest buffers in, say, 1MiB")


def _input_shapes(ports: Sequence[Any], given: Mapping[str, Shape]) -> dict[str, Shape | None]:
    """None for an input whose sizes stay open. A symbolic size that one input is given holds for all."""
    named, sizes = {port.name: port.shape for port in ports}, dict[Any, int]()
    for name, shape in given.items():
        if name not in named:
            raise ValueError(f"--shape names {name!r}, but the inputs are {', '.join(named)}")
        own = shape if named[name] is None else named[name]
        wanted = [sizes.setdefault(each, size) if isinstance(each, str) else each for each, size in zip(own, shape)]
        if len(own) != len(shape) or any(each not in (None, size) for each, size in zip(wanted, shape)):
            raise ValueError(f"--shape gives {name} {list(shape)}, but it is {[sizes.get(each, each) for each in own]}")
    filled: Any = {name: own and tuple(sizes.get(each, each) for each in own) for name, own in named.items()}
    fixed = {name: own for name, own in filled.items() if own is not None and all(type(each) is int for each in own)}
    return {name: given.get(name, fixed.get(name)) for name in named}


def _count(nodes: Sequence[Node], *names: str) -> int:
    return sum(node.op.name in names for node in nodes)


def _described(name: str, before: Sequence[Node], after: Sequence[Node]) -> str | None:
    """What a pass of the compiler did."""

    def gained(*names: str) -> int:
        return _count(after, *names) - _count(before, *names)

    if name == "patterns":
        return ", ".join(f"{gained(each)} {each}" for each in _RECORDS) + " recognised"
    if name == "scales":
        steps = "batch_norm_inference", "add", "sub", "mul", "true_divide"
        gone = {node.outputs for node in before if node.op.name in steps} - {node.outputs for node in after}
        return f"{len(gone)} batch norms, scales and biases folded into products"
    if name == "siblings":
        return f"{-gained('linear')} products saved by joining projections"
    if name in ("integers", "packing"):
        kind = "run on integers" if name == "integers" else "with packed float weights"
        return f"{gained('packed_linear', 'packed_convolution')} products {kind}"
    if name != "fusion":
        return None
    fused = collections.Counter(node.name for node in after if node.op is FUSED)
    lines = [f"{'':<15}{count:>5} {label}" for label, count in fused.most_common()]
    return "\n".join([f"{fused.total()} fused kernels", *lines])


def _plan_report(graph: Any, shapes: Mapping[str, Any], fast_memory: int | None) -> Iterator[str]:
    from braidflow.onnx.session import Session

    lines: list[str] = []
    before: Sequence[Node] = ()

    def observe(name: str, computation: Computation) -> None:
        nonlocal before
        if text := _described(name, before, computation.nodes):
            lines.append(f"  {name:<12} {text}")
        before = computation.nodes

    session = Session(graph, CPU, observe=observe)
    session.run({port.name: zeros(shapes[port.name], dtype=port.dtype) for port in graph.inputs})
    yield "plan: " + ", ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items())
    yield from lines
    for plan in session.plans:
        yield f"  {plan.kernel_count} kernels, with an arena of {human(plan.arena_bytes)}"
        if fast_memory is not None:
            found = plan_fast_memory(plan, fast_memory)
            yield (
                f"fast memory: {len(found.offsets)} of {len(found.buffers)} buffers in {human(found.reserved)} of "
                f"{human(found.size)} serve {found.share:.1%} of {human(found.traffic)} of traffic"
            )
            for name in sorted(found.offsets, key=lambda each: -found.buffers[each].traffic)[:_MOST_LISTED]:
                yield f"  offset {found.offsets[name]:>10}  {human(found.buffers[name].size):>10}  {name}"


def _optimize(options: argparse.Namespace) -> None:
    from braidflow.lite import optimize
    from braidflow.onnx.reading import read_model

    # Whatever is wrong with the model or the options shows before anything is written.
    ports = read_model(options.model).inputs
    shapes = _input_shapes(ports, dict(options.shape))
    lack = None
    if unknown := [name for name, shape in shapes.items() if shape is None]:
        lack = f"give --shape NAME=1x2x3 for {', '.join(unknown)}"
    if odd := [port.name for port in ports if port.containers or port.dtype is None]:
        lack = f"the inputs {', '.join(odd)} are not plain tensors"
    if lack and options.fast_memory is not None:
        raise ValueError(f"--fast-memory needs a plan: {lack}")
    print(optimize(options.model, options.output, external_data=options.external_data))
    print(f"wrote {options.output}")
    if lack:
        print(f"plan: not compiled; {lack}")
    else:
        print(*_plan_report(read_model(options.output), shapes, options.fast_memory), sep="\n")


def run(options: argparse.Namespace) -> None:
    try:
        _optimize(options)
    except (ImportError, IndexError, MemoryError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"braidflow opt: {error}")
