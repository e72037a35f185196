"""A NaN, an out-of-memory and a slow op are planted in a model, and each is traced to its line."""

import re

import pytest

import braidflow as flow
from braidflow import nn

MODES = ["eager", "graph", "compile"]


def takes_a_log(x):
    shifted = x.relu() - 1
    return shifted.log()


def takes_the_root_of_zero(x):
    zeros = x * 0
    return zeros.sqrt()


def compares_all_pairs(x):
    points = x.flatten().repeat(1 << 14)
    pairs = points[:, None] * points
    return x + pairs.softmax(1).mean()


def multiplies_much(x):
    rows = x.repeat(16, 16)
    return x + (rows @ rows.t()).mean()


def takes_a_median(x):
    many = x.detach().repeat(16, 16)
    return x + many.median()


def line(fault):
    """Each is on its function's second line."""
    return f"{__file__!r}, line {fault.__code__.co_firstlineno + 2}"


class Model(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.first, self.fault, self.last = nn.Linear(4, 16), fault, nn.Linear(16, 1)

    def forward(self, x):
        return self.last(self.fault(self.first(x))).mean()


class Step(nn.Graph):
    def __init__(self, model, optimizer):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer)

    def build(self, x):
        loss = self.model(x)
        loss.backward()
        return loss


def train(mode, fault):
    flow.manual_seed(0)
    model, x = Model(fault), flow.randn(8, 4)
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
    if mode == "graph":
        Step(model, optimizer)(x)
    else:
        (flow.compile(model, fullgraph=True) if mode == "compile" else model)(x).backward()
        optimizer.step()
    return model.first.weight.sum().item()


def first_nan(mode, fault):
    flow.odb.stop_on_nan()
    try:
        with pytest.raises(RuntimeError, match="the VM stopped because") as caught:
            train(mode, fault)
    finally:
        flow.odb.restart_vm_worker()
        flow.synchronize()
    return str(caught.value)


def test_a_nan():
    assert f"log produced NaN (submitted at {line(takes_a_log)})" in first_nan("eager", takes_a_log)


def test_a_nan_in_a_fused_kernel_is_found_by_following_the_message(monkeypatch):
    name, value = re.search(r"set (\w+)=(\w+)", first_nan("graph", takes_a_log)).groups()
    monkeypatch.setenv(name, value)
    message = first_nan("graph", takes_a_log)
    assert f"because log produced NaN (submitted at {line(takes_a_log)})" in message and name not in message


@pytest.mark.parametrize("mode", MODES)
def test_a_bad_gradient_has_the_forward_line(mode, monkeypatch):
    monkeypatch.setenv("BRAIDFLOW_SKIP_PASSES", "fusion")
    with flow.autograd.set_detect_anomaly(mode == "eager", check_nan=False):
        assert line(takes_the_root_of_zero) in first_nan(mode, takes_the_root_of_zero)


@pytest.mark.filterwarnings("error")
def test_a_graph_refuses_anomaly_detection_and_names_what_works():
    with flow.autograd.detect_anomaly(), pytest.raises(RuntimeError, match=r"detect_anomaly\(\).*stop_on_nan\(\)"):
        train("graph", takes_the_root_of_zero)


@pytest.mark.parametrize("mode", MODES)
def test_running_out_of_memory(mode):
    with pytest.raises(flow.OutOfMemoryError, match=r"shape=\(2097152, 2097152\)") as caught:
        train(mode, compares_all_pairs)
    frames = [f"{str(entry.path)!r}, line {entry.lineno + 1}" for entry in caught.traceback]
    assert line(compares_all_pairs) in (frames if mode == "eager" else str(caught.value).splitlines()[1])
    assert abs(train(mode, flow.tanh)) < 100, "training goes on"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fault, op, work", [(multiplies_much, "matmul", "flops"), (takes_a_median, "median", "bytes")])
def test_a_slow_op(mode, fault, op, work):
    with flow.profiler.profile() as profile, flow.profiler.record_function("step"):
        train(mode, fault)
    rows = profile.key_averages(group_by_stack_n=1)
    (step,) = [row for row in rows if row.key == "step"]
    row = max((row for row in rows if row.key.startswith(op) and row.site == line(fault)), key=lambda row: row.bytes)
    assert getattr(row, work) >= {"flops": 2 * 128 * 256 * 128, "bytes": 4 * 128 * 256}[work]
    assert 0 < row.op_time_total <= step.op_time_total
    assert re.search(rf"^{op}.*{re.escape(line(fault))}$", rows.table(), re.MULTILINE)
