"""A graph's steps follow the same steps taken eagerly."""

import copy

import pytest

import braidflow as flow
from braidflow import nn
from tests.graph.support import Trainer, assert_close, eager_step


def perceptron():
    return nn.Sequential(nn.Linear(12, 40), nn.ReLU(), nn.Linear(40, 33), nn.GELU(), nn.Linear(33, 5)), (16, 12)


def convolutional():
    layers = [nn.Conv2d(3, 20, 3, padding=1), nn.BatchNorm2d(20), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(20, 70, 3, 2, bias=False), nn.BatchNorm2d(70), nn.SiLU(), nn.Dropout(0.2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(70 * 4, 5)), (16, 3, 12, 12)


def residual():
    return flow.models.resnet18(num_classes=5), (16, 3, 40, 40)


OPTIMIZERS = {
    "sgd": lambda parameters: flow.optim.SGD(parameters, 1e-3, momentum=0.9, weight_decay=0.01),
    "adamw": lambda parameters: flow.optim.AdamW(parameters, 1e-3, eps=1e-2),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("network", [perceptron, convolutional, residual])
@pytest.mark.parametrize("compiler", ["graph", "compile"])
def test_steps_follow_eager(compiler, network, optimizer):
    flow.manual_seed(0)
    model, shape = network()
    model.double()
    twin = copy.deepcopy(model)
    own, other = OPTIMIZERS[optimizer](model.parameters()), OPTIMIZERS[optimizer](twin.parameters())
    graph, compiled = Trainer(model, own), flow.compile(model, fullgraph=True)
    for step in range(4):
        inputs, labels = flow.randn(shape, dtype=flow.float64), flow.randint(5, shape[:1])
        flow.manual_seed(step)
        loss = graph(inputs, labels) if compiler == "graph" else eager_step(compiled, own, inputs, labels)
        flow.manual_seed(step)
        assert_close(loss, eager_step(twin, other, inputs, labels))
    assert_close(model.state_dict(), twin.state_dict())


def test_twenty_steps_of_resnet50_follow_eager():
    """With the default initialisation so small a batch is chaotic: one rounding error changes the 16th loss by 4%."""
    flow.manual_seed(0)
    model = flow.models.resnet50(num_classes=10, zero_init_residual=True).double()
    twin = copy.deepcopy(model)
    own, other = (flow.optim.SGD(each.parameters(), 1e-3, momentum=0.9) for each in (model, twin))
    graph = Trainer(model, own)
    inputs, labels = flow.randn(4, 3, 40, 40, dtype=flow.float64), flow.arange(4)
    losses = [(graph(inputs, labels).item(), eager_step(twin, other, inputs, labels).item()) for _ in range(20)]
    compiled, eager = zip(*losses)
    assert compiled == pytest.approx(eager, rel=1e-9)
    assert compiled[-1] < compiled[0] / 2
