"""Training on global tensors follows one process."""

import copy

import numpy as np
import pytest

import braidflow as flow
from braidflow import nn
from braidflow.sbp import broadcast, split
from tests.distributed.ranks import run_ranks


class Trainer(nn.Graph):
    def __init__(self, model, optimizer):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer)

    def build(self, inputs, labels):
        loss = nn.functional.cross_entropy(self.model(inputs), labels)
        loss.backward()
        return loss


def train_on_a_square_mesh(mode):
    flow.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 10), nn.GELU(), nn.Linear(10, 6), nn.LayerNorm(6), nn.Linear(6, 3)).double()
    twin, mesh = copy.deepcopy(model), flow.placement("cpu", [[0, 1], [2, 3]])
    model.to_global(mesh, [broadcast, broadcast])
    model[0].to_global(sbp=[broadcast, split(0)])
    model[2].to_global(sbp=[broadcast, split(1)])
    optimizers = [flow.optim.Adam(each.parameters(), 0.05) for each in (model, twin)]
    graph, reference = Trainer(model, optimizers[0]), Trainer(twin, optimizers[1])
    compiled = Trainer(flow.compile(model, fullgraph=True) if mode == "compile" else model, optimizers[0])
    for _ in range(4):
        data = flow.randn(7, 6, dtype=flow.float64), flow.randint(3, (7,))
        spread = [each.to_global(mesh, [broadcast, broadcast]).to_global(sbp=[split(0), broadcast]) for each in data]
        if mode == "graph":
            loss = graph(*spread)
        else:
            optimizers[0].zero_grad()
            loss = compiled.build(*spread)
            optimizers[0].step()
        np.testing.assert_allclose(loss.item(), reference(*data).item(), rtol=1e-9)
    assert model[0].weight.to_local().shape == (5, 6)
    for own, other in zip(model.parameters(), twin.parameters()):
        np.testing.assert_allclose(own.detach().numpy(), other.detach().numpy(), atol=1e-7)


@pytest.mark.parametrize("mode", ["eager", "compile", "graph"])
def test_data_and_tensor_parallelism(mode):
    run_ranks(4, train_on_a_square_mesh, mode)
