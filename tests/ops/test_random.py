import copy
import math
import pickle
import threading

import numpy as np
import pytest
import torch

import braidflow as flow
import braidflow.nn.functional as F
from braidflow.tensor import layouts
from tests.ops.table import FLOATS
from tests.support import to_array

COUNT = 40_000


@pytest.fixture(autouse=True)
def seeded():
    flow.manual_seed(0)
    torch.manual_seed(0)


def assert_same_distribution(ours, theirs):
    """The two-sample Kolmogorov-Smirnov test, at a significance of 1e-4."""
    ours, theirs = (np.sort(to_array(each).astype(np.float64).ravel()) for each in (ours, theirs))
    points = np.concatenate([ours, theirs])
    first, second = (np.searchsorted(each, points, side="right") / len(each) for each in (ours, theirs))
    assert np.abs(first - second).max() < math.sqrt(-math.log(5e-5) / 2 * (1 / len(ours) + 1 / len(theirs)))


def weights(m):
    return m.tensor([0.1, 0.0, 3.0, 1.0, 0.5]).expand(COUNT, 5)


DRAWS = {
    "rand": lambda m, x: m.rand_like(x),
    "randn": lambda m, x: m.randn_like(x),
    "randint": lambda m, x: m.randint_like(x, -3, 40),
    "uniform": lambda m, x: x.uniform_(-2, 5),
    "normal": lambda m, x: x.normal_(3, 0.5),
    "normal_of_tensors": lambda m, x: m.normal(x + 2, x[:1] + 3),
    "log_normal": lambda m, x: x.log_normal_(0.5, 0.7),
    "exponential": lambda m, x: x.exponential_(2.5),
    "cauchy": lambda m, x: x.cauchy_(1, 2),
    "geometric": lambda m, x: x.geometric_(0.3),
    "bernoulli": lambda m, x: x.bernoulli_(0.2),
    "bernoulli_of_tensor": lambda m, x: m.bernoulli(x + 0.7),
    "random": lambda m, x: x.random_(),
    "poisson": lambda m, x: m.poisson(x + 4.5),
}
INDEX_DRAWS = {
    "wide_integers": lambda m: m.empty(COUNT, dtype=m.int64).random_(),
    "all_integers": lambda m: m.empty(COUNT, dtype=m.int64).random_(-(2**63), None),
    "bytes": lambda m: m.empty(COUNT, dtype=m.uint8).random_(),
    "booleans": lambda m: m.empty(COUNT, dtype=m.bool).random_(),
    "with_replacement": lambda m: m.multinomial(weights(m)[0], COUNT, True),
    "one_category": lambda m: m.multinomial(weights(m), 1),
    "without_replacement": lambda m: m.multinomial(weights(m), 3)[:, 1],
    "permutation_steps": lambda m: m.randperm(COUNT).diff(),
    "gumbel_soft": lambda m: m.nn.functional.gumbel_softmax(weights(m), 0.7)[:, 3],
    "gumbel_hard": lambda m: m.nn.functional.gumbel_softmax(weights(m), hard=True).round()[:, 2],
    "alpha_dropout": lambda m: m.nn.functional.alpha_dropout(m.ones(COUNT), 0.3, True).round(decimals=4),
}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_distributions(name, dtype):
    ours, theirs = (DRAWS[name](m, m.zeros(COUNT, dtype=getattr(m, dtype))) for m in (flow, torch))
    assert ours.dtype is getattr(flow, dtype)
    assert_same_distribution(ours, theirs)


@pytest.mark.parametrize("name", INDEX_DRAWS)
def test_further_distributions(name):
    assert_same_distribution(INDEX_DRAWS[name](flow), INDEX_DRAWS[name](torch))


def test_neighbours_calls_and_seeds_are_uncorrelated():
    first, second = to_array(flow.randn(COUNT + 1)), to_array(flow.randn(COUNT))
    reseeded = to_array(flow.randn(COUNT, generator=flow.Generator().manual_seed(1)))
    correlations = np.corrcoef([first[:-1], first[1:], second, reseeded])
    assert np.abs(correlations - np.eye(4)).max() < 4 / math.sqrt(COUNT)


