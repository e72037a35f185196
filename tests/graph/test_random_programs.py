"""Seeded programs give the same results compiled as eagerly, with all the passes and without each of them."""

import os
import random

import numpy as np
import pytest

import braidflow as flow
from braidflow import nn
from braidflow.core import settings
from braidflow.tensor import layouts
from tests.graph.support import assert_close
from tests.tensor.test_random_programs import CHANGES, PAIRED_CHANGES, RESULTS, random_view

SEEDS = int(os.environ.get("FUZZ_SEEDS", 27))
SHAPES = [(2, 17, 3, 4), (2, 17, 3, 4), (17, 1, 1), (4,), (17, 17, 3, 3), (5, 4), (17,)]
SINGLE = ["x.relu()", "x.tanh()", "-x", "x * 1", "x.clamp(-0.5, 0.5)", "x.sum()", "(x > 0) * 1.5 + x", "x.softmax(-1)"]
SINGLE += ["x.sum(0)", "x.mean(-1, True)", "x.amax(-1)", "x.sum((0, 2, 3))", "x.cumsum(0)", "x.flip(0)"]
SINGLE += ["F.dropout(x, 0.3)", "x + flow.arange(x.shape[-1]).sin()", "flow.ones_like(x)", "x[flow.tensor([0, 0])]"]
PAIRED = ["x + y", "x * y", "x - 2 * y", "flow.where(x > 0.1, x, y)", "flow.cat([x, y])", "x @ y.transpose(-1, -2)"]
LAYERS = ["F.conv2d(x, w, b, padding=1) / 8", "F.conv2d(x, w, stride=2, padding=1) / 8", "F.linear(x, m, m[:, 0])"]
LAYERS += ["F.batch_norm(x, mean, variance, b, b, True)", "F.batch_norm(x, mean, variance, b, b)", "F.avg_pool2d(x, 2)"]
LAYERS += ["F.batch_norm(F.conv2d(x, w, padding=1), mean, variance, b, None, True).relu_()", "F.layer_norm(x, (4,))"]


def start(seed):
    """The arguments, and the leaves among and behind them. One tensor is passed twice."""
    generator = np.random.default_rng(seed)
    data = [flow.tensor(generator.uniform(-1, 1, shape)) for shape in SHAPES]
    if seed % 2:
        layouts.rearrange(data[0], (0, 2, 3, 1))
    leaves = [each.requires_grad_() for each in (data[0], *data[2:])]
    statistics = [flow.tensor(generator.uniform(0.5, 1, 17)) for _ in range(2)]
    return [*data, data[seed % 3], *statistics], leaves


def evaluate(line, tensors):
    source, first, second = line
    names = dict(zip(["w", "m", "b", "_", "mean", "variance"], tensors[4:]), flow=flow, F=nn.functional)
    return eval(source, names | {"x": tensors[first], "y": tensors[second]})


def run(lines, picked, *arguments):
    tensors = list(arguments)
    for line in lines:
        tensors.append(evaluate(line, tensors))
    return [tensors[index] for index in picked]


def loss_of(results):
    return sum((each * flow.arange(each.numel()).view(each.shape).double().cos()).sum() for each in results)


def write_program(seed):
    """Lines that eager mode accepts, forward and backward, and the positions of the results."""
    choose, lines, count = random.Random(seed), [], len(start(seed)[0])
    while len(lines) < 24:
        arguments, leaves = start(seed)
        tensors = run(lines, range(count + len(lines)), *arguments)
        first = choose.choice([choose.randrange(len(tensors)), len(tensors) - 1, choose.randrange(2)])
        changes = CHANGES + PAIRED_CHANGES
        kinds = [[random_view(choose, tuple(tensors[first].shape))], RESULTS + SINGLE, PAIRED, LAYERS, changes]
        line = choose.choice(choose.choice(kinds)), first, choose.randrange(len(tensors))
        # Compiled code refuses to give its arguments another history.
        histories = [each.requires_grad for each in arguments]
        try:
            made = evaluate(line, tensors)
            loss_of([*tensors, made]).backward()
        except (RuntimeError, IndexError, ValueError):
            continue
        if made.numel() < 5000 and histories == [each.requires_grad for each in arguments]:
            lines.append(line)
    return lines, [count + len(lines) - 1, *choose.sample(range(count + len(lines)), 6)]


def eager_outcome(function, seed):
    flow.manual_seed(seed)
    arguments, leaves = start(seed)
    results = function(*arguments)
    (loss_of(results) + 0 * sum(each.sum() for each in leaves)).backward()
    return results, arguments, [each.grad for each in leaves]


class Program(nn.Graph):
    def __init__(self, function, arguments, leaves):
        super().__init__()
        self.function, self.arguments = function, arguments
        self.add_optimizer(flow.optim.SGD(leaves, 0.5))

    def build(self):
        results = self.function(*self.arguments)
        (loss_of(results) + self.arguments[0].sum()).backward()
        return results


def trained(function, seed, is_graph):
    flow.manual_seed(seed)
    arguments, leaves = start(seed)
    graph = Program(function, arguments, leaves)
    if is_graph:
        return graph(), arguments
    results = [each.clone() for each in graph.build()]
    flow.optim.SGD(leaves, 0.5).step()
    return results, arguments


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_program(seed, monkeypatch):
    lines, picked = write_program(seed)
    print(*lines, picked, sep="\n")

    def function(*arguments):
        return run(lines, picked, *arguments)

    expected, stepped = eager_outcome(function, seed), trained(function, seed, False)
    for skipped in ("", settings.PASSES[seed % len(settings.PASSES)], ",".join(settings.PASSES)):
        monkeypatch.setenv("BRAIDFLOW_SKIP_PASSES", skipped)
        assert_close(eager_outcome(flow.compile(function, fullgraph=True), seed), expected)
        assert_close(trained(function, seed, True), stepped)
