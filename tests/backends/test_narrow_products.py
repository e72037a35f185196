"""Products of 16-bit floats, widened or in pairs. Without an instruction for pairs, they are emulated."""

import ctypes
import dataclasses
import mmap
import re

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow.backends.common.program import Program
from braidflow.backends.cpu.product import kernels
from braidflow.backends.cpu.product.epilogue import Epilogue, Form
from braidflow.backends.cpu.product.tile import UNROLLED, choose_tile
from braidflow.backends.cpu.product.transposed import transposed_product
from braidflow.kernel.formula import Formula
from braidflow.kernel.targets.processor import Target, cross_compiling, host_target
from tests.backends.support import compare_exactly, planning_for
from tests.backends.test_products import random_convolution, random_matmul

# The cache is small, so that modest sizes span several blocks.
PAIRED, WIDENED = (
    dataclasses.replace(host_target(), multiplies_pairs=pairs, cache_bytes=128 << 10) for pairs in (True, False)
)
ZEN = Target("x86_64-unknown-linux-gnu", "znver4", "", 64, 32, pair_instruction="vdpbf16ps", multiplies_pairs=True)


@pytest.fixture
def paired():
    with planning_for(PAIRED):
        yield


@pytest.fixture(params=[PAIRED, WIDENED], ids=["paired", "widened"])
def either(request):
    with planning_for(request.param):
        yield


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("problem", [random_convolution, random_matmul])
def test_random_pairs(problem, seed, paired):
    compare_exactly(*problem(seed), seed)


def convolve(m, x, w):
    return m.nn.functional.conv2d(x, w, None, 1, 1)


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 3, 41, 43), (63, 3, 7, 7)],
        [(1, 121, 5, 7), (255, 121, 3, 3)],
        [(1, 63, 23, 25), (191, 63, 3, 3)],
        [(5, 64, 21, 19), (64, 64, 3, 3)],
    ],
    ids=["stem", "deep", "two blocks of points", "pieces"],
)
def test_blocks(shapes, either):
    compare_exactly(convolve, shapes)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_depthwise_and_linear(dtype):
    shapes = [(2, 37, 9, 8), (37, 1, 3, 3), (37,)]
    compare_exactly(lambda m, *tensors: m.nn.functional.conv2d(*tensors, 2, 1, 1, 37), shapes, dtype=dtype)
    compare_exactly(lambda m, *tensors: m.nn.functional.linear(*tensors), [(3, 9, 63), (61, 63), (61,)], dtype=dtype)


@pytest.mark.parametrize("seed", range(20))
def test_a_nan_reaches_only_its_own_sums(seed, paired):
    shapes = [(1, 6, 3, 5), (10, 3, 1, 1)]
    compare_exactly(lambda m, x, w: m.nn.functional.conv2d(x, w, groups=2), shapes, seed, spoil=True)
    compare_exactly(lambda m, x, w: m.nn.functional.linear(x, w), [(5, 3), (7, 3)], seed, spoil=True)


