"""Hooks on saved tensors, anomaly detection and the profiler."""

import json

import pytest

import braidflow as flow
from tests.autograd.test_function import root
from tests.scenarios import both, leaf, like_pytorch, values


@like_pytorch
def test_saved_tensors_go_through_hooks_and_keep_their_history(m):
    packed = []

    def pack(tensor):
        packed.append(tuple(tensor.shape))
        return tensor.tolist()

    x = leaf(m, 3)
    with m.autograd.graph.saved_tensors_hooks(pack, lambda data: m.tensor(data, dtype=m.float64)):
        y = (root(m)(x) * x).sqrt()
    (grad,) = m.autograd.grad((y * y * y).sum(), x, create_graph=True)
    return packed, grad, m.autograd.grad(grad.sum(), x)


@like_pytorch
def test_save_on_cpu(m):
    x = leaf(m, 3)
    with m.autograd.graph.save_on_cpu():
        (x * x).sqrt().sum().backward()
    return x.grad


@both
def test_increment_version(m):
    scale = values(m, 3)
    y = leaf(m, 3) * scale
    m.autograd.graph.increment_version(scale)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@both
@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_detection_names_the_forward_call(m):
    with m.autograd.set_detect_anomaly(True):
        (leaf(m, 3) * 2).sum().backward()
        y = (-leaf(m, 3)).sqrt()
        with pytest.warns(UserWarning, match="test_tools.py"), pytest.raises(RuntimeError, match="Sqrt.* nan values"):
            y.sum().backward()
    (-leaf(m, 3)).sqrt().sum().backward()


def test_profile(tmp_path):
    x = values(flow, 3)
    with flow.autograd.profiler.profile() as profile, flow.autograd.profiler.record_function("block"):
        (x * x * x).sqrt()
    rows = {row.key: row for row in profile.key_averages()}
    assert {name: row.count for name, row in rows.items()} == {"mul": 2, "sqrt": 1, "block": 1}
    assert sum(row.self_cpu_time_total for row in rows.values()) == pytest.approx(rows["block"].cpu_time_total)
    lines = profile.key_averages().table(sort_by="cpu_time_total", row_limit=1).splitlines()
    assert [line.split()[0] for line in lines] == ["Name", "block"]
    profile.export_chrome_trace(tmp_path / "trace.json")
    assert [event["ph"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]].count("X") == 4
