"""cuBLAS's arguments, evaluated by NumPy as its manual defines them, and the same products on a GPU.

The tests on OpenCL show that the right call is planned. They are no evidence that cuBLAS runs.
"""

import ctypes
import math
import threading
import types

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import braidflow as flow
from braidflow.backends.common.operand import Operand
from braidflow.backends.common.planner import build_program
from braidflow.backends.cuda import cublas, libraries
from braidflow.backends.cuda.libraries import blas
from braidflow.backends.drivers import driver_of
from braidflow.core.op import forget_plans
from braidflow.nn.functional import linear
from braidflow.ops.matmul import MATMUL

ELEMENTS = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
FLOATS = [flow.float16, flow.bfloat16, flow.float32, flow.float64]


def evaluate(memories, name, turns_first, turns_second, rows, columns, depth, alpha, *rest):
    """An address is an index into `memories`, which are bytes."""
    width = 4 if name == "cublasGemmStridedBatchedEx" else 3
    assert len(rest) + 7 == len(cublas.PARAMETERS[name])
    first, second, (beta, *result) = rest[:width], rest[width : 2 * width], rest[2 * width : 3 * width + 1]
    count, compute = rest[-3] if width == 4 else 1, rest[-2]
    assert compute in {0: (68, 77), 1: (70,)}.get(first[1], (68,))
    assert first[1] == second[1] and result[1] in (first[1], 1 if compute == 70 else 0)

    def matrix(shape, is_turned, address, element, leading, stride=0):
        height, length = shape[::-1] if is_turned else shape
        flat = memories[address].view(ELEMENTS[element])
        assert leading >= height > 0 and (count - 1) * stride + (length - 1) * leading + height <= flat.size
        steps = np.array([stride, 1, leading]) * flat.itemsize
        stored = np.ndarray((count, height, length), flat.dtype, memories[address], 0, steps)
        return stored.swapaxes(1, 2) if is_turned else stored

    scalar = ctypes.c_double if compute == 70 else ctypes.c_float
    assert [scalar.from_address(each).value for each in (alpha, beta)] == [1, 0]
    factors = matrix((rows, depth), turns_first, *first), matrix((depth, columns), turns_second, *second)
    matrix((rows, columns), False, *result)[:] = np.matmul(*(each.astype(np.float64) for each in factors))


def operand(shape, strides):
    return Operand(0, flow.float64, tuple(shape), tuple(strides))


def scattered(random, shape):
    """Mostly as a library likes it; otherwise with permuted dimensions, gaps and repeats."""
    order = [*range(len(shape) - 2), *random.permutation([-1, -2])]
    strides, step = [0] * len(shape), 1
    for dim in random.permutation(len(shape)) if random.random() < 0.2 else order[::-1]:
        if random.random() > (0.4 if 0 <= dim < len(shape) - 2 else 0.05):
            strides[dim] = step = step + int(random.random() < 0.15)
            step *= shape[dim]
    return operand(shape, strides), random.integers(-9, 10, step).astype(np.float64)


def test_the_arguments_give_the_product_for_any_strides():
    random, seen = np.random.default_rng(0), set()
    for _ in range(2000):
        *batch, rows, depth, columns = random.integers(1, 5, random.integers(3, 6)).tolist()
        pairs = scattered(random, [*batch, rows, depth]), scattered(random, [*batch, depth, columns])
        gemm, parts = blas.arrangement(pairs[0][0], pairs[1][0])

        def values(each, memory):
            return as_strided(memory, each.shape, [8 * stride for stride in each.strides])

        given = [memory if part is None else values(part, memory).flatten() for (_, memory), part in zip(pairs, parts)]
        expected = values(*pairs[0]) @ values(*pairs[1])
        result = np.full(expected.size, np.nan)
        call = cublas.gemm_call(gemm, cublas.Types(flow.float64, flow.float64, False), 1, 0, 2)
        evaluate([each.view(np.uint8) for each in (*given, result)], *call)
        np.testing.assert_array_equal(result.reshape(expected.shape), expected, str(pairs))
        seen |= {call[:3], tuple(part is None for part in parts)}
    # Both functions with each pair of transpositions, and each choice of what to copy.
    assert len(seen) == 8 + 4