def ones_before_a_closed_page(*shape):
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.int16)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    last = pages[: mmap.PAGESIZE // 2][-np.prod(shape) :]
    return flow.from_numpy(last.reshape(shape)).view(flow.bfloat16).fill_(1)


def test_nothing_is_read_past_the_end(either):
    left, right = ones_before_a_closed_page(5, 7), ones_before_a_closed_page(7, 3)
    turned_left, turned_right = ones_before_a_closed_page(7, 5).T, ones_before_a_closed_page(3, 7).T
    for product in (left @ right, left @ turned_right, turned_left @ right):
        assert product.tolist() == [[7] * 3] * 5


def test_paired_convolutions_make_no_float32_copies(paired, monkeypatch):
    temporaries, compile = {}, Program.compile
    monkeypatch.setattr(
        Program, "compile", lambda self: temporaries.update({self.name: sum(self.temporaries)}) or compile(self)
    )
    x, w = (
        flow.ones(shape, dtype=flow.bfloat16).to(memory_format=flow.channels_last).requires_grad_()
        for shape in [(2, 64, 7, 7), (64, 64, 3, 3)]
    )
    result = convolve(flow, x, w)
    result.backward(result.detach())
    assert [temporaries[name] for name in ("convolution", "transposed_convolution", "convolution_weight_grad")] == [
        0
    ] * 3


def test_a_graph_fuses_epilogues(either, monkeypatch):
    def block(x, w, bias):
        result = flow.nn.functional.conv2d(x, w, bias, 1, 1).relu()
        return result, result.sum((0, 2, 3))

    generator = np.random.default_rng(0)
    shapes = [(2, 63, 9, 7), (61, 63, 3, 3), (61,)]
    inputs = [flow.tensor(generator.integers(-12, 13, shape), dtype=flow.bfloat16) for shape in shapes]
    expected, epilogues, merge = [each.tolist() for each in block(*inputs)], [], Epilogue.merge
    monkeypatch.setattr(Epilogue, "merge", lambda self, *rest: epilogues.append(self) or merge(self, *rest))
    assert [each.tolist() for each in flow.compile(block)(*inputs)] == expected
    assert {each.form.stored for each in epilogues} == {(flow.bfloat16,)}


def test_the_inner_loops_for_zen_are_only_loads_and_dot_products():
    tile, rounding = choose_tile(ZEN, flow.bfloat16, 64), Form(Formula((), (0,)), (), (flow.bfloat16,))
    with cross_compiling(ZEN):
        forward = kernels.product(tile, flow.bfloat16, 2, 1, True, False, rounding, False)
        weight_gradient = transposed_product(tile, flow.bfloat16, flow.bfloat16, 2, 2, False, False, rounding)
    for kernel in (forward, weight_gradient):
        loops = re.findall(r"^(\.LBB\w+):\n((?:\t[^j].*\n)+)\tj\w+\t\1$", kernel.assembly(), re.MULTILINE)
        body = max((body for _, body in loops), key=lambda body: body.count("vdpbf16ps"))
        assert body.count("vdpbf16ps") == UNROLLED * tile.rows * tile.vectors
        assert body.count("\tv") == UNROLLED * (tile.rows * tile.vectors + tile.rows + tile.vectors)
        assert "%rsp" not in body


def test_each_way_of_multiplying_has_its_own_cache_entry():
    symbols = set()
    for change in ({}, {"pair_instruction": None}, {"multiplies_pairs": False}, {"cpu": "znver5"}):
        target = dataclasses.replace(ZEN, **change)
        with cross_compiling(target):
            tile = choose_tile(target, flow.bfloat16, 16)
            symbols.add(transposed_product(tile, flow.bfloat16, flow.float32, 0, 2).symbol)
    assert len(symbols) == 4


def test_rounding_matches_pytorch_at_every_tie():
    lows = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | lows).view(np.float32)
    expected = torch.tensor(values).bfloat16().float().numpy()
    for convert in (lambda x: x.bfloat16().float(), flow.compile(lambda x: x.bfloat16().float())):
        np.testing.assert_array_equal(convert(flow.tensor(values)).numpy(), expected)


@pytest.mark.parametrize(
    ("features", "pairs"), [([], False), (["avx512bf16"], True), (["avx512bf16", "amx-bf16"], False)]
)
def test_pairs_are_the_default_where_they_are_faster(features, pairs, monkeypatch):
    monkeypatch.delenv("BRAIDFLOW_CPU_TARGET", raising=False)
    monkeypatch.delenv("BRAIDFLOW_BFLOAT16_PAIRS", raising=False)
    monkeypatch.setattr(llvm, "get_process_triple", lambda: ZEN.triple)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: llvm.FeatureMap.fromkeys(["avx512vl", *features], True))
    target = host_target.__wrapped__()
    assert (target.multiplies_pairs, target.pair_instruction) == (pairs, "vdpbf16ps" if features else None)
