"""Matrix products and convolutions on OpenCL, in both styles, and their tuning."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import braidflow as flow
from braidflow.backends.drivers import driver_of
from braidflow.backends.gpu import tuning
from braidflow.core.op import forget_plans
from tests.support import run_program

CASES = ["matrices", "convolutions", "depthwise", "long_sums", "empty_sizes", "types", "epilogues", "tilings"]


def run_case(name, style, *wrapper, **environment):
    source = f"import runpy; runpy.run_path({str(Path(__file__).with_name('product_cases.py'))!r})[{name!r}]()"
    command = [*wrapper, sys.executable, "-c", source]
    environment = os.environ | environment | {"BRAIDFLOW_OPENCL_STYLE": style}
    child = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert child.returncode == 0, child.stderr[-4000:]


@pytest.mark.parametrize("style", ["cpu", "gpu"])
@pytest.mark.parametrize("name", CASES)
def test_equals_the_cpu(name, style):
    run_case(name, style)


def test_work_groups_fit_a_small_device():
    run_case("small_devices", "gpu")


@pytest.mark.parametrize("style", ["cpu", "gpu"])
def test_no_race_or_stray_access(style, tmp_path):
    # Oclgrind cannot follow the optimiser's `freeze` instruction, and the cache's key does not know of its options.
    command = "oclgrind --data-races --uninitialized --max-errors 5 --build-options -cl-opt-disable".split()
    run_case("simulated", style, *command, "--log", tmp_path / "log", BRAIDFLOW_CACHE_DIR=str(tmp_path))
    assert (tmp_path / "log").read_text() == ""


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """An entry for each timing, with a tuner that knows nothing. The third candidate is the fastest."""
    driver, made = driver_of(flow.empty(0, device="opencl").device), []

    def seconds(run, synchronize):
        made.append(run())
        return abs(len(made) - 3)

    monkeypatch.setenv("BRAIDFLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(driver._tuner, "_winners", {})
    monkeypatch.setattr(tuning, "seconds", seconds)
    yield made
    forget_plans()


def multiply(size):
    matrix = flow.ones(size, size).to("opencl")
    assert (matrix @ matrix).cpu().eq(size).all()


def test_a_class_is_timed_once_and_only_on_the_thread_that_asks(timings):
    multiply(20)
    with flow.opencl.tuning():
        thread = threading.Thread(target=multiply, args=[21])
        thread.start(), thread.join()
        assert not timings
        multiply(20)
        count = len(timings)
        multiply(22)
        assert len(timings) == count > 1
        multiply(40)
    multiply(80)
    assert len(timings) == 2 * count


def test_the_fastest_wins_on_its_own_device_and_a_refused_one_never(timings):
    def trial(candidate):
        if candidate == "a":
            raise ZeroDivisionError
        return lambda: None

    def choose(identity):
        return tuning.Tuner(identity, None, ZeroDivisionError).choose("problem", "abcde", trial)

    assert choose("one") == "a"
    with flow.opencl.tuning():
        assert choose("one") == "d"
    assert (choose("one"), choose("other"), len(timings)) == ("d", "a", 4)


def test_later_processes_use_the_winner_and_survive_its_damage(tmp_path):
    def run(tune):
        source = """
            from unittest import mock
            from braidflow.backends.gpu.products import contraction
            from braidflow.backends.gpu import tuning
            matrix = flow.ones(20, 20).to("opencl")
            with mock.patch.object(tuning, "seconds", wraps=tuning.seconds) as seconds:
                with mock.patch.object(contraction, "_launch", wraps=contraction._launch) as launch:
                    assert (matrix @ matrix).cpu().eq(20).all()
            print(seconds.call_count, launch.call_args.args[-1])
        """
        child = run_program(source, 300, BRAIDFLOW_CACHE_DIR=str(tmp_path), BRAIDFLOW_OPENCL_TUNE=tune)
        assert child.returncode == 0, child.stderr
        count, tiling = child.stdout.strip().split(" ", 1)
        return int(count), tiling

    count, winner = run("1")
    (entry,) = tmp_path.glob("tuned_*")
    assert count > 1 and entry.read_bytes().endswith(winner.encode())
    assert run("1") == run("0") == (0, winner)
    entry.write_bytes(entry.read_bytes()[:-3])
    assert run("1")[0] == count
