"""What benchmarks/endurance.py repeats. An activity is a generator: it sets up, and yields after each checked turn."""

import contextlib
import copy
import io
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import braidflow as flow
from braidflow import nn
from braidflow.nn import functional as F
from braidflow.utils.data import DataLoader, TensorDataset

FEATURES, CLASSES = 16, 4


def check(actual, expected, tolerance=1e-4):
    actual, expected = (each.detach().cpu().numpy() if flow.is_tensor(each) else each for each in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


@contextlib.contextmanager
def raises(kind, words):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def classifier():
    return nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, CLASSES))


def numpy_scores(model, inputs):
    first, first_bias, second, second_bias = (each.detach().cpu().numpy() for each in model.parameters())
    return np.maximum(inputs @ first.T + first_bias, 0) @ second.T + second_bias


def batch(rows):
    inputs = flow.randn(rows, FEATURES)
    return inputs, inputs[:, :CLASSES].argmax(1)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Step(nn.Graph):
    @nn.Graph.with_dynamic_input_shape(size=4)
    def __init__(self, model, optimizer):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer)

    def build(self, inputs, labels):
        loss = F.cross_entropy(self.model(inputs), labels)
        loss.backward()
        return loss


class Scores(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def build(self, inputs):
        return self.model(inputs)


def images(random):
    """Eager training of a convolutional network, on a new size of batch and image each time."""
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)),
    )
    optimizer = flow.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-3)
    while True:
        inputs = flow.randn(random.randint(2, 9), 3, random.randint(8, 48), random.randint(8, 48))
        labels = inputs.mean((2, 3)).argmax(1)
        scores = model(inputs)
        loss = F.cross_entropy(scores, labels)
        descend(optimizer, loss)
        values = scores.detach().numpy()
        check(loss, (np.log(np.exp(values).sum(1)) - values[np.arange(len(values)), labels.numpy()]).mean())
        yield


def sequences(random):
    """Eager training of a transformer layer under autocast, on a new length each time."""
    layer = nn.TransformerEncoderLayer(FEATURES, 2, 32, dropout=0.0, batch_first=True)
    optimizer = flow.optim.AdamW(layer.parameters(), lr=1e-4, weight_decay=0.1)
    while True:
        inputs = flow.randn(random.randint(1, 8), random.randint(1, 300), FEATURES)
        with flow.no_grad():
            expected = layer(inputs)
        with flow.autocast("cpu", dtype=flow.bfloat16):
            outputs = layer(inputs)
        descend(optimizer, F.mse_loss(outputs.float(), inputs))
        check(outputs.float(), expected, 0.1)
        yield


def graphs(random):
    """One lasting graph and one that is built and dropped. Each must follow an eager twin."""

    def trainer():
        model = classifier()
        twin = copy.deepcopy(model)
        own, other = (flow.optim.SGD(each.parameters(), lr=0.01, weight_decay=1e-3) for each in (model, twin))
        graph = Step(model, own)

        def train(rows):
            twin.load_state_dict(model.state_dict())
            for _ in range(3):
                inputs, labels = batch(rows)
                loss = F.cross_entropy(twin(inputs), labels)
                descend(other, loss)
                check(graph(inputs, labels), loss, 1e-3)

        return train

    lasting = trainer()
    while True:
        for train in (lasting, trainer()):
            train(random.randint(1, 2000))
        model, (inputs, _) = classifier(), batch(random.randint(1, 2000))
        scores = flow.compile(model)(inputs)
        scores.sum().backward()
        check(scores, numpy_scores(model, inputs.numpy()))
        check(model[2].bias.grad, np.full(CLASSES, len(inputs)))
        yield


def sparse(random):
    table = nn.Embedding(5000, 8, sparse=True)
    optimizer = flow.optim.LazyAdam(table.parameters(), lr=0.01)
    while True:
        ids = flow.randint(5000, (random.randint(1, 3000),))
        before = table.weight.detach().numpy().copy()
        descend(optimizer, (table(ids) - flow.randn(len(ids), 8)).square().sum())
        moved = np.flatnonzero((table.weight.detach().numpy() != before).any(1))
        np.testing.assert_array_equal(moved, np.unique(ids.numpy()))
        yield


