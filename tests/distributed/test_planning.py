"""Planning for a world from one process agrees with real ranks."""

import json
import subprocess
import sys

import numpy as np
import pytest

import braidflow as flow
from braidflow import distributed as dist
from braidflow import nn, planning
from braidflow.core import world
from braidflow.distributed import checkpoint
from braidflow.graph import drivers, encoding
from braidflow.graph.global_plan import MetaPlan
from braidflow.runtime import communicator
from braidflow.sbp import broadcast, split
from tests.distributed.ranks import ROOT, run_ranks
from tests.distributed.test_training import Trainer


def build(width=64, batch=301):
    """Data and tensor parallelism, with uneven pieces of the batch."""
    mesh = flow.placement("cpu", np.arange(flow.env.get_world_size()).reshape(-1, 2))
    model = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * width, width))
    model.to_global(mesh, [broadcast, broadcast]).to_empty(device="cpu")
    model[0].to_global(sbp=[broadcast, split(0)])
    model[3].to_global(sbp=[broadcast, split(1)])
    for each in model.parameters():
        nn.init.constant_(each, 0.01)
    optimizer = flow.optim.Adam(model.parameters())
    inputs = flow.ones(batch, width, placement=mesh, sbp=[split(0), broadcast])
    labels = flow.zeros(batch, dtype=flow.int64, placement=mesh, sbp=[split(0), broadcast])
    return Trainer(model, optimizer), optimizer, (inputs, labels)


def train(*sizes):
    graph, _, data = build(*sizes)
    while True:
        graph(*data).item()


