"""Graphs replay as CUDA graphs. On OpenCL, whose recordings are lists of launches, this only checks the tests."""

import os
import threading

import numpy as np
import pytest

import braidflow as flow
from braidflow.backends.drivers import driver_of
from tests.backends.opencl import test_replay
from tests.backends.opencl.test_replay import batch, train

pytestmark = pytest.mark.gpu
DEVICE = os.environ.get("REPLAY_DEVICE", "cuda")
listed_recordings = test_replay.recordings


@pytest.fixture
def driver():
    return driver_of(flow.empty(0, device=DEVICE).device)


@pytest.fixture
def recordings(driver, monkeypatch, request):
    """For each recording, how often it has been replayed."""
    if not driver.records:
        return request.getfixturevalue("listed_recordings")
    counts, record = [], driver.record

    def counted(enqueue):
        launch, number = record(enqueue), len(counts)
        counts.append(0)

        def replay():
            counts[number] += 1
            launch()

        return replay

    monkeypatch.setattr(driver, "record", counted)
    return counts


def test_new_batches_rates_and_random_numbers_reach_a_recording(recordings):
    np.testing.assert_allclose(train(DEVICE), train("cpu"), 1e-4)
    assert recordings[-1] > 1


def test_a_bad_label_raises_and_changes_nothing(recordings):
    def spoil(number, step):
        if number == 5:
            inputs, labels = batch(0, DEVICE)
            before = [each.detach().cpu() for each in step.model.parameters()]
            with pytest.raises(IndexError):
                step(inputs, labels + 4)
            assert all(flow.equal(old, new.cpu()) for old, new in zip(before, step.model.parameters()))

    assert np.isfinite(train(DEVICE, spoil)).all() and recordings[-1] > 1


def test_emptying_the_cache_changes_no_result(driver, recordings):
    losses = train(DEVICE, lambda number, step: number == 6 and driver.empty_cache())
    np.testing.assert_allclose(losses, train("cpu"), 1e-4)
    assert recordings[-1] == 3


def test_a_recording_runs_only_when_replayed_and_takes_no_other_threads_work(driver, recordings):
    source, recorded, other = (flow.full((4,), value).to(DEVICE) for value in (1.0, 0.0, 0.0))

    def copy(destination):
        driver.copy((destination._storage.buffer, 0), (source._storage.buffer, 0), 16)

    def enqueue():
        copy(recorded)
        thread = threading.Thread(target=own_copy, args=[(other._storage.buffer, 0), (source._storage.buffer, 0), 16])
        thread.start(), thread.join()

    own_copy = driver.copy
    replay = driver.record(enqueue)
    assert (recorded.tolist(), other.tolist()) == ([0] * 4, [1] * 4)
    source.fill_(2)
    replay()
    assert (recorded.tolist(), other.tolist()) == ([2] * 4, [1] * 4)


def test_a_spoilt_recording_reports_its_cause_and_leaves_the_device_usable(driver, recordings):
    def enqueue():
        if DEVICE == "cuda":
            # Waiting for a stream that is being recorded invalidates the recording.
            with pytest.raises(RuntimeError):
                driver.stream.synchronize()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        driver.record(enqueue)
    np.testing.assert_allclose(train(DEVICE), train("cpu"), 1e-4)
    assert recordings[-1] > 1
