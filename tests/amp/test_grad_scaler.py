import copy
import math
import pickle

import pytest
import torch

import braidflow as flow
from braidflow import nn
from tests.support import assert_matches

# Factors of the loss, step by step.
FACTORS = [1, 1, math.inf, 1, 1, 1, math.nan, 1e38, 1, 1, 1]


@pytest.mark.parametrize("enabled", [True, False])
def test_it_follows_pytorch(enabled):
    def program(m):
        first, second = (m.tensor([1.0, -2.0], requires_grad=True) for _ in range(2))
        optimizers = m.optim.SGD([first], 0.1, momentum=0.9), m.optim.Adam([second], 0.1)
        scaler, seen = m.amp.GradScaler("cpu", 100.0, 3.0, 0.3, 2, enabled), []
        for index, factor in enumerate(FACTORS):
            first.grad = second.grad = None
            m.autograd.backward(scaler.scale([first.square().sum() * factor, second.square().sum()]))
            scaler.unscale_(optimizers[1])
            m.nn.utils.clip_grad_norm_([second], 2.5)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update({4: 7.0, 8: m.tensor(9.0)}.get(index))
            seen.append([first.clone(), second.clone(), scaler.get_scale(), scaler.state_dict()])
        return seen

    assert_matches(program(flow), program(torch))


def ready(m, dtype="float32", **options):
    weight = m.ones(2, dtype=getattr(m, dtype), requires_grad=True)
    scaler = m.amp.GradScaler("cpu", 4.0, **options)
    scaler.scale(weight.sum()).backward()
    return scaler, m.optim.SGD([weight], 0.5)


@pytest.mark.parametrize("m", [flow, torch])
@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda scaler, optimizer: [scaler.unscale_(optimizer), scaler.unscale_(optimizer)], RuntimeError),
        (lambda scaler, optimizer: [scaler.step(optimizer), scaler.unscale_(optimizer)], RuntimeError),
        (lambda scaler, optimizer: [scaler.step(optimizer), scaler.step(optimizer)], RuntimeError),
        (lambda scaler, optimizer: [optimizer.zero_grad(), scaler.step(optimizer)], AssertionError),
        (lambda scaler, optimizer: scaler.step(optimizer, closure=print), RuntimeError),
        (lambda scaler, optimizer: scaler.update(), AssertionError),
        (lambda scaler, optimizer: scaler.scale(3), ValueError),
        (lambda scaler, optimizer: scaler.load_state_dict({}), RuntimeError),
        (lambda scaler, optimizer: scaler.load_state_dict({"scale": 1.0}), KeyError),
        (lambda scaler, optimizer: type(scaler)("cpu", growth_factor=1.0), AssertionError),
        (lambda scaler, optimizer: type(scaler)("cpu", backoff_factor=1.0), AssertionError),
    ],
)
def test_misuse(m, misuse, error):
    with pytest.raises(error):
        misuse(*ready(m))


@pytest.mark.parametrize("m", [flow, torch])
def test_float16_parameters_are_refused(m):
    scaler, optimizer = ready(m, "float16")
    with pytest.raises(ValueError, match="FP16"):
        scaler.step(optimizer)


@pytest.mark.parametrize("scale", [0, -1, math.nan, 1e39])
def test_bad_scales(scale):
    for make in (flow.amp.GradScaler, flow.amp.StaticGradScaler):
        with pytest.raises(ValueError, match="loss scale"):
            make(scale)


def test_spellings_and_state():
    theirs = torch.amp.GradScaler("cpu", 8.0, 4.0, 0.25, 7)
    assert flow.amp.GradScaler(8, 4.0, 0.25, 7).state_dict() == theirs.state_dict()
    scaler = flow.amp.GradScaler()
    tensor = scaler.scale_tensor()
    scaler.load_state_dict(theirs.state_dict())
    assert scaler.scale_tensor() is tensor and (tensor.shape, tensor.dtype, tensor.item()) == ((), flow.float32, 8)
    for each in (scaler, theirs):
        each.set_growth_factor(5.0), each.set_backoff_factor(0.125), each.set_growth_interval(3)
    assert (scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()) == (5, 0.125, 3)
    assert pickle.loads(pickle.dumps(scaler)).state_dict() == theirs.state_dict()
    with pytest.warns(UserWarning, match="CUDA"):
        assert not flow.amp.GradScaler("cuda").is_enabled()


