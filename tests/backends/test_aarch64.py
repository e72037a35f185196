"""Runs rows of the sample table with every kernel generated for NEON and executed under qemu."""

import dataclasses
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

import braidflow as flow
from braidflow.backends.common.planner import build_program
from braidflow.backends.common.program import Program
from braidflow.backends.cpu.packed import panels_for
from braidflow.core.convolution import Convolution
from braidflow.core.meta import Layout
from braidflow.graph.inference.packing import PACKED_CONVOLUTION, packed
from braidflow.kernel.targets.processor import NEON
from braidflow.tensor import memory
from tests.backends.support import compare_exactly, planning_for
from tests.backends.test_products import compare
from tests.ops.test_table import ROWS, compare_gradients, compare_values


def run_emulated(program, inputs, folder):
    outputs = [memory.allocate(layout) for layout in program.output_layouts]
    tensors = [value for value, layout in zip(inputs, program.input_layouts) if isinstance(layout, Layout)] + outputs
    image, places = bytearray(64), {}

    def append(content):
        start = len(image)
        image.extend(bytes(content) + bytes(-len(content) % 64))
        return start

    for storage in {id(tensor._storage): tensor._storage for tensor in tensors}.values():
        storage.wait(True)
        places[storage] = append(storage.bytes())
    slots = []
    for value, described in zip([*inputs, *outputs], [*program.input_layouts, *program.output_layouts]):
        if isinstance(described, Layout):
            slots.append(f"image + {places[value._storage] + value._offset * value.itemsize}")
        elif described is not None and described.dtype.is_floating_point:
            slots.append(f"{struct.unpack('Q', struct.pack('d', value))[0]}u")
        else:
            slots.append(str(int(value or 0)))
    slots += [f"image + {append(bytes(size))}" for size in program.temporaries]

    calls, objects = [], {}
    for kernel, tasks, scratch, words, patches in program.launches:
        arguments = [f"{word % 2**64}u" for word in words]
        for word, slot in patches:
            arguments[word] += f" + {slots[slot]}"
        calls.append(f"launch({kernel.symbol}, {tasks}, {scratch}, (int64_t[]){{{', '.join(arguments)}}})")
        objects[kernel.symbol] = folder / f"{kernel.symbol}.o"
        objects[kernel.symbol].write_bytes(kernel.object_code())
    declarations = "".join(f"Kernel {symbol};\n" for symbol in objects)
    body = " || ".join([*calls, "0"])
    (folder / "program.h").write_text(
        f"#define IMAGE_BYTES {len(image)}\n{declarations}static int run(int64_t image) {{ return {body}; }}\n"
    )
    source, executable = Path(__file__).with_name("emulated.c"), folder / "program"
    compiler = ["aarch64-linux-gnu-gcc", "-static", "-no-pie", "-I", folder, "-o", executable]
    subprocess.run([*compiler, source, *objects.values(), "-lm"], check=True)
    result = subprocess.run(["qemu-aarch64", executable], input=image, capture_output=True, check=True).stdout
    for storage, start in places.items():
        storage.bytes()[:] = np.frombuffer(result, np.uint8, storage.nbytes, start)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


@pytest.fixture
def emulated_ops(monkeypatch, tmp_path):
    names = []

    def compile_for_qemu(program):
        names.append(program.name)
        return lambda inputs: run_emulated(program, inputs, tmp_path)

    monkeypatch.setattr(Program, "compile", compile_for_qemu)
    with planning_for(NEON):
        yield names


@pytest.mark.parametrize(
    "name",
    [
        "arithmetic-add_broadcast",
        "reductions-sum_dims",
        "products-linear",
        "convolution-plain",
        "convolution-stem",
        "convolution-depthwise",
        "convolution-batch_norm",
        "attention-attention_bool_mask",
    ],
)
def test_gradients(name, emulated_ops):
    compare_values(ROWS[name], "float32", "plain")
    compare_gradients(ROWS[name], "float32", "plain", 1)
    assert emulated_ops


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "int64"])
def test_dtypes(dtype, emulated_ops):
    compare_values(ROWS["products-mm"], dtype, "strided")
    assert "matmul" in emulated_ops


def test_winograd(emulated_ops, tmp_path):
    compare(lambda m, x, w: m.nn.functional.conv2d(x, w, None, 1, 1), [(2, 42, 18, 19), (37, 42, 3, 3)], 0)
    assert len(list(tmp_path.glob("winograd*.o"))) == 3


@pytest.mark.parametrize("shapes", [[(2, 3, 9, 7), (5, 3, 3, 3)], [(1, 18, 5, 5), (21, 18, 3, 3)]])
def test_bfdot(shapes, emulated_ops, tmp_path):
    with planning_for(
        dataclasses.replace(NEON, features="+neon,+bf16", pair_instruction="bfdot", multiplies_pairs=True)
    ):
        compare_exactly(lambda m, x, w: m.nn.functional.conv2d(x, w, None, 1, 1), shapes)
    products = list(tmp_path.glob("*product*.o"))
    assert len(products) == 3
    for path in products:
        assert "bfdot" in subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", path], text=True)


def test_products_of_bytes(tmp_path):
    image, weight = flow.randint(0, 256, (1, 18, 5, 5)).byte(), flow.randint(-128, 128, (21, 18, 3, 3)).to(flow.int8)
    form, shape = Convolution((1, 1), (1, 1), (1, 1), 1), tuple(weight.shape)
    functional = flow.nn.functional
    expected = functional.conv2d(functional.pad(image.double(), [1] * 4, value=201), weight.double()).int()
    with planning_for(NEON):
        panels = panels_for(flow.int8, shape, form)
    inputs = image, packed(weight, panels)
    with planning_for(NEON):
        layouts = [*(each._layout for each in inputs), None]
        program = build_program(PACKED_CONVOLUTION, layouts, (panels, 201, shape, form), [expected._layout])
        found = run_emulated(program, (*inputs, None), tmp_path)
    assert found.equal(expected)