def loaders(random):
    """Workers are started for each epoch, and half of the epochs are abandoned."""
    while True:
        values = flow.arange(random.randint(20, 60))
        loader = DataLoader(TensorDataset(values), random.randint(5, 19), shuffle=True, num_workers=2)
        if random.random() < 0.5:
            assert len(next(iter(loader))[0]) == loader.batch_size
        else:
            check(flow.cat([part for (part,) in loader]).sort().values, values)
        yield


def checkpoints(random):
    with tempfile.TemporaryDirectory() as folder:
        while True:
            model, restored = classifier(), classifier()
            optimizer = flow.optim.Adam(model.parameters())
            inputs, labels = batch(random.randint(1, 2000))
            descend(optimizer, F.cross_entropy(model(inputs), labels))
            path = Path(folder, "checkpoint.pt")
            flow.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "inputs": inputs}, path)
            loaded = flow.load(path)
            restored.load_state_dict(loaded["model"])
            flow.optim.Adam(restored.parameters()).load_state_dict(loaded["optimizer"])
            check(restored(loaded["inputs"]), model(inputs), 0)
            yield


def errors(random):
    model = classifier()
    scores, step = Scores(model), Step(model, flow.optim.SGD(model.parameters(), lr=0.1))
    inputs, labels = batch(8)
    expected = scores(inputs)
    while True:
        size = random.randint(9, 100_000)
        for device in ("cpu", "opencl"):
            with raises(flow.OutOfMemoryError, "allocate"):
                flow.ones(size, 1 << 40, device=device)
            with raises(IndexError, f"index {size}"):
                flow.ones(size, device=device)[flow.tensor([0, size], device=device)].tolist()
        with raises(RuntimeError, "differs from the first call's"):
            scores(flow.empty(size, FEATURES))
        with raises(IndexError, str(size)):
            step(inputs, flow.full_like(labels, size)).item()
        check(scores(inputs), expected, 0)
        yield


def device_training(random):
    """An eager step on OpenCL, after a graph that is built and dropped."""
    model = classifier().to("opencl")
    optimizer = flow.optim.SGD(model.parameters(), lr=0.01, weight_decay=1e-3)
    while True:
        inputs, labels = (each.to("opencl") for each in batch(random.randint(1, 2000)))
        expected, scores = numpy_scores(model, inputs.cpu().numpy()), model(inputs)
        check(Scores(model)(inputs), expected)
        check(scores, expected)
        descend(optimizer, F.cross_entropy(scores, labels))
        yield


def serving(random):
    """On each device, a lasting predictor and one that is loaded and dropped, called from new threads."""
    model, file = classifier().eval(), io.BytesIO()
    flow.onnx.export(model, (flow.randn(5, FEATURES),), file, input_names=["x"], dynamic_axes={"x": {0: "rows"}})

    def load():
        return [flow.lite.Predictor(file.getvalue(), device) for device in ("cpu", "opencl")]

    lasting = load()
    while True:
        predictors = lasting * 2 + load()
        requests = [flow.randn(random.randint(1, 2000), FEATURES).numpy() for _ in predictors]
        with ThreadPoolExecutor(3) as threads:
            answers = list(threads.map(lambda predictor, x: predictor.run({"x": x})[0], predictors, requests))
        for request, answer in zip(requests, answers):
            check(answer, numpy_scores(model, request))
        yield


# Each with its turns in a round. More turns fill sooner the caches of the ops that only it uses.
ACTIVITIES = {
    "images": (images, 3),
    "sequences": (sequences, 3),
    "graphs": (graphs, 1),
    "sparse": (sparse, 3),
    "loaders": (loaders, 1),
    "checkpoints": (checkpoints, 1),
    "errors": (errors, 3),
    "device_training": (device_training, 1),
    "serving": (serving, 1),
}
