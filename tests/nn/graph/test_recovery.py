"""After running out of memory, a data error, an interruption, a fork or a failed compile, a graph goes on."""

import copy
import gc
import itertools
import sys

import pytest

import braidflow as flow
from braidflow import _native, nn
from braidflow.graph.cache import compiling
from braidflow.tensor.autocast import casting_to
from braidflow.tensor.state import state as thread_state
from braidflow.tensor.state import traced_by
from tests.graph.support import (
    Trainer,
    Wrapped,
    assert_close,
    batches,
    both_compilers,
    compiled,
    eager_step,
    next_line,
    small_model,
)
from tests.runtime.support import output_of
from tests.scenarios import without_collector
from tests.support import run_program

# For programs, which need not import PyTorch with the tests' helpers.
TRAINER = """
        from braidflow import nn

        class Trainer(nn.Graph):
            def __init__(self, width=8):
                super().__init__()
                flow.manual_seed(0)
                self.model = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.GELU())
                self.add_optimizer(flow.optim.SGD(self.model.parameters(), 0.1, momentum=0.9))

            def build(self, x):
                loss = self.model(x).square().mean()
                loss.backward()
                return loss
"""


def training(*middle, fuses=True):
    model = small_model(nn.BatchNorm1d(6, momentum=None), nn.Dropout(), *middle)
    optimizer = flow.optim.NAdam(model.parameters(), eps=1e-3)
    graph = Trainer(model, optimizer)
    graph.config.allow_fuse_model_update_ops(fuses)
    return graph, optimizer


def follows_eager(graph, optimizer):
    twin, other = copy.deepcopy((graph.model, optimizer))
    for batch in batches(2):
        state = flow.get_rng_state()
        loss = graph(*batch)
        flow.set_rng_state(state)
        assert_close(loss, eager_step(twin, other, *batch))


@both_compilers
def test_out_of_memory(compiler):
    def function(x):
        wide = x.expand(1 << 21, 1 << 21).cumsum(0)
        return wide.cumsum(1).sum()

    with pytest.raises(flow.OutOfMemoryError, match=r"TiB\) in (function|Wrapped)"):
        compiler(function)(flow.ones(1))
    assert compiler(flow.neg)(flow.ones(1)) == -1


def test_a_smaller_batch_fits_after_the_first_did_not():
    source = """
        graph, x = Trainer(256), flow.randn(1 << 14, 256)
        while not graph.is_compiled:
            try:
                print(graph(x).item() > 0, graph.model[1].num_batches_tracked.item(), len(x) < 1 << 14)
            except flow.OutOfMemoryError:
                x = x[: len(x) // 2]
    """
    assert output_of(TRAINER + source, BRAIDFLOW_MEMORY_LIMIT="32MiB") == ["True", "1", "True"]


class Median(nn.Module):
    """An op without a kernel, which cuts the plan in two."""

    def forward(self, x):
        return x - x.kthvalue(4, 1, keepdim=True).values


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("middle", [nn.Identity, Median])
def test_no_failed_allocation_leaks_or_changes_anything(middle, steps):
    (graph, optimizer), (batch,) = training(middle()), batches(1)
    for _ in range(steps):
        graph(*batch)
    before, random_state = copy.deepcopy(graph.state_dict()), flow.get_rng_state()
    gc.collect()
    with without_collector():
        baseline = flow.memory.allocated()
        for failing in itertools.count(1):
            _native.fail_allocation(failing)
            try:
                graph(*batch)
                break
            except flow.OutOfMemoryError:
                pass
            finally:
                _native.fail_allocation(0)
            flow.synchronize()
            assert flow.memory.allocated() == baseline or not steps, failing
            assert_close([graph.state_dict(), flow.get_rng_state()], [before, random_state])
    assert failing > 2
    follows_eager(graph, optimizer)


@both_compilers
def test_a_bad_lookup_names_its_line(compiler):
    def function(ids):
        places.append(next_line())
        rows = nn.functional.embedding(ids, table)
        return (rows * 2).sum()

    table, places = flow.ones(10, 4), []
    wrapped = compiler(function)
    function(flow.tensor([1]))
    bad, good = wrapped(flow.tensor([20])), wrapped(flow.tensor([2]))
    assert good == 8
    with pytest.raises(IndexError, match="20.*10.*" + places[0]):
        bad.item()
    wrapped(flow.tensor([20]))
    with pytest.raises(IndexError):
        flow.synchronize()