def run_for_real():
    graph, optimizer, data = build()
    sizes, sent, make, submit = [], [], drivers.GlobalPlan, communicator.submit
    drivers.GlobalPlan = lambda *given: sizes.append(len(encoding.encode(given[2]))) or make(*given)
    graph(*data).item()

    class Counting:
        def __init__(self, real):
            self.real = real

        def __getattr__(self, name):
            return getattr(self.real, name)

        def exchange(self, sends, receives):
            sent.append(sum(array.nbytes for _, array in sends))
            self.real.exchange(sends, receives)

        def all_reduce(self, source, result):
            sent.append(2 * source.nbytes * (len(self.real.ranks) - 1) // len(self.real.ranks))
            self.real.all_reduce(source, result)

    def counted(name, ranks, signature, work, *more, **keywords):
        submit(name, ranks, signature, lambda channel: work(Counting(channel)), *more, **keywords)
        # A rank that runs ahead of its collectives holds their buffers sooner.
        flow.synchronize()

    communicator.submit = counted
    flow.synchronize()
    flow.memory.reset_peak()
    before = flow.memory.allocated()
    graph(*data)
    flow.synchronize()
    working = flow.memory.peak() - before + sum(each.to_local().nbytes for each in data)
    moments = [each[name] for each in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    state = sum(each.to_local().nbytes for each in (*graph.model.parameters(), *moments))
    everyone = communicator.share("figures", range(4), [state, working, len(sent), sum(sent), *sizes])
    if world.rank() == 0:
        print(json.dumps(everyone))


def test_the_figures_are_those_of_a_real_run():
    (graph,) = planning.plan(train, 4).graphs
    real = json.loads(run_ranks(4, run_for_real).stdout)
    for figures, (state, working, collectives, sent, size) in zip(graph.ranks, real, strict=True):
        assert (figures.state_bytes, figures.collectives, figures.sent_bytes) == (state, collectives, sent)
        # The allocator rounds blocks up, and the plans differ in the type of their placement.
        assert figures.working_bytes == pytest.approx(working, rel=0.1)
        assert figures.plan_bytes == pytest.approx(size, rel=0.01)
    assert graph.ranks[0].working_bytes > graph.ranks[2].working_bytes


def reshard():
    everyone, some = flow.placement("cpu", np.arange(12).reshape(6, 2)), flow.placement("cpu", [9, 2, 3, 4, 11])

    def function(x):
        return x.to_global(sbp=[split(1), split(0)]).exp().sum(1).to_global(some, broadcast), x.softmax(0)

    flow.compile(function, fullgraph=True)(flow.ones(27, 15, placement=everyone, sbp=[split(0), split(0)]))


@pytest.mark.parametrize("program", [reshard, lambda: train(6, 27)])
def test_ranks_that_share_a_measurement_are_equal(program, monkeypatch):
    (folded,) = planning.plan(program, 12).graphs
    monkeypatch.setattr(planning, "_role", lambda metas, steps: lambda rank: rank)
    (each,) = planning.plan(program, 12).graphs
    assert [figures[:4] for figures in folded.ranks] == [figures[:4] for figures in each.ranks]


def test_a_large_world_needs_few_plans_and_no_weights():
    flow.synchronize()
    flow.memory.reset_peak()
    before = flow.memory.allocated()
    report = planning.plan(train, 1024, 1 << 15, 2048)
    assert flow.memory.peak() - before < 1 << 20
    (graph,) = report.graphs
    assert len(graph.ranks) == 1024 and len(set(map(id, graph.ranks))) == 4
    assert graph.ranks[1023].state_bytes == 3 * 4 * (2**32 + 2**16 + 2**15)
    assert report.stopped_at == (__file__, train.__code__.co_firstlineno + 3)
    assert len(str(graph).splitlines()) <= 6
    assert world.size() == 1 and not MetaPlan.listeners and not flow.ones(1).is_meta


@pytest.mark.parametrize(
    "ranks, text",
    [([3], "3"), ([0, 1, 2, 3, 8], "0-3, 8"), ([0, 2, 3, 4], "0, 2-4"), (range(1, 512, 2), "1-511 by 2")],
)
def test_lists_of_ranks(ranks, text):
    assert planning._listed(ranks) == text


def test_a_graph_on_meta_placements_gives_meta_results():
    place = flow.placement("meta", [0])
    layer = nn.Linear(3, 5, device="meta").to_global(place, split(0))
    inputs = flow.ones(4, 3, placement=place, sbp=broadcast)
    result = flow.compile(layer, fullgraph=True)(inputs)
    assert (result.shape, result.placement, result.sbp) == ((4, 5), place, (split(1),))
    result.sum().backward()
    assert layer.weight.grad.is_meta and layer.weight.grad.shape == (5, 3)
    real = flow.ones(2, placement=flow.placement("cpu", [0]), sbp=broadcast)
    with pytest.raises(RuntimeError, match="cannot mix placements"):
        flow.compile(lambda x, y: (x + 1, y + 1), fullgraph=True)(inputs, real)


def test_programs_that_cannot_be_planned():
    with pytest.raises(ValueError, match="at least 1, but got 0"):
        planning.plan(train, 0)
    with pytest.raises(planning.NothingToPlan, match="called no nn.Graph"):
        planning.plan(lambda: None, 2)
    with pytest.raises(planning.NothingToPlan, match="test_planning.py', line .* before it has called a graph"):
        planning.plan(lambda: flow.ones(()).item(), 2)
    with pytest.raises(ZeroDivisionError):
        planning.plan(lambda: 1 / 0, 2)
    assert world.size() == 1


ENDINGS = {
    "save": lambda graph, path: flow.save(graph.model.state_dict(), path, global_dst_rank=0),
    "shards": lambda graph, path: checkpoint.save(graph.model.state_dict(), checkpoint_id=path.parent),
    "all_reduce": lambda graph, path: dist.all_reduce(flow.ones(1, device="cpu")),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_planned_program_sends_and_saves_nothing(ending, tmp_path):
    (path := tmp_path / "model.pt").write_text("trained")

    def program():
        assert dist.get_world_size() == 6
        dist.barrier()
        graph, _, data = build(4, 6)
        graph(*data)
        ENDINGS[ending](graph, path)

    assert planning.plan(program, 6).stopped_at.line == ENDINGS[ending].__code__.co_firstlineno
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "trained" and dist.get_world_size() == 1


def test_the_command(tmp_path):
    script = tmp_path / "program.py"
    script.write_text(
        "import sys\nfrom tests.distributed.test_planning import train\n"
        "def small():\n    train(4, 8)\n"
        "if __name__ == '__main__':\n    train(int(sys.argv[2]), 8)\n"
    )

    def command(*arguments):
        given = [sys.executable, "-m", "braidflow", "plan", "-n", "8", *map(str, arguments)]
        return subprocess.run(given, capture_output=True, text=True, cwd=ROOT, timeout=120)

    assert "3.281 KiB" in command(script, "--width", "8").stdout
    assert "Trainer_0 on 8 ranks" in (output := command(f"{script}:small").stdout) and "912 bytes" in output
    assert "has no function 'large'" in command(f"{script}:large").stderr
    assert "there is no script" in command(tmp_path / "absent.py").stderr
