"""Measured tuning of the CPU's products."""

import numpy as np
import pytest

import braidflow as flow
from braidflow.backends.cpu import tuning
from braidflow.backends.cpu.product.leanings import ALTERNATIVES, Leanings, leaning, leanings
from braidflow.kernel.targets.processor import current_target
from tests.backends.support import planning_for
from tests.backends.test_products import compare
from tests.lite.served_models import dense

LEANINGS = [Leanings(**{name: value}) for name, values in ALTERNATIVES.items() for value in values]
LEANINGS += [Leanings(**{name: values[end] for name, values in ALTERNATIVES.items()}) for end in (0, -1)]


@pytest.fixture
def trials(monkeypatch, tmp_path):
    """The counts of programs that are timed together."""
    counts, seconds = [], tuning.seconds
    monkeypatch.setattr(tuning, "seconds", lambda *given: counts.append(len(given[0])) or seconds(*given))
    monkeypatch.setenv("BRAIDFLOW_CACHE_DIR", str(tmp_path))
    return counts


def multiply(seed=0):
    with planning_for(current_target()):
        compare(lambda m, x, w: x @ w, [(421, 300), (300, 270)], seed)


@pytest.mark.parametrize("chosen", LEANINGS, ids=lambda chosen: "-".join(map(str, chosen)))
def test_every_leaning_gives_the_right_result(chosen):
    with leaning(chosen), planning_for(current_target()):
        compare(lambda m, x, w: x @ w, [(421, 700), (700, 270)], 0)
        for stride in (1, 2):
            shapes = [(3, 130, 23, 21), (150, 130, 3, 3)]
            compare(lambda m, x, w, stride=stride: m.nn.functional.conv2d(x, w, None, stride, 1), shapes, 0)


def test_winners_come_from_the_disk_the_second_time(trials, monkeypatch, tmp_path):
    multiply()
    assert not trials
    monkeypatch.setenv("BRAIDFLOW_CPU_TUNE", "1")
    multiply()
    assert trials and min(trials) > 1
    trials.clear()
    multiply()
    assert not trials
    winner, *others = tmp_path.glob("tuned_*")
    assert len(others) == 2
    winner.write_bytes(b"damaged")
    multiply()
    assert trials


@pytest.mark.parametrize(("others", "expected"), [(0.5, 1), (0.99, 0)])
def test_only_a_clear_gain_displaces_the_cost_model(others, expected, trials, monkeypatch):
    monkeypatch.setattr(tuning, "seconds", lambda programs, _: [1.0] + [others] * (len(programs) - 1))
    seen, choose = [], tuning._choose
    monkeypatch.setattr(tuning, "_choose", lambda plan: seen.append(choose(plan)) or seen[-1])
    with tuning.tuning():
        multiply()
    assert {each.tile for each in seen} == {expected} and leanings() == Leanings()


def test_trials_run_while_the_vm_is_paused_and_touch_no_tensor(trials):
    left, right, result = flow.ones(300, 300), flow.ones(300, 300), flow.zeros(300, 300)
    with planning_for(current_target()), tuning.tuning():
        flow.odb.stop_vm_worker()
        try:
            result.addmm_(left, right)
        finally:
            flow.odb.restart_vm_worker()
    assert trials and (result == 300).all()


def test_a_predictor_tunes_when_it_is_asked_to(trials):
    model, results = dense(batch=256, width=256)[0], []
    for tune in (False, True):
        predictor = flow.lite.Predictor(model, tune=tune)
        results += predictor.run({port.name: np.ones(port.shape, "f") for port in predictor.inputs})[:1]
        assert bool(trials) == tune
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-5)


def test_each_count_of_a_predictors_threads_has_its_own_winners(trials):
    model, is_timed = dense(batch=256, width=256)[0], []
    for threads in (1, 3, 1):
        flow.lite.Predictor(model, threads=threads, tune=True)
        is_timed.append(bool(trials))
        trials.clear()
    assert is_timed == [True, True, False]
