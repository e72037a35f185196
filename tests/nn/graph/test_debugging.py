"""What graphs show of themselves: in print, in odb, in the profiler and in tracebacks."""

import re
import threading
import traceback

import pytest

import braidflow as flow
from braidflow import nn, odb
from braidflow.runtime.sites import PACKAGE
from tests.graph.support import Trainer, Wrapped, batches, both_compilers, compiled, small_model
from tests.odb.support import running_again  # noqa: F401


def trainer():
    model = small_model()
    return Trainer(model, flow.optim.SGD(model.parameters()))


def chain(x):
    product = x @ x
    logs = (product - 3).log()
    return logs.softmax(0)


FIRST = chain.__code__.co_firstlineno


def test_print():
    graph = trainer()
    assert re.match(r"Trainer_\d+: training graph, not compiled yet", str(graph)) and graph.name in str(graph)
    graph(*batches(1)[0])
    for part in ("(0): Linear(", "(optimizer.0): SGD", "input %inputs: float64[8, 4]", "store %model.0.weight"):
        assert part in str(graph)
    assert re.search(r"support.py:\d+, backward", str(graph)) and "1 segment," in str(graph)


@pytest.mark.parametrize("level", range(-1, 4))
def test_debug_levels(level, capsys):
    graph, (batch,) = trainer(), batches(1)
    graph.debug(level)
    graph(*batch)
    text = capsys.readouterr().out
    assert (": plan: " in text, "  Linear(float64[8, 4])" in text) == (level >= 0, level >= 1)
    assert text.count("input %inputs") == {2: 2, 3: text.count(" ops (")}.get(level, 0)
    graph(*batch)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("size", [1, 2, 5])
def test_the_calls_in_flight_are_bounded(size):
    graph, x, results = Wrapped(flow.neg), flow.ones(2), []
    graph.config.set_outputs_buffer_size(size)
    odb.stop_vm_worker()
    results += [graph(x) for _ in range(size)]
    with pytest.raises(RuntimeError, match="paused"):
        graph(x)
    waiting = threading.Thread(target=lambda: results.append(graph(x)))
    waiting.start()
    waiting.join(0.05)
    assert waiting.is_alive() and len(odb.pending()) == size
    odb.step()
    waiting.join(30)
    assert len(results) == size + 1 and len(odb.pending()) == size
    odb.restart_vm_worker()
    assert [each.tolist() for each in results] == [[-1, -1]] * (size + 1)


@both_compilers
def test_pending_lists_the_kernels_with_their_lines(compiler):
    wrapped, x = compiler(chain), flow.ones(4, 4)
    odb.stop_vm_scheduler()
    result = wrapped(x)
    listed = odb.pending()
    assert "matmul" in listed[0].op and listed[-1].op == "softmax" and listed[-1].waits_for
    assert {each.file for each in listed} == {__file__} and listed[-1].line == FIRST + 3
    assert len(odb.step(len(listed))) == len(listed) and result.tolist() == [[0.25] * 4] * 4


@both_compilers
@pytest.mark.parametrize("op", ["softmax", "log", "matmul"])
def test_breakpoints_hold_even_fused_ops(compiler, op):
    wrapped, x = compiler(chain), flow.ones(4, 4)
    wrapped(x)
    odb.break_on(op)
    result = wrapped(x)
    assert re.search(f"breakpoint on .*{op}.*test_debugging.py", str(odb.wait()))
    assert op in odb.pending()[0].op
    odb.restart_vm_worker()
    assert result.sum() == 4


@both_compilers
def test_the_nan_watch_names_the_kernel_and_its_line(compiler):
    wrapped = compiler(chain)
    wrapped(flow.zeros(4, 4))
    odb.stop_on_nan()
    assert wrapped(flow.ones(4, 4)).sum() == 4
    with pytest.raises(RuntimeError, match=f"log produced NaN.*test_debugging.py', line {FIRST + 1}"):
        wrapped(flow.zeros(4, 4)).tolist()
    odb.restart_vm_worker()
    assert wrapped(flow.zeros(4, 4)).isnan().all()


def test_the_nan_watch_stops_ahead_of_the_update():
    graph, ((inputs, labels),) = trainer(), batches(1)
    graph(inputs, labels)
    odb.stop_on_nan()
    inputs.numpy()[0, 0] = float("nan")
    graph(inputs, labels)
    assert "produced NaN" in str(odb.wait()) and "fused_update" in [each.op for each in odb.pending()]


def test_the_profiler_shows_each_kernel_at_its_line():
    graph, x = Wrapped(chain), flow.ones(64, 64)
    graph(x)
    with flow.profiler.profile() as profile, flow.profiler.record_function("steps"):
        graph(x), graph(x)
    rows = {each.key: each for each in profile.key_averages(group_by_stack_n=1)}
    assert rows["softmax"].count == 2 and re.search(f"test_debugging.py.*{FIRST + 3}", rows["softmax"].site)
    assert [each.flops >= 4 * 64**3 for name, each in rows.items() if "matmul" in name or name == "steps"] == [True] * 2


def another_shape():
    (graph := Wrapped(flow.neg))(flow.ones(1))
    graph(flow.ones(2))


MISTAKES = {
    "input": another_shape,
    "shapes": lambda: Wrapped(nn.Linear(3, 3))(flow.ones(2)),
    "read": lambda: Wrapped(lambda x: x.item())(flow.ones(1)),
    "function": lambda: compiled(lambda x: x.view(3))(flow.ones(1)),
    "fullgraph": lambda: compiled(lambda x: x.item())(flow.ones(1)),
    "module": lambda: compiled(nn.Linear(3, 3))(flow.ones(2)),
    "config": lambda: nn.Graph().config.set_outputs_buffer_size(0),
    "state": lambda: trainer().load_state_dict({}),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_at_most_two_frames_are_ours(name):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        MISTAKES[name]()
    text = "".join(traceback.format_exception(caught.value))
    assert 1 <= text.count(f'File "{PACKAGE}') <= 2 and text.count("Traceback") == 1, text