@pytest.mark.parametrize(("scale", "overflows"), [(2.0**127, False), (2.0**-126, True)])
def test_the_scale_stays_usable(scale, overflows):
    scaler = flow.amp.GradScaler(scale, growth_interval=1)
    scaler.adjust(overflows)
    assert scaler.get_scale() == scale


def test_a_static_scale_saves_small_float16_gradients():
    def gradient(scaler):
        weight = flow.ones(1, 1, requires_grad=True)
        with flow.autocast("cpu", flow.float16):
            loss = (weight @ flow.ones(1, 1)).float().sum() * 2**-30
        scaler.scale(loss).backward()
        scaler.step(flow.optim.SGD([weight], 1))
        scaler.update()
        return weight.grad.item()

    assert [gradient(flow.amp.StaticGradScaler(scale)) for scale in (1, 2**20)] == [0, 2**-30]


class Training(nn.Graph):
    def __init__(self, scaler, narrow):
        super().__init__()
        flow.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 3))
        self.optimizer, self.scaler, self.narrow = flow.optim.SGD(self.model.parameters(), 0.2, 0.5), scaler, narrow
        self.add_optimizer(self.optimizer)
        self.set_grad_scaler(scaler)
        self.config.enable_amp(dtype=narrow)

    def loss(self, x, factor):
        scores = self.model(x)
        assert scores.dtype is self.narrow
        return nn.functional.cross_entropy(scores, flow.arange(12) % 3) * factor

    def build(self, x, factor):
        loss = self.loss(x, factor)
        loss.backward()
        return loss

    def eagerly(self, x, factor):
        self.optimizer.zero_grad()
        with flow.autocast("cpu", self.narrow):
            loss = self.loss(x, factor)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss


def train(step, graph, factors):
    x = flow.arange(96.0).view(12, 8).square().sin()
    return [
        (step(x, flow.tensor(float(factor))).item(), graph.model[0].weight.tolist(), graph.scaler.get_scale())
        for factor in factors
    ]


@pytest.mark.parametrize(("narrow", "tolerance"), [(flow.float16, 4e-3), (flow.bfloat16, 3e-2)])
@pytest.mark.parametrize("dynamic", [True, False])
def test_a_graph_follows_eager(dynamic, narrow, tolerance):
    scaler = flow.amp.GradScaler(256, growth_interval=2) if dynamic else flow.amp.StaticGradScaler(256)
    factors = FACTORS if dynamic else [1] * 8
    graph, eager = Training(scaler, narrow), Training(copy.deepcopy(scaler), narrow)
    ours, expected = train(graph, graph, factors), train(eager.eagerly, eager, factors)
    for (loss, weight, scale), other in zip(ours, expected):
        assert loss == pytest.approx(other[0], rel=tolerance, nan_ok=True) and scale == other[2]
        flow.testing.assert_close(flow.tensor(weight), flow.tensor(other[1]), rtol=0, atol=tolerance)
    assert ours[-1][0] < 0.8 * ours[0][0]
    assert [now[1] == before[1] for before, now in zip(ours, ours[1:])] == [factor != 1 for factor in factors[1:]]


@pytest.mark.parametrize("make", [lambda scale: flow.amp.GradScaler(scale, 2.0, 0.5, 2), flow.amp.StaticGradScaler])
def test_a_graph_resumes_from_its_state(make):
    first, second = Training(make(256), flow.float16), Training(make(2.0**-30), flow.float16)
    train(first, first, [1, 1, 1])
    train(second, second, [1])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert train(second, second, [1, 1, 1]) == train(first, first, [1, 1, 1])
