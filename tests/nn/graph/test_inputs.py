"""The static input check, and the dynamic-shape cache."""

import copy

import pytest

import braidflow as flow
from braidflow import nn
from braidflow.nn.graph import input_check
from tests.graph.support import Trainer, Wrapped, assert_close, batches, counting_plans, eager_step, small_model


def test_another_batch_is_refused_before_anything_changes():
    model, twin = (small_model(nn.BatchNorm1d(6), nn.Dropout()) for _ in range(2))
    optimizer, other = (flow.optim.Adam(each.parameters()) for each in (model, twin))
    graph, ((inputs, labels),) = Trainer(model, optimizer, flow.optim.lr_scheduler.StepLR(optimizer, 9)), batches(1, 32)
    flow.manual_seed(0)
    graph(inputs, labels), graph(inputs, labels)
    before = copy.deepcopy(graph.state_dict())
    cases = {
        r"`inputs`.*\n.*expected.*\(32, 4\).*\n.*actual.*\(7, 4\).*\n.*drop_last=True.*pad.*with_dynamic": inputs[:7],
        r"float64.*\n.*float32.*\n.*to\(\)": inputs.float(),
        r"device=cpu.*\n.*device=meta": inputs.to("meta"),
        r"a tensor.*\n.*None": None,
    }
    flow.odb.stop_vm_scheduler()
    try:
        for pattern, bad in cases.items():
            with pytest.raises(RuntimeError, match=pattern):
                graph(bad, labels)
        assert not flow.odb.pending()
    finally:
        flow.odb.restart_vm_scheduler()
    assert_close(graph.state_dict(), before)
    loss = graph(inputs, labels)
    flow.manual_seed(0)
    assert_close(loss, [eager_step(twin, other, inputs, labels) for _ in range(3)][-1])


class Nested(nn.Graph):
    def build(self, batch, mask=None, factor=1):
        return sum(batch["parts"]) * factor


X = flow.ones(2)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (({"parts": [X, flow.ones(3)]}, None), r"`batch\['parts'\]\[1\]`"),
        (({"parts": [X]}, None), r"`batch\['parts'\]`.*\n.*of 2\n.*of 1"),
        (({"parts": [X, X], "more": 1}, None), r"`batch`.*\n.*keys 'parts'\n.*keys 'more', 'parts'"),
        (({"parts": [X, X]}, X), r"`mask`.*\n.*None\n.*a tensor"),
        (({"parts": [X, X]},), r"`mask`.*\n.*\n.*no such argument"),
        (({"parts": [X, X]}, None, 2), "`factor`"),
        (([X, X], None), "`batch`"),
    ],
)
def test_another_nesting_is_refused(arguments, pattern):
    graph = Nested()
    graph({"parts": [X, X + 1]}, None)
    with pytest.raises(RuntimeError, match=pattern):
        graph(*arguments)
    assert graph(mask=None, batch={"parts": (X, X)}).tolist() == [2, 2]


def test_a_call_that_is_known_builds_no_string(monkeypatch):
    graph = Nested()
    graph({"parts": [X]}, factor=2), graph({"parts": [X]}, factor=3)
    monkeypatch.setattr(input_check, "by_path", None)
    assert [graph({"parts": [X]}, factor=each)[0].item() for each in (2, 3)] == [2, 3]


def test_a_failed_first_call_fixes_nothing():
    graph = Wrapped(nn.Linear(3, 1))
    with pytest.raises(RuntimeError, match="2"):
        graph(X)
    assert not graph.is_compiled and graph(flow.ones(3)).shape == (1,) and graph.is_compiled


def test_the_dynamic_cache_keeps_the_most_recent():
    class Dynamic(Trainer):
        @nn.Graph.with_dynamic_input_shape(size=2)
        def __init__(self, model):
            super().__init__(model, flow.optim.Adam(model.parameters()))

    twin = small_model()
    graph, optimizer, compiled_for = Dynamic(small_model()), flow.optim.Adam(twin.parameters()), []
    for size in (1, 2, 1, 3, 1, 2, *range(4, 14)):
        (batch,) = batches(1, size)
        with counting_plans() as plans:
            assert_close(graph(*batch), eager_step(twin, optimizer, *batch))
        compiled_for += [size] * len(plans)
    assert compiled_for == [1, 2, 3, 2, *range(4, 14)]
