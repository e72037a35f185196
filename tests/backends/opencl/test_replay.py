"""The logic of replaying graphs, and of library calls, on an OpenCL queue whose recordings are lists of launches.

It shows what is recorded and when. It is no evidence that a CUDA graph runs.
"""

import contextlib
import gc
import weakref

import numpy as np
import pytest

import braidflow as flow
from braidflow.backends.common.program import Program
from braidflow.backends.drivers import driver_of
from braidflow.backends.gpu.steps import call_library


@pytest.fixture
def driver():
    return driver_of(flow.empty(0, device="opencl").device)


@pytest.fixture
def recordings(driver, monkeypatch):
    """For each recording, how often it has been replayed. As in a CUDA graph, its arguments are fixed."""
    counts = []

    def record(enqueue):
        calls, number = [], len(counts)
        with pytest.MonkeyPatch.context() as patch:
            for name in ("launch", "copy"):
                patch.setattr(
                    driver, name, lambda *arguments, own=getattr(driver, name): calls.append((own, arguments))
                )
            enqueue()
        counts.append(0)

        def replay():
            counts[number] += 1
            for function, arguments in calls:
                function(*arguments)

        return replay

    monkeypatch.setattr(driver, "records", True)
    monkeypatch.setattr(driver, "record", record)
    monkeypatch.setattr(driver, "identity_of", lambda buffer: buffer.int_ptr)
    return counts


class Step(flow.nn.Graph):
    def __init__(self, device):
        super().__init__()
        flow.manual_seed(0)
        self.model = flow.nn.Sequential(flow.nn.Linear(6, 9), flow.nn.Dropout(0.3), flow.nn.Linear(9, 4)).to(device)
        optimizer = flow.optim.Adam(self.model.parameters(), 0.05)
        self.add_optimizer(optimizer, lr_sch=flow.optim.lr_scheduler.ExponentialLR(optimizer, 0.8))

    def build(self, inputs, labels):
        loss = flow.nn.functional.cross_entropy(self.model(inputs), labels)
        loss.backward()
        return loss


def batch(number, device):
    random = np.random.default_rng(number)
    return [
        flow.tensor(each).to(device) for each in (random.standard_normal((5, 6), np.float32), random.integers(0, 4, 5))
    ]


def train(device, between=lambda number, step: None):
    """Every batch and loss stays alive, so each arrives at a new address."""
    step, batches, losses = Step(device), [batch(number, device) for number in range(10)], []
    for number, each in enumerate(batches):
        losses.append(step(*each))
        between(number, step)
    return [each.item() for each in losses]


def test_new_batches_rates_and_random_numbers_reach_a_recording(recordings):
    np.testing.assert_allclose(train("opencl"), train("cpu"), 1e-4)
    assert recordings[-1] == 7


def test_a_bad_label_raises_and_changes_nothing(recordings):
    def spoil(number, step):
        if number == 5:
            inputs, labels = batch(0, "opencl")
            before = [each.detach().cpu() for each in step.model.parameters()]
            with pytest.raises(IndexError):
                step(inputs, labels + 4)
            assert all(flow.equal(old, new.cpu()) for old, new in zip(before, step.model.parameters()))

    assert np.isfinite(train("opencl", spoil)).all() and recordings[-1] == 7


def test_emptying_the_cache_frees_the_arena_and_changes_no_result(recordings):
    def empty(number, step):
        if number == 6:
            before = flow.opencl.memory_allocated()
            flow.opencl.empty_cache()
            gc.collect()
            assert flow.opencl.memory_allocated() < before

    np.testing.assert_allclose(train("opencl", empty), train("cpu"), 1e-4)
    assert recordings[-1] == 3


def test_a_recording_does_not_keep_its_inputs_alive(recordings):
    function, x = flow.compile(lambda x: (x * 2).sin() + 1), flow.ones(9, device="opencl")
    for _ in range(3):
        function(x)
    storage = weakref.ref(x._storage)
    del x
    assert recordings and storage() is None


@pytest.mark.parametrize("start", [0, 1, 4])
def test_a_library_sees_only_aligned_tensors(start, driver):
    source, result = flow.arange(12.0).to("opencl")[start:][:5], flow.zeros(12, device="opencl")
    seen = []

    def run(source, result, factor):
        seen.extend([source[1] % 16, result[1] % 16, factor])
        driver.copy(result, source, 20)

    target = result[start:][:5]
    program = Program("library", [source._layout, target._layout], [], updated=[1])
    call_library(program, "copy", run, ["result"], source=program.inputs[0], result=program.inputs[1], factor=0.5)
    program.compile()((source, target))
    assert seen == [0, 0, 0.5]
    assert result.tolist() == [float(at) if start <= at < start + 5 else 0 for at in range(12)]


@pytest.mark.parametrize("observer", ["profiler", "odb"])
def test_a_recording_is_not_replayed_while_it_is_observed(recordings, observer):
    def observe(number, step):
        if number == 5:
            if observer == "odb":
                flow.odb.break_on("sin")
                stack.callback(flow.odb.clear_breakpoints)
            else:
                stack.enter_context(flow.profiler.profile())
        if number == 7:
            stack.close()

    with contextlib.ExitStack() as stack:
        losses = train("opencl", observe)
    np.testing.assert_allclose(losses, train("cpu"), 1e-4)
    assert recordings[-1] == 5
