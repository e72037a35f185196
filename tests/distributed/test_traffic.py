"""Training steps follow one process, and move only what they must."""

import contextlib
import copy
from unittest import mock

import numpy as np

import braidflow as flow
from braidflow import nn
from braidflow.nn import functional as F
from braidflow.runtime import communicator
from braidflow.sbp import broadcast, split
from braidflow.sharding.boxing import Kind
from tests.distributed.ranks import run_ranks

WIDTH, HEADS, CHARACTERS, CONTEXT = 8, 2, 11, 5


@contextlib.contextmanager
def traffic():
    """Gives a list of each collective's kind and shape, which is filled at the end."""
    found = []
    with mock.patch.object(communicator, "submit", wraps=communicator.submit) as submit:
        yield found
    for call in submit.call_args_list:
        kind, _, signature = call.args[:3]
        shape = signature.split("(")[1].split(")")[0].replace(",", " ")
        found.append((Kind(kind), tuple(map(int, shape.split()))))


def all_reduces(found):
    assert all(kind is Kind.ALL_REDUCE for kind, _ in found), found
    return sorted(shape for _, shape in found)


def spread(tensor, sbp):
    return tensor.to_global(flow.placement.all("cpu"), broadcast).to_global(sbp=sbp)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.characters, self.positions = nn.Embedding(CHARACTERS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.first, self.second, self.last = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.project, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, CHARACTERS)

    def forward(self, codes, targets):
        x = self.characters(codes) + self.positions.weight
        query, key, value = self.project(self.first(x)).unflatten(-1, (HEADS, 3, -1)).permute(3, 0, 2, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, dropout_p=0.2, is_causal=True)
        x = x + F.dropout(self.merge(attended.transpose(1, 2).flatten(2)), 0.2)
        x = x + self.down(F.dropout(F.gelu(self.up(self.second(x))), 0.2))
        return F.cross_entropy(self.head(self.last(x)).transpose(1, 2), targets)


def step(model, data):
    flow.manual_seed(1)
    loss = model(*data)
    loss.backward()
    return loss


def compare(model, twin, data, sbp, compiled, tolerance=1e-10):
    """The collectives of the model's step, whose results must be the local twin's."""
    given = [spread(each, sbp) for each in data]
    with traffic() as found:
        loss = step(flow.compile(model, fullgraph=True) if compiled else model, given)
    np.testing.assert_allclose(loss.item(), step(twin, data).item(), rtol=tolerance)
    for own, other in zip(model.parameters(), twin.parameters()):
        np.testing.assert_allclose(own.grad.numpy(), other.grad.numpy(), atol=tolerance)
    for own, other in zip(model.buffers(), twin.buffers()):
        np.testing.assert_allclose(own.numpy(), other.numpy(), atol=tolerance)
    return found


def twins(make, element=flow.float64):
    flow.manual_seed(0)
    twin = make().to(element)
    return copy.deepcopy(twin).to_global(flow.placement.all("cpu"), broadcast), twin


def data_parallel_gpt(compiled):
    model, twin = twins(GPT)
    found = compare(model, twin, flow.randint(CHARACTERS, (2, 2, CONTEXT)), split(0), compiled)
    sizes = sorted(np.prod(shape) for shape in all_reduces(found))
    # The loss travels with its divisor.
    assert sizes == sorted([2, *(each.numel() for each in twin.parameters())]), found


def tensor_parallel_gpt(compiled):
    model, twin = twins(GPT)
    for layer in (model.characters, model.project, model.up):
        layer.to_global(sbp=split(0))
    for layer in (model.merge, model.down):
        layer.weight = nn.Parameter(layer.weight.detach().to_global(sbp=split(1)))
    found = compare(model, twin, flow.randint(CHARACTERS, (2, 3, CONTEXT)), broadcast, compiled)
    # One for the embedding, and one in each direction for the attention and for the feed-forward layers.
    assert all_reduces(found) == [(3, CONTEXT, WIDTH)] * 5, found


class CNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.second, self.head = nn.Conv2d(4, 6, 3), nn.Linear(6, 5)

    def forward(self, images, labels):
        x = F.dropout2d(F.max_pool2d(self.norm(self.first(images)).relu(), 2), 0.2)
        return F.cross_entropy(self.head(F.adaptive_avg_pool2d(self.second(x).relu(), 1).flatten(1)), labels)


def images(element):
    return flow.randn(2, 3, 8, 8, dtype=element), flow.randint(5, (2,))


def data_parallel_cnn(compiled):
    model, twin = twins(CNN, flow.float32)
    found = compare(model, twin, images(flow.float32), split(0), compiled, 1e-5)
    # The norm has one in each direction, and the second gives its parameters' gradients too.
    summed = [each.shape for layer in (twin.first, twin.second, twin.head) for each in layer.parameters()]
    assert all_reduces(found) == sorted([(2,), (2, 4), (2, 4), *summed]), found


def tensor_parallel_cnn(compiled):
    model, twin = twins(CNN)
    for layer in (model.first, model.norm):
        for name in {"weight", "bias", "running_mean", "running_var"} & {*layer.state_dict()}:
            own = getattr(layer, name)
            cut = own.detach().to_global(sbp=split(0))
            setattr(layer, name, nn.Parameter(cut) if own.requires_grad else cut)
    model.second.weight = nn.Parameter(model.second.weight.detach().to_global(sbp=split(1)))
    assert all_reduces(compare(model, twin, images(flow.float64), broadcast, compiled)) == [(2, 6, 2, 2)]


def steps(*names):
    for name in names:
        for compiled in (False, True):
            globals()[name](compiled)


def test_data_parallel_steps_with_an_empty_shard():
    run_ranks(3, steps, "data_parallel_gpt", "data_parallel_cnn")


def test_tensor_parallel_steps():
    run_ranks(2, steps, "tensor_parallel_gpt", "tensor_parallel_cnn")