@pytest.mark.parametrize(
    "left, right, batch",
    [
        (((5, 3), (1, 5)), ((3, 4), (1, 3)), 1),
        (((5, 3), (9, 1)), ((3, 4), (7, 1)), 1),
        (((2, 6, 5, 3), (90, 15, 3, 1)), ((2, 6, 3, 4), (0, 0, 1, 3)), 1),
        (((2, 6, 5, 3), (90, 15, 1, 5)), ((2, 6, 3, 4), (72, 12, 4, 1)), 12),
        (((6, 5, 3), (0, 3, 1)), ((6, 3, 4), (12, 4, 1)), 6),
        (((6, 5, 3), (3, 18, 1)), ((6, 3, 4), (0, 4, 1)), 6),
    ],
)
def test_transposed_sliced_and_shared_factors_are_not_copied(left, right, batch):
    gemm, parts = blas.arrangement(operand(*left), operand(*right))
    assert (gemm.batch, parts) == (batch, (None, None))


@pytest.mark.parametrize("size", [0, 2**31])
@pytest.mark.parametrize("dim", range(4))
def test_sizes_that_do_not_fit_are_declined_with_the_program_untouched(size, dim):
    batch, rows, depth, columns = [size if each == dim else 2 for each in range(4)]
    left, right = (
        operand(shape, (math.prod(shape[1:]), shape[2], 1)) for shape in [(batch, rows, depth), (batch, depth, columns)]
    )
    assert libraries.PRODUCTS["matmul"](types.SimpleNamespace(device=None), None, left, right) is NotImplemented


def test_a_leading_dimension_of_over_32_bits_is_copied_away():
    left = operand((2, 3), (2**31, 1))
    assert blas.arrangement(left, operand((3, 4), (4, 1)))[1] == (left, None)


@pytest.fixture
def calls():
    return []


