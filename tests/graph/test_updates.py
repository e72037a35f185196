"""Updates that run inside the products that make their gradients."""

import copy
import functools
import math

import numpy as np
import pytest

import braidflow as flow
from braidflow import nn, optim
from braidflow.graph import encoding, pipeline
from tests.graph.support import Trainer, assert_close, compiled, eager_step
from tests.support import to_array

MOMENTUM = functools.partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01)


@pytest.fixture
def joined(monkeypatch):
    """The shapes of the parameters whose updates are joined."""
    shapes, join = [], pipeline.join_updates

    def spy(computation):
        result = join(computation)
        shapes.extend(tuple(node.outputs[0].meta.shape) for node in result.nodes if "+fused_update" in node.name)
        # Ranks send each other their plans.
        assert encoding.encode(encoding.decode(encoded := encoding.encode(result))) == encoded
        return result

    monkeypatch.setattr(pipeline, "join_updates", spy)
    return shapes


def state_of(model, optimizer):
    buffers = [value for state in optimizer.state.values() for name, value in state.items() if name != "step"]
    return [*model.parameters(), *buffers]


def compare_with_eager(layer, inputs, make_optimizer=MOMENTUM):
    """A layer comes first, so that the joined one's old weights are read for an input gradient."""
    flow.manual_seed(0)
    first = nn.PReLU()
    width = layer(inputs)[0].numel()
    models = [model := nn.Sequential(first, layer, nn.Tanh(), nn.Flatten(), nn.Linear(width, 3)), copy.deepcopy(model)]
    optimizers = [make_optimizer(each.parameters()) for each in models]
    graph, labels = Trainer(models[0], optimizers[0]), flow.arange(len(inputs)) % 3
    for _ in range(3):
        assert_close(graph(inputs, labels), eager_step(models[1], optimizers[1], inputs, labels))
    assert_close(*map(state_of, models, optimizers))


@pytest.mark.parametrize(
    "make_optimizer",
    [
        MOMENTUM,
        functools.partial(optim.SGD, lr=0.1),
        functools.partial(optim.SGD, lr=0.01, momentum=0.5, nesterov=True, maximize=True),
        functools.partial(optim.AdamW, eps=1e-3, amsgrad=True),
        functools.partial(optim.RMSprop, lr=1e-3, eps=1e-3, centered=True),
    ],
)
def test_optimizers(make_optimizer, joined):
    compare_with_eager(nn.Linear(301, 263), flow.randn(5, 301), make_optimizer)
    assert joined == [(263, 301)]


@pytest.mark.parametrize("points", [1, 2, 131, 200])
def test_one_and_several_blocks_of_points(points, joined):
    compare_with_eager(nn.Linear(517, 451), flow.randn(points, 517))
    assert joined == [(451, 517)]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (functools.partial(nn.Conv2d, 300, 250, 1), (2, 300, 5, 6)),
        (functools.partial(nn.Conv2d, 101, 90, 3, 2, 1), (1, 101, 9, 9)),
        # Winograd's, in whole vectors, in ragged ones, and with too many tiles to sum at once.
        (functools.partial(nn.Conv2d, 128, 128, 3, 1, 1), (1, 128, 8, 8)),
        (functools.partial(nn.Conv2d, 139, 121, 3, 1, 1), (2, 139, 7, 8)),
        (functools.partial(nn.Conv2d, 264, 256, 3, 1, 1), (17, 264, 8, 8)),
        (functools.partial(nn.Conv2d, 200, 200, 3, groups=2), (1, 200, 5, 5)),
        (functools.partial(nn.Conv2d, 3, 200, 12, 12), (1, 3, 24, 24)),
        (functools.partial(nn.Conv1d, 130, 140, 5), (2, 130, 11)),
        (functools.partial(nn.ConvTranspose2d, 130, 140, 2, 2), (1, 130, 3, 3)),
    ],
)
def test_convolutions(layer, shape, joined):
    compare_with_eager(layer := layer(), flow.randn(shape), functools.partial(MOMENTUM, lr=1e-4))
    assert tuple(layer.weight.shape) in joined


def test_an_infinite_pixel_reaches_only_the_weights_that_meet_it(joined):
    class Summed(Trainer):
        def build(self, image):
            self.model(image).sum().backward()

    image, layer = flow.randn(1, 128, 8, 8), nn.Conv2d(128, 128, 3, padding=1)
    image[0, 5, 0, 0] = math.inf
    Summed(layer, MOMENTUM(layer.parameters()))(image)
    expected = np.zeros((128, 128, 3, 3), bool)
    expected[:, 5, :2, :2] = True
    np.testing.assert_array_equal(to_array(layer.weight == -math.inf), expected)
    assert joined and not layer.weight.isnan().any()


def test_a_large_batch_and_a_gradient_that_is_read_again_are_left_alone(joined):
    compare_with_eager(nn.Linear(301, 263), flow.randn(200, 301))
    model = nn.Linear(301, 263)
    graph = Trainer(model, MOMENTUM([{"params": model.parameters(), "clip_grad_max_norm": 0.1}]))
    graph(flow.randn(5, 301), flow.arange(5))
    assert not joined


def test_a_weight_that_lies_transposed():
    layer = nn.Linear(301, 263)
    layer.weight = nn.Parameter(layer.weight.detach().T.contiguous().T)
    compare_with_eager(layer, flow.randn(5, 301))
    assert layer.weight.stride() == (1, 263)


@pytest.mark.parametrize("outputs", [5, 263])
def test_an_expanded_weight_is_refused(outputs):
    layer = nn.Linear(301, outputs)
    layer.weight = nn.Parameter(flow.ones(301).expand(outputs, 301))
    with pytest.raises(RuntimeError, match="share their memory"):
        Trainer(layer, MOMENTUM(layer.parameters()))(flow.randn(5, 301), flow.arange(5))


def test_a_bad_index_leaves_every_parameter_and_buffer_as_it_was(joined):
    model = nn.Sequential(nn.Embedding(10, 301), nn.Linear(301, 263))
    optimizer = MOMENTUM(model.parameters())
    graph, good = Trainer(model, optimizer), flow.arange(5)
    graph(good, good.clone())
    before = [to_array(each).copy() for each in state_of(model, optimizer)]
    for arguments in ((good + 8, good), (good, good + 260)):
        with pytest.raises(IndexError):
            graph(*arguments).item()
    for now, earlier in zip(state_of(model, optimizer), before, strict=True):
        np.testing.assert_array_equal(to_array(now), earlier)
    assert joined == [(263, 301)]


@pytest.mark.parametrize("dtype", [flow.float32, flow.float64, flow.bfloat16, flow.int32])
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("points", [7, 150, 900])
def test_any_epilogue_of_a_transposed_product(points, batch, dtype):
    def function(left, right, whole, row):
        result = (left.mT @ right).clamp(-8, 8) * whole + row
        return result, result.sum(-2)

    shapes = (*batch, points, 101), (*batch, points, 77), (*batch, 101, 77), (77,)
    operands = [flow.randint(-2, 3, shape).to(dtype) for shape in shapes]
    assert_close(compiled(function)(*operands), function(*operands))