@pytest.mark.parametrize("fuses", [True, False])
@pytest.mark.parametrize("middle", [nn.Identity, Median])
def test_a_bad_label_changes_no_tensor(middle, fuses):
    def tensors():
        averages = [[each["exp_avg"], each["exp_avg_sq"]] for each in optimizer.state.values()]
        return copy.deepcopy([graph.model.state_dict(), averages])

    (graph, optimizer), ((inputs, labels),) = training(middle(), fuses=fuses), batches(1)
    graph(inputs, labels)
    before = tensors()
    with pytest.raises(IndexError, match=r"support.py', line"):
        graph(inputs, labels + 9).item()
    assert_close(tensors(), before)
    follows_eager(graph, optimizer)
    flow.synchronize()


class Failing(nn.Module):
    error = None

    def forward(self, x):
        if self.error is not None:
            self.error(x)
        return x


def interrupt(x):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("action", "error"),
    [(lambda x: x.view(5), RuntimeError), (lambda x: x.tolist(), RuntimeError), (interrupt, KeyboardInterrupt)],
)
def test_a_failed_compile_leaves_the_model_usable(action, error):
    (graph, optimizer), (batch,) = training(failing := Failing()), batches(1)
    before, tracing, failing.error = copy.deepcopy(graph.state_dict()), sys.gettrace(), action
    for call in (graph, lambda inputs, labels: compiled(graph.model)(inputs)):
        with pytest.raises(error):
            call(*batch)
    assert not graph.is_compiled and flow.is_grad_enabled() and gc.isenabled() and sys.gettrace() is tracing
    assert_close(graph.state_dict(), before)
    failing.error = None
    follows_eager(graph, optimizer)


@pytest.mark.parametrize("scope", [traced_by, casting_to])
def test_a_scope_that_ctrl_c_abandons_restores_nothing_later(scope):
    with pytest.raises(KeyboardInterrupt), compiling(), scope(object()):
        # As if the signal came just before its `__exit__`.
        (abandoned := scope(None)).__enter__()
        raise KeyboardInterrupt
    del abandoned
    gc.collect()
    assert (thread_state.tracer, thread_state.autocast) == (None, None)


def test_ctrl_c_at_any_moment_of_a_compile():
    source = """
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        x = flow.randn(4, 8)
        unbroken, graph, interruptions = Trainer(), Trainer(), 0
        expected = [unbroken(x).item() for _ in range(3)]
        while not graph.is_compiled:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0002 * 1.1**interruptions)
                graph(x)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interruptions += 1
        taken = graph.model[1].num_batches_tracked.item()
        print(interruptions > 5, graph(x).item() == expected[taken], graph.model(x).requires_grad)
    """
    assert output_of(TRAINER + source) == ["True"] * 3


def test_a_forked_child_goes_on_training():
    source = """
        import os
        graph, x = Trainer(256), flow.randn(512, 256)
        graph(x), graph(x)
        child = os.fork()
        if child:
            os.waitpid(child, 0)
        print(graph(x).item(), Trainer()(x[:, :8]).item(), flush=True)
    """
    words = output_of(TRAINER + source)
    assert len(words) == 4 and words[:2] == words[2:]


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("sys.exit(3)", 3), ("1 / 0", 1)])
def test_exit_with_steps_queued(ending, code):
    source = f"""
        import sys
        graph, x = Trainer(), flow.randn(4, 8)
        flow.odb.stop_vm_worker()
        graph(x), graph(x)
        {ending}
    """
    result = run_program(TRAINER + source)
    assert result.returncode == code and len(result.stderr.splitlines()) == (3 if code == 1 else 0)


def test_graphs_that_are_dropped_leave_nothing():
    source = """
        import gc, os, resource

        def usage():
            handles, threads = (len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task"))
            return handles, threads, flow.memory.allocated(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

        def build(count):
            for _ in range(count):
                graph = Trainer(256)
                graph(flow.ones(4, 256)).item()
                flow.compile(graph.model)(flow.ones(4, 256)).sum().backward()
            del graph
            flow.synchronize()

        build(20)
        before = usage()
        build(200)
        after = usage()
        print(after[:3] == before[:3], after[3] - before[3] < 10)
    """
    assert output_of(TRAINER + source) == ["True"] * 2


def test_dropping_a_graph_frees_its_model_at_once():
    gc.collect()
    with without_collector():
        baseline = flow.memory.allocated()
        graph, optimizer = training()
        graph(*batches(1)[0]).item()
        Wrapped(graph.model)(batches(1)[0][0])
        del graph, optimizer
        flow.synchronize()
        assert flow.memory.allocated() == baseline