@pytest.fixture(params=["opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, calls, monkeypatch):
    """The types of each of cuBLAS's calls go to `calls`. On OpenCL, NumPy stands in for it."""
    driver, on_gpu = driver_of(flow.empty(0, device=request.param).device), cublas.handle_of

    def on_host(gemm, kinds, *places):
        memories = [np.empty((buffer.size - offset) // 8 * 8 + 8, np.uint8) for buffer, offset in places]
        for memory, (buffer, offset) in zip(memories, places):
            driver.read(buffer, memory[: buffer.size - offset], offset)
        evaluate(memories, *cublas.gemm_call(gemm, kinds, 0, 1, 2))
        size = gemm.batch * gemm.rows * gemm.columns * kinds.result.itemsize
        driver.copy(places[2], (driver.constant_buffer(memories[2]), 0), size)

    def multiply(gemm, kinds, *places):
        calls.append(kinds)
        (on_host if request.param == "opencl" else on_gpu(driver).multiply)(gemm, kinds, *places)

    monkeypatch.setattr(driver, "products", libraries.PRODUCTS)
    monkeypatch.setattr(cublas, "handle_of", lambda _: types.SimpleNamespace(multiply=multiply))
    forget_plans()
    yield request.param
    forget_plans()


def compare(device, function, *shapes, dtype=flow.float32, compiled=False):
    """Sums of small integers are exact."""
    random = np.random.default_rng(0)
    inputs = [flow.tensor(random.integers(-3, 4, shape)).to(dtype) for shape in shapes]
    expected, run = function(*inputs), flow.compile(function) if compiled else function
    for _ in range(4 if compiled else 1):
        actual = run(*(each.to(device) for each in inputs))
        assert (actual.device.type, actual.dtype, actual.shape) == (device, expected.dtype, expected.shape)
        assert actual.cpu().tolist() == expected.tolist()


CASES = {
    "transposed": (lambda a, b: a.t() @ b.t(), (7, 5), (3, 7)),
    "misaligned": (lambda a, b: a[:, 1:] @ b[1:], (5, 8), (8, 3)),
    "batched": (flow.matmul, (2, 3, 5, 7), (2, 3, 7, 4)),
    "broadcast": (flow.matmul, (2, 1, 5, 7), (3, 7, 4)),
    "heads": (lambda a, b: a.transpose(1, 2) @ b.permute(0, 2, 3, 1), (2, 5, 3, 4), (2, 6, 3, 4)),
    "vector": (linear, (7,), (3, 7), (3,)),
}


@pytest.mark.parametrize("name", CASES)
def test_equals_the_cpu(name, device, calls):
    compare(device, *CASES[name])
    assert len(calls) == 1


def test_a_strided_destination_is_filled_by_a_copy(device, calls):
    matrix, destination = flow.arange(9.0).view(3, 3), flow.zeros(3, 3, device=device).t()
    factor = matrix.to(device)
    program = build_program(MATMUL, [factor._layout] * 2, (), [factor._layout], destination._layout)
    program.compile()((factor, factor, destination))
    assert calls and destination.tolist() == (matrix @ matrix).tolist()


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_type_with_and_without_a_bias(dtype, device, calls):
    compare(device, linear, (2, 5, 7), (3, 7), dtype=dtype)
    compare(device, linear, (2, 5, 7), (3, 7), (3,), dtype=dtype)
    assert [each.factors for each in calls] == [dtype] * 2


def test_a_16_bit_product_is_rounded_after_its_bias(device):
    input, weight, bias = (flow.tensor(each).bfloat16().to(device) for each in ([[256, 1]], [[1, 1]], [-256]))
    assert linear(input, weight, bias).item() == 1


@pytest.mark.parametrize("dtype", [flow.float32, flow.float16])
@pytest.mark.parametrize(
    "function",
    [lambda x, w, b, y: (linear(x, w, b) * y).relu(), lambda x, w, b, y: (x @ w.t() + b * y).sum(0)],
    ids=["epilogue", "reduction"],
)
def test_what_a_graph_fuses_follows_the_library(function, dtype, device, calls):
    compare(device, function, (5, 7), (3, 7), (3,), (5, 3), dtype=dtype, compiled=True)
    assert calls


def test_integers_and_empty_sums_take_the_generated_kernel(device, calls):
    compare(device, flow.matmul, (2, 3), (3, 2), dtype=flow.int64)
    compare(device, linear, (2, 0), (3, 0), (3,))
    assert not calls


def test_tf32_is_used_only_for_float32_and_when_allowed(device, calls, monkeypatch):
    for allowed, dtype in [(False, flow.float32), (True, flow.float32), (True, flow.float16), (False, flow.float32)]:
        monkeypatch.setattr(flow.backends.cuda.matmul, "allow_tf32", allowed)
        compare(device, flow.matmul, (2, 3), (3, 2), dtype=dtype)
    gemm = blas.gemm_for(*[operand((2, 2), (2, 1))] * 2)
    is_tf32 = [cublas.gemm_call(gemm, each, 0, 0, 0)[-2] == cublas.COMPUTE_32F_FAST_TF32 for each in calls]
    assert is_tf32 == [False, True, False, False]


def test_float32_keeps_its_last_bits(device):
    matrix = flow.full((256, 256), 1 + 2**-20)
    assert flow.equal((matrix.to(device) @ flow.eye(256).to(device)).cpu(), matrix)


def test_threads_share_the_library(device):
    """Long sums are split, which uses the workspace."""
    found = {}

    def work(number):
        left, right = flow.full((8, 4096), float(number)).to(device), flow.ones(4096, 8).to(device)
        multiply = flow.compile(lambda a, b: a @ b) if number % 2 else flow.matmul
        found[number] = {value for _ in range(10) for value in multiply(left, right).cpu().flatten().tolist()}

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert found == {number: {4096 * number} for number in range(4)}
