"""The profiler on accelerators. The oracle is the CPU's profile of the same program."""

import json

import pytest

import braidflow as flow
from braidflow import profiler
from braidflow.backends.drivers import driver_of
from braidflow.runtime.ranges import Kind
from tests.accelerators import on_each_accelerator

pytestmark = on_each_accelerator


class Scores(flow.nn.Graph):
    def build(self, x):
        shifted = (x + 1).exp()
        return shifted.cumsum(1)


def profiled(function, device):
    x = flow.ones(2, 3, device=device)
    function(x), function(x)
    activities = [profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.CUDA]
    with profiler.profile(activities=activities) as recorded, profiler.record_function("all"):
        function(x)
    return recorded


def described(recorded, kind):
    return [
        (each.name, each.site, [*map(list, each.input_shapes)], [*map(list, each.output_shapes)], *each[-2:])
        for each in recorded.events()
        if each.kind is kind
    ]


def eager(x):
    return (x + 1).exp().exp()


@pytest.mark.parametrize("make", [lambda: eager, Scores], ids=["eager", "graph"])
def test_a_device_has_the_ranges_of_the_cpu(device, make):
    expected = described(profiled(make(), "cpu"), Kind.RUN)
    assert len(expected) > 1 and all(site.file == __file__ for _, site, *_ in expected)
    assert described(profiled(make(), device), Kind.DEVICE) == expected


def test_op_time_is_the_devices_and_is_read_only_at_the_end(device, monkeypatch):
    x, driver, readings = flow.ones(2, 3, device=device), driver_of(device), []
    own = driver.seconds_between
    monkeypatch.setattr(driver, "seconds_between", lambda *marks: readings.append(own(*marks)) or readings[-1])
    with profiler.profile() as recorded, profiler.record_function("all"):
        eager(x)
        assert not readings
    spans = [each for each in recorded.events() if each.kind is Kind.DEVICE]
    assert all(
        0 < each.seconds and each.seconds in [pytest.approx(one, abs=1e-9) for one in readings] for each in spans
    )
    rows = {row.key: row for row in recorded.key_averages()}
    assert {key: row.count for key, row in rows.items()} == {"all": 1, "add": 1, "exp": 2}
    assert rows["add"].op_time_total == rows["add"].self_device_time_total == spans[0].seconds * 1e6
    assert rows["all"].device_time_total == pytest.approx(sum(each.seconds for each in spans) * 1e6)
    assert recorded.key_averages().table(sort_by="cuda_time_total").splitlines()[1].startswith("all")
    assert recorded.key_averages().table(sort_by="self_cuda_time_total").splitlines()[-1].startswith("all")


def test_the_trace_has_a_track_for_the_device(device, tmp_path):
    profiled(eager, device).export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (track,) = [each["tid"] for each in events if each["ph"] == "M" and each["args"]["name"] == str(device)]
    assert [each["name"] for each in events if each["ph"] == "X" and each["tid"] == track] == ["add", "exp", "exp"]
    starts, ends = ({each["id"]: each for each in events if each["ph"] == phase} for phase in "sf")
    assert len(starts) == 3 and starts.keys() == ends.keys()
    assert all(ends[number]["tid"] == track != start["tid"] for number, start in starts.items())


def test_a_failed_op_leaves_the_profile_whole(device):
    x = flow.ones(2, 3, device=device)
    with profiler.profile() as recorded:
        with pytest.raises(IndexError):
            x[flow.tensor([5], device=device)]
        x.exp()
    assert [name for name, *_ in described(recorded, Kind.DEVICE)][-2:] == ["index", "exp"]
