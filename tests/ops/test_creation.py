import threading

import pytest
import torch

import braidflow as flow
from tests.ops.exchange_support import DTYPE_NAMES, assert_same_outcome


@pytest.mark.parametrize("size", [(-1,), (2**64,), (2**40, 2**40), (2.5,)])
@pytest.mark.parametrize("factory", ["empty", "zeros", "ones", "Tensor"])
def test_impossible_sizes_raise_at_the_call(factory, size):
    with pytest.raises((RuntimeError, TypeError)):
        getattr(flow, factory)(*size)
    flow.synchronize()


@pytest.mark.parametrize(
    "function",
    [
        lambda m: m.zeros(),
        lambda m: m.zeros(-1),
        lambda m: m.zeros(2**64),
        lambda m: m.zeros(2**40, 2**40),
        lambda m: m.zeros(2, layout=m.strided).layout == m.strided,
        lambda m: m.full((2,), 3),
        lambda m: m.full((2,), 300, dtype=m.uint8),
        lambda m: m.ones(1, dtype=m.int8).new_full((2,), 3, dtype=None),
        lambda m: m.ones(1).new_zeros(2, 3, dtype=m.bool),
        lambda m: m.full_like(m.ones(2, 3).t(), 2, layout=m.strided),
        lambda m: m.scalar_tensor(2),
        lambda m: (m.is_tensor([]), m.numel(m.ones(2, 3)), m.is_floating_point(m.ones(1))),
        lambda m: m.numel([1]),
    ],
)
def test_as_in_pytorch(function):
    assert_same_outcome(function)


@pytest.mark.parametrize("name", DTYPE_NAMES)
def test_limits(name):
    assert_same_outcome(lambda m: [getattr(m.finfo(getattr(m, name)), key) for key in "bits min max eps tiny".split()])
    assert_same_outcome(lambda m: repr(m.finfo(getattr(m, name))))
    assert_same_outcome(lambda m: [getattr(m.iinfo(getattr(m, name)), key) for key in "bits min max dtype".split()])


def test_a_sparse_layout_is_refused():
    with pytest.raises(NotImplementedError, match="strided"):
        flow.zeros(2, layout=flow.sparse_coo)


def test_the_default_dtype_reaches_ops_that_have_run_before():
    def results(m):
        return m.tensor(1.5), m.zeros(1), m.Tensor([1]), m.tensor([1]) * 0.5, m.tensor([1]) / 2

    assert_same_outcome(results)
    try:
        for library in (flow, torch):
            library.set_default_dtype(library.float64)
        assert_same_outcome(results)
    finally:
        for library in (flow, torch):
            library.set_default_dtype(library.float32)
    assert_same_outcome(results)


def test_the_default_device_belongs_to_a_block_and_a_thread():
    elsewhere = []
    with flow.device("meta"):
        assert flow.zeros(2**40).is_meta and flow.tensor([1]).is_meta and flow.ones(1, device="cpu").is_cpu
        thread = threading.Thread(target=lambda: elsewhere.append(flow.ones(1)))
        thread.start()
        thread.join()
    assert elsewhere[0].is_cpu and flow.ones(1).is_cpu
    flow.set_default_device("meta")
    try:
        assert flow.ones(1).device == flow.get_default_device() == flow.device("meta")
    finally:
        flow.set_default_device(None)


@pytest.mark.parametrize("dtype", ["int8", "int64", "float64"])
@pytest.mark.parametrize(
    "make",
    [
        lambda m, out: m.zeros(2, out=out),
        lambda m, out: m.eye(2, out=out),
        lambda m, out: m.full((2,), 2.1, out=out),
        lambda m, out: m.linspace(0, 1.1, 2, out=out),
        lambda m, out: m.arange(0.0, 3.0, out=out),
        lambda m, out: m.randint(300, 301, (2,), out=out),
    ],
)
def test_factories_compute_in_their_destinations_type(make, dtype):
    assert_same_outcome(lambda m: make(m, m.empty(0, dtype=getattr(m, dtype))))


def test_a_normal_around_a_tensor_takes_a_destination():
    assert_same_outcome(lambda m: m.normal(m.ones(2), 0.0, out=m.empty(2)))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("bounds", [(0, 2, 0.5), (0, 4, 1.5), (0.5, 3, 1), (0, 2.5, 1)])
def test_integer_ranges_between_fractions(bounds, dtype):
    assert_same_outcome(lambda m: m.arange(*bounds, dtype=getattr(m, dtype)))