@pytest.mark.parametrize("dtype", FLOATS)
def test_uniform_excludes_its_upper_bound(dtype):
    dtype = getattr(flow, dtype)
    high = 1 + 2 * flow.finfo(dtype).eps
    assert set(flow.empty(1000, dtype=dtype).uniform_(1, high).tolist()) == {1, (1 + high) / 2}
    assert to_array(flow.rand(COUNT, dtype=dtype)).max() < 1


def test_values_ignore_layout_and_thread_count():
    shape, threads = (3, 19, 40, 41), flow.get_num_threads()
    expected = to_array(flow.randn(shape))
    private = flow.empty(shape)
    layouts.rearrange(private, (0, 2, 3, 1))
    try:
        for count, target in enumerate([private, flow.empty(41, 40, 19, 3, 2)[..., 1].permute(3, 2, 1, 0)], 1):
            flow.set_num_threads(2 * count - 1)
            flow.manual_seed(0)
            np.testing.assert_array_equal(to_array(target.normal_()), expected)
    finally:
        flow.set_num_threads(threads)


def test_state_round_trips():
    generator = flow.Generator().manual_seed(-5)
    flow.rand(3, generator=generator)
    assert generator.initial_seed() == 2**64 - 5
    flow.set_rng_state(generator.get_state())
    copies = [None, pickle.loads(pickle.dumps(generator)), copy.deepcopy(generator), generator.clone_state()]
    expected = flow.randperm(50, generator=generator).tolist()
    assert sorted(expected) == list(range(50))
    assert [flow.randperm(50, generator=each).tolist() for each in copies] == [expected] * 4
    assert flow.seed() == flow.initial_seed() != flow.seed()


def test_fork_rng_leaves_the_stream_alone():
    with flow.random.fork_rng(devices=[0]):
        inside = flow.rand(3).tolist()
    with flow.random.fork_rng(enabled=False):
        assert flow.rand(3).tolist() == inside
    assert flow.rand(3).tolist() != inside


def test_bad_states_and_seeds():
    for error, action in [
        (TypeError, lambda: flow.set_rng_state(flow.zeros(16))),
        (RuntimeError, lambda: flow.set_rng_state(flow.zeros(5056, dtype=flow.uint8))),
        (ValueError, lambda: flow.manual_seed(2**64)),
        (RuntimeError, lambda: flow.Generator().manual_seed(1.5)),
        (TypeError, lambda: flow.rand(1, generator=3)),
    ]:
        with pytest.raises(error):
            action()


def test_threads_never_share_a_draw():
    values = []

    def work():
        values.extend([flow.rand((), dtype=flow.float64).item() for _ in range(200)])

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(values)) == 800


def test_meta_tensors_draw_nothing():
    state = flow.get_rng_state().tolist()
    assert flow.randn(2, 3, device="meta").uniform_().is_meta and flow.randperm(4, device="meta").is_meta
    assert flow.get_rng_state().tolist() == state


@pytest.mark.parametrize("inplace", [False, True])
def test_dropout_and_its_gradient_share_a_mask(inplace):
    x = flow.ones(4, 19, 20, 21)
    layouts.rearrange(x, (0, 2, 3, 1))
    y = F.dropout(x.requires_grad_() * 1, 0.25, inplace=inplace)
    assert y._layout is x._layout
    y.backward(flow.ones(y.shape))
    values = to_array(y)
    np.testing.assert_array_equal(to_array(x.grad), values)
    np.testing.assert_allclose(np.unique(values), [0, 4 / 3])
    assert abs((values == 0).mean() - 0.25) < 0.01


@pytest.mark.parametrize(
    ("name", "shape", "leading"),
    [
        ("dropout1d", (20, 30, 5), 2),
        ("dropout1d", (600, 5), 1),
        ("dropout2d", (20, 30, 2, 3), 2),
        ("dropout3d", (600, 2, 3, 2), 1),
        ("feature_alpha_dropout", (20, 30, 2, 3), 2),
    ],
)
def test_channels_drop_whole(name, shape, leading):
    channels = to_array(getattr(F, name)(flow.ones(shape), 0.3, True)).reshape(math.prod(shape[:leading]), -1)
    assert (channels == channels[:, :1]).all()
    assert abs((channels <= 0).mean() - 0.3) < 0.07
