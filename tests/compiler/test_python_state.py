"""Compiled code never gives an answer for Python state that has changed."""

import collections
import dataclasses
import functools
import itertools
import operator
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import braidflow as flow
from braidflow import nn
from tests.graph.support import Wrapped, assert_close, both_compilers, counting_plans

pytestmark = both_compilers
SHIFT = 1.0


@dataclasses.dataclass
class Options:
    gain: float = 2.0
    level1: float = 3.0


class Network(nn.Module):
    slope = 1.0

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.LeakyReLU(0.1))
        self.flag, self.factor, self.options, self.terms = True, 2.0, {"powers": [1, 2]}, np.ones(3, np.float32)
        self.activation, self.plain = flow.tanh, flow.ones(3)
        self.register_buffer("offset", flow.zeros(3))

    @property
    def doubled(self):
        return self.factor * 2

    def forward(self, x):
        x = self.body(x) * self.doubled if self.flag else x
        x = sum(x**power for power in self.options["powers"]) + flow.tensor(self.terms) + SHIFT
        return self.activation(x * self.slope / 9) + self.offset + self.plain + getattr(self.offset, "extra", 0)


CHANGES = {
    "flag": lambda model, patch: setattr(model, "flag", False),
    "float": lambda model, patch: setattr(model, "factor", 3.0),
    "layer's option": lambda model, patch: setattr(model.body[2], "negative_slope", 0.5),
    "eval": lambda model, patch: model.eval(),
    "submodule": lambda model, patch: model.body.__setitem__(2, nn.Sigmoid()),
    "like submodule": lambda model, patch: model.body.__setitem__(0, nn.Linear(3, 3)),
    "appended": lambda model, patch: model.body.append(nn.Tanh()),
    "parameter": lambda model, patch: setattr(model.body[0], "weight", nn.Parameter(flow.randn(3, 3))),
    "data": lambda model, patch: setattr(model.body[0].weight, "data", flow.randn(3, 3).t()),
    "assigned state": lambda model, patch: model.load_state_dict(Network().state_dict(), assign=True),
    "buffer": lambda model, patch: setattr(model, "offset", flow.ones(1)),
    "tensor": lambda model, patch: setattr(model, "plain", flow.randn(3)),
    "tensor's attribute": lambda model, patch: setattr(model.offset, "extra", 1),
    "nested": lambda model, patch: model.options["powers"].append(3),
    "array": lambda model, patch: model.terms.fill(2),
    "function": lambda model, patch: setattr(model, "activation", flow.sin),
    "class": lambda model, patch: patch.setattr(Network, "slope", 2.0),
    "shadowed": lambda model, patch: setattr(model, "slope", 2.0),
    "method": lambda model, patch: patch.setattr(Network, "forward", lambda self, x: x),
    "own forward": lambda model, patch: setattr(model.body, "forward", flow.cos),
    "global": lambda model, patch: patch.setitem(globals(), "SHIFT", 2.0),
    "hook": lambda model, patch: model.body.register_forward_hook(lambda module, inputs, output: -output),
    "pre-hook": lambda model, patch: model.register_forward_pre_hook(lambda module, inputs: -inputs[0]),
    "hook for all": lambda model, patch: nn.modules.module.register_module_forward_hook(
        lambda module, inputs, output: -output if type(module) is nn.Linear else None
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_three_calls(compiler, name, monkeypatch):
    flow.manual_seed(0)
    model, x = Network(), flow.randn(4, 3)
    wrapped = compiler(model)
    old = [wrapped(x) for _ in range(3)][-1]
    handle = CHANGES[name](model, monkeypatch)
    try:
        new, expected = wrapped(x), model(x)
    finally:
        getattr(handle, "remove", int)()
    assert_close(new, expected)
    assert not flow.allclose(new, old)


@pytest.mark.parametrize(
    ("layer", "option", "value"),
    [(nn.MSELoss, "reduction", "sum"), (nn.HuberLoss, "delta", 0.1), (nn.PairwiseDistance, "eps", 1.0)],
)
def test_options_of_our_layers(compiler, layer, option, value):
    module, inputs = layer(), flow.randn(2, 3, 4)
    (wrapped := compiler(module))(*inputs)
    setattr(module, option, value)
    assert_close(wrapped(*inputs), module(*inputs))


def test_what_is_reached_through_super(compiler):
    class Base(nn.Module):
        gain = 2.0

        def shifted(self, x):
            return x

    class Derived(Base):
        def forward(self, x):
            return super().shifted(x) * super().gain

    wrapped, x = compiler(Derived()), flow.ones(())
    assert wrapped(x) == 2
    Base.gain = 3.0
    assert wrapped(x) == 3
    Base.shifted = lambda self, x: x + 1
    assert wrapped(x) == 6


def test_a_computed_name_opens_only_its_own_object(compiler):
    options, progress = Options(), types.SimpleNamespace(shift=1.0, epoch=0)
    wrapped = compiler(lambda x: x * by_name(options, "gain") + progress.shift)
    with counting_plans() as plans:
        for progress.epoch in range(3):
            assert wrapped(flow.ones(())) == 3
    assert len(plans) == 1


def by_name(options, name):
    return getattr(options, name)


READS = {
    "plain": lambda box, index: box.options.level1,
    "joined": lambda box, index: getattr(box.options, f"level{index + 1}"),
    "chosen": lambda box, index: getattr(box.options, "gain" if index else "level1"),
    "helper": lambda box, index: by_name(box.options, "level1"),
    "loop": lambda box, index: sum(getattr(each, name) for each in [box.options] for name in ["level1"]),
    "vars": lambda box, index: sum(vars(box.options).values()),
    "dict": lambda box, index: box.options.__dict__["level1"],
    "asdict": lambda box, index: dataclasses.asdict(box.options)["level1"],
    "attrgetter": lambda box, index: operator.attrgetter("level1")(box.options),
}


@pytest.mark.parametrize("name", READS)
def test_attributes_that_are_reached_by_computed_names(compiler, name):
    box, read = types.SimpleNamespace(options=Options()), READS[name]
    wrapped = compiler(lambda x: x * read(box, 0))
    for box.options.level1 in (3.0, 4.0):
        assert wrapped(flow.ones(())) == read(box, 0)


@pytest.mark.parametrize(
    "reader",
    [
        lambda options: functools.partial(vars(options).get, "gain"),
        lambda options: functools.partial(operator.getitem, types.MappingProxyType(vars(options)), "gain"),
        lambda options: functools.partial(lambda table: table["gain"], collections.ChainMap(vars(options))),
        lambda options: functools.partial(lambda reference: reference().gain, weakref.ref(options)),
    ],
)
def test_values_behind_pythons_own_objects(compiler, reader):
    read, local = reader(options := Options()), threading.local()
    wrapped = compiler(lambda x: x * read() + local.shift)
    for options.gain, local.shift in ((3, 0), (4, 0), (4, 1)):
        assert wrapped(flow.ones(())) == options.gain + local.shift


def test_memoized_tensors(compiler):
    class Table(nn.Module):
        @functools.cached_property
        def pair(self):
            return flow.ones(2), flow.ones(2)

        def forward(self, x):
            return x + positions(len(x)) + sum(self.pair)

    positions, model = functools.cache(lambda count: flow.arange(count)), Table()
    for call in (compiler(model), model, compiler(model)):
        assert call(flow.zeros(2)).tolist() == [2, 3]


def test_logs_in_a_dict(compiler):
    logs, name = collections.defaultdict(list), "half"

    def function(x):
        logs["double"].append(x * 2)
        logs[name].append(x / 2)

    wrapped = compiler(function)
    with counting_plans() as plans:
        for _ in range(2):
            logs.clear()
            for x in flow.arange(10.0):
                wrapped(x)
            assert logs == {"double": [*range(0, 20, 2)], "half": [each / 2 for each in range(10)]}
    assert len(plans) == 2


def test_a_view_that_is_kept_stays_a_view(compiler):
    def function():
        if not views:
            views.append(table[1:, 1])
        views[0].add_(1)

    table, views = flow.zeros(4, 2)[1:], []
    wrapped = compiler(function)
    wrapped(), wrapped(), wrapped()
    assert table.tolist() == [[0, 0], [0, 3], [0, 3]]


def test_closures_defaults_and_attributes_of_arguments(compiler):
    def function(x, shift, more=[0]):  # noqa: B006
        return x * factor + shift + more[0] + x.tag

    factor, x = 1, flow.ones(())
    wrapped, x.tag = compiler(functools.partial(function, shift=0)), 0
    assert wrapped(x) == 1
    factor = 2
    assert wrapped(x) == 2
    function.__defaults__[0][0] = 10
    assert wrapped(x) == 12
    x.tag = 100
    assert wrapped(x) == 112


def test_only_what_the_code_reads_is_compiled_for(compiler):
    model, x = Network(), flow.randn(4, 3)
    wrapped = compiler(model)
    with counting_plans() as plans:
        for model.epoch in range(12):
            model.train(model.epoch % 2 == 0)
            model.factor, model.plain = float("2"), flow.randn(3)
            model.body[0].bias = nn.Parameter(flow.randn(3))
            assert_close(wrapped(x), model(x))
    assert len(plans) == 2


def test_a_value_that_keeps_changing_is_named(compiler):
    model, x = Network(), flow.randn(4, 3)
    wrapped = compiler(model)
    with pytest.raises(RuntimeError, match=r"`self\..*factor` keeps changing \(from 7 to 8\).*in a tensor"):
        for model.factor in range(20):
            wrapped(x)
    assert_close(wrapped(x), model(x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.masks, self.history, self.calls, self.parts = None, {}, [], 0, [nn.Identity()]
        self.register_buffer("average", flow.zeros(2))

    def forward(self, x):
        self.calls += 1
        if len(x) not in self.masks:
            self.masks[len(x)] = flow.arange(len(x))
        self.hidden = x if self.hidden is None else self.hidden * 0.5 + x
        self.average = self.average.lerp(x, 0.1)
        self.history.append(self.hidden.sum())
        for index, part in enumerate(self.parts):
            setattr(part, f"seen{index}", x + 1)
        return self.hidden + self.masks[len(x)]


def test_state_that_the_code_keeps(compiler):
    own, other = Recurrent(), Recurrent()
    wrapped = compiler(own)
    with counting_plans() as plans:
        for x in flow.randn(12, 2):
            assert_close(wrapped(x), other(x))
    assert_close(*([each.hidden, each.average, each.history, each.masks, each.parts[0].seen0] for each in (own, other)))
    assert len(plans) == 2 and own.calls == (2 if compiler is Wrapped else 12)


def test_a_failed_trace_leaves_python_state_as_it_was(compiler):
    model = Recurrent()
    with pytest.raises(RuntimeError, match="lerp"):
        compiler(model)(flow.ones(3))
    assert (model.hidden, model.masks, model.calls) == (None, {}, 0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random(),
        lambda: np.random.rand(),
        random.Random(0).random,
        functools.partial(lambda generator: generator.random(), np.random.default_rng(0)),
    ],
)
def test_draws_from_other_generators_are_refused(compiler, draw):
    with pytest.raises(RuntimeError, match="random generator"):
        compiler(lambda x: x * draw())(flow.ones(1))


@pytest.mark.parametrize("make", [itertools.count, lambda: iter([0, 1]), lambda: (each for each in range(2))])
def test_iterators_are_refused_unused(compiler, make):
    box, tracing = types.SimpleNamespace(values=make()), sys.gettrace()
    with pytest.raises(RuntimeError, match="iterator `box.values`"):
        compiler(lambda x: x * next(box.values))(flow.ones(1))
    assert next(box.values) == 0 and sys.gettrace() is tracing


def test_a_change_to_an_array_is_refused_and_undone(compiler):
    def function(x):
        counts[0] += 1
        return x * counts[0]

    counts = np.zeros(2)
    with pytest.raises(RuntimeError, match="NumPy array `counts`"):
        compiler(function)(flow.ones(1))
    assert counts.tolist() == [0, 0]
