import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow.core.dtypes import dtype
from tests.ops.exchange_support import DTYPE_NAMES


@pytest.fixture(autouse=True)
def same_names_and_default_options(monkeypatch):
    # The library's name has another length, which moves line breaks.
    monkeypatch.setattr(dtype, "__repr__", lambda self: f"torch.{self.name}")
    yield
    for library in (flow, torch):
        library.set_printoptions(profile="default")


def random_values(random):
    shapes = [
        (),
        (1,),
        (7,),
        (40,),
        (1200,),
        (3, 4),
        (2, 30),
        (40, 40),
        (2, 3, 4),
        (7, 2, 90),
        (2, 1, 2, 2),
        (0,),
        (2, 0),
    ]
    values = np.asarray(random.normal(size=shapes[random.integers(len(shapes))]))
    values += 5 * random.integers(2)
    values *= 10.0 ** random.choice([-6, -2, 0, 0, 1, 3, 9])
    if random.random() < 0.3:
        values = np.asarray(values.round())
    if random.random() < 0.3:
        special = random.choice([0.0, -0.0, np.nan, np.inf, -np.inf], values.shape)
        values = np.where(random.random(values.shape) < random.choice([0.3, 1]), special, values)
    return values


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": 2, "linewidth": 40},
        {"precision": 0},
        {"sci_mode": True},
        {"sci_mode": False},
        {"threshold": 5, "edgeitems": 1},
        {"threshold": 5, "edgeitems": 0},
        {"profile": "short"},
        {"profile": "full", "linewidth": 200},
    ],
    ids=str,
)
def test_random_tensors_print_as_in_pytorch(options):
    random = np.random.default_rng(0)
    for library in (flow, torch):
        library.set_printoptions(**options)
    for _ in range(120):
        name = random.choice(["float32"] * 8 + DTYPE_NAMES)
        expected = torch.tensor(random_values(random)).to(getattr(torch, name))
        assert repr(flow.from_dlpack(expected)) == repr(expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.ones(2, requires_grad=True),
        lambda m: m.ones(17, dtype=m.float64, requires_grad=True) * 2,
        lambda m: m.ones(2, 3, device="meta"),
        lambda m: m.ones(0, device="meta", dtype=m.int64),
        lambda m: m.ones((), device="meta", dtype=m.bool),
        lambda m: m.nn.Parameter(m.ones(2, 2)),
        lambda m: m.ones(2, 2).as_subclass(type("Image", (m.Tensor,), {})),
        lambda m: m.ones(1).expand(10**6, 10**6),
    ],
)
def test_remarks(make):
    assert str(make(flow)) == str(make(torch))
