import json

import pytest

import braidflow as flow
from braidflow import profiler


@pytest.fixture
def profile():
    x, y = flow.ones(200, 300), flow.ones(300, 400)
    with profiler.profile(activities=[profiler.ProfilerActivity.CPU], record_shapes=True) as recorded:
        with profiler.record_function('my "step"'):
            x @ y
            profiler.range_push("inner")
            x @ y
            y.t() @ y
            profiler.range_pop()
        flow.tensor([2.0, 1.0]).mode()
    return recorded


def test_averages_count_operations_and_bytes(profile):
    rows = {row.key: row for row in profile.key_averages()}
    product, step, inner = rows["matmul"], rows['my "step"'], rows["inner"]
    assert (product.count, rows["mode"].count) == (3, 1)
    assert product.flops == step.flops == 2 * (2 * 200 * 300 * 400 + 400 * 300 * 400)
    assert inner.flops == product.flops - 2 * 200 * 300 * 400
    assert product.bytes == 4 * (2 * (200 * 300 + 300 * 400 + 200 * 400) + 2 * 300 * 400 + 400 * 400)
    assert step.op_time_total == pytest.approx(product.cpu_time_total)
    assert step.self_cpu_time_total == pytest.approx(step.cpu_time_total - inner.cpu_time_total)


def test_grouping_and_the_table(profile):
    by_shape = {row.input_shapes: row.count for row in profile.key_averages(True) if row.key == "matmul"}
    assert by_shape == {((200, 300), (300, 400)): 2, ((400, 300), (300, 400)): 1}
    assert sum(__file__ in row.site for row in profile.key_averages(group_by_stack_n=1) if row.key == "matmul") == 3
    header, first = profile.key_averages().table(sort_by="count", row_limit=1).splitlines()
    assert "GFLOP/s" in header and "Bytes" in header and first.split()[:2] == ["matmul", "3"]
    with pytest.raises(ValueError, match="cpu_time_total"):
        profile.key_averages().table(sort_by="speed")


def test_the_trace_has_a_row_a_thread_and_arrows(profile, tmp_path):
    profile.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    threads = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    assert {"flow-scheduler", "flow-worker"} < set(threads.values())
    assert 'my "step"' in {event["name"] for event in events}
    starts, ends = ({event["id"]: event for event in events if event["ph"] == phase} for phase in "sf")
    assert starts.keys() == ends.keys() and len(starts) >= 3
    slices = {(event["tid"], event["ts"]) for event in events if event["ph"] == "X"}
    for number, start in starts.items():
        end = ends[number]
        assert start["ts"] < end["ts"] and threads[end["tid"]] == "flow-worker" != threads[start["tid"]]
        assert {(start["tid"], start["ts"]), (end["tid"], end["ts"])} <= slices


def test_a_schedule_records_only_its_active_steps():
    reports, x = [], flow.ones(2)
    cycle = profiler.schedule(wait=1, warmup=1, active=2, repeat=2, skip_first=1)

    def report(recorded):
        reports.append([row.key for row in recorded.key_averages() if row.key != "neg"])

    with profiler.profile(schedule=cycle, on_trace_ready=report) as recorded:
        for step in range(15):
            with profiler.record_function(str(step)):
                x.neg()
            recorded.step()
    assert reports == [["3", "4"], ["7", "8"]]


def test_misuse_is_refused():
    with profiler.profile() as outer:
        with pytest.raises(RuntimeError, match="already on"), profiler.profile():
            pass
        with pytest.raises(RuntimeError, match="still recording"):
            outer.key_averages()
        flow.ones(1)
    assert [row.key for row in outer.key_averages()] == ["ones"]
    with pytest.raises(NotImplementedError, match="profile_memory"):
        profiler.profile(profile_memory=True)
    with pytest.raises(RuntimeError, match="one or both"):
        profiler.profile(activities=["cuda"])
