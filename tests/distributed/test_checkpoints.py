"""Saving and loading global tensors: through one rank, in shards, and between distributions."""

import collections
import copy
import json
import os
import pickle
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import braidflow as flow
from braidflow import nn
from braidflow.distributed import checkpoint
from braidflow.distributed.checkpoint import tiles
from braidflow.sbp import broadcast, partial_sum, split
from braidflow.serialization import FormatError
from tests.distributed.ranks import run_ranks


def everyone():
    return flow.placement.all("cpu")


def build(seed, place=None, sbp=None):
    flow.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 2))
    model[2].weight = model[0].weight
    model = model if place is None else model.to_global(place, [broadcast] * len(place.shape)).to_global(sbp=sbp)
    return model, flow.optim.Adam(model.parameters(), lr=0.05)


def loss_of(model):
    inputs = flow.arange(30.0, device=model[0].weight.device).reshape(6, 5).sin()
    return (model(inputs) - 1).square().mean()


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()


def values(model):
    return np.concatenate([each.numpy().ravel() for each in model.state_dict().values()])


def check_resumed(model, optimizer):
    """Three more steps after the two that were saved."""
    unbroken = build(0)
    train(*unbroken, 5)
    train(model, optimizer, 3)
    np.testing.assert_allclose(values(model), values(unbroken[0]), atol=1e-5)
    assert model[2].weight is model[0].weight


def saves(folder):
    model, optimizer = build(0, everyone(), split(0))
    train(model, optimizer, 2)
    state = {"model": model, "optimizer": optimizer, "step": 2, f"rank {flow.env.get_rank()}": flow.ones(2)}
    checkpoint.save(state, checkpoint_id=f"{folder}/sharded")
    plain = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "parameter": model[3].bias}
    flow.save(plain, f"{folder}/one.pt", global_dst_rank=1)
    flow.save(model.state_dict(), f"{folder}/one.safetensors", global_dst_rank=2)

    for path in ("refused.pt", "refused.safetensors"):
        with pytest.raises(RuntimeError, match="global_dst_rank"):
            flow.save(model.state_dict(), f"{folder}/{path}")
    with pytest.raises(RuntimeError, match="cannot pickle a global"):
        pickle.dumps(model)
    with pytest.raises(RuntimeError, match="does not exist"):
        flow.save(plain, f"{folder}/absent/one.pt", global_dst_rank=1)
    with pytest.raises(ValueError, match="same on every rank"):
        flow.save(plain, f"{folder}/refused.pt", global_dst_rank=flow.env.get_rank())
    with pytest.raises(RuntimeError, match="same global tensors"):
        flow.save(plain if flow.env.get_rank() else {}, f"{folder}/refused.pt", global_dst_rank=0)
    with pytest.raises(FileNotFoundError, match="absent"):
        flow.load(f"{folder}/absent.pt", global_src_rank=2)
    with pytest.raises(RuntimeError, match="no such global tensor"):
        checkpoint.save(plain if flow.env.get_rank() else {}, checkpoint_id=f"{folder}/sharded")
    with pytest.raises(FileNotFoundError, match="one shared folder"):
        checkpoint.save(state, checkpoint_id=f"{folder}/own {flow.env.get_rank()}")
    full = mock.patch.object(
        tiles, "write", side_effect=OSError("disk full") if flow.env.get_rank() == 1 else tiles.write
    )
    with full, pytest.raises(OSError, match="disk full"):
        checkpoint.save(state | {"step": 3}, checkpoint_id=f"{folder}/sharded")

    whole = flow.arange(1024.0 * 2048).reshape(1024, 2048)
    large = {
        "split": whole.to_global(everyone(), broadcast).to_global(sbp=split(0)),
        "copies": flow.ones(1000, placement=everyone(), sbp=broadcast),
        "sum": flow.ones(2, 3).bfloat16().to_global(everyone(), partial_sum),
        "elsewhere": flow.arange(1, placement=flow.placement("cpu", [2, 1]), sbp=split(0)) == 0,
    }
    checkpoint.save(large, checkpoint_id=f"{folder}/large")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoints")
    run_ranks(3, saves, str(path))
    return path


class Training(nn.Graph):
    def __init__(self, model, optimizer, zero=None):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer)
        if zero:
            self.config.enable_zero(stage=zero)

    def build(self):
        loss = loss_of(self.model)
        loss.backward()
        return loss


def resumes(folder):
    count = flow.env.get_world_size()
    mesh = flow.placement("cpu", np.arange(count).reshape(2, -1).tolist())
    for where in [(everyone(), split(1)), (mesh, [broadcast, split(0)]), (flow.placement("cpu", [1]), broadcast), ()]:
        model, optimizer = build(1, *where)
        state = {"model": model, "optimizer": optimizer, "step": 0, "rank 2": flow.zeros(2)}
        checkpoint.load(state, checkpoint_id=f"{folder}/sharded")
        assert state["step"] == 2 and state["rank 2"].tolist() == [1, 1]
        if where:
            assert optimizer.state[model[0].weight]["exp_avg"].sbp == model[0].weight.sbp
        check_resumed(model, optimizer)
    reads_its_own_part(folder)
    if count == 2:
        for check in (loads_state_dicts, resumes_graphs, resumes_zero, keeps_finer_state, copies, survives_damage):
            check(folder)


def reads_its_own_part(folder):
    state = {"split": flow.empty(1024, 2048, placement=everyone(), sbp=split(1))}
    with mock.patch.object(tiles, "_contents", wraps=tiles._contents) as reading:
        checkpoint.load(state, checkpoint_id=f"{folder}/large")
    assert sum(call.args[2] for call in reading.call_args_list) == state["split"].to_local().nbytes
    np.testing.assert_array_equal(state["split"].numpy().ravel(), np.arange(1024 * 2048))


def loads_state_dicts(folder):
    spread = flow.load(f"{folder}/one.pt" if flow.env.get_rank() else None, global_src_rank=1)
    assert isinstance(spread["parameter"], nn.Parameter) and spread["parameter"].placement.flat == (1,)
    assert spread["model"]["0.weight"]._storage is spread["model"]["2.weight"]._storage
    filled = {"model": build(1, everyone(), split(0))[0].state_dict(), "optimizer": build(1)[1].state_dict()}
    checkpoint.load(filled, checkpoint_id=f"{folder}/sharded")
    for state in (spread, flow.load(f"{folder}/one.pt"), filled):
        for where in [(everyone(), split(1)), ()]:
            model, optimizer = build(1, *where)
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            check_resumed(model, optimizer)
    model = nn.Linear(5, 2, device="meta").to_global(everyone(), broadcast).to_global(sbp=split(0))
    model.load_state_dict({name: spread["model"][f"3.{name}"] for name in ("weight", "bias")}, assign=True)
    assert model.bias.sbp == (split(0),) and model.bias.tolist() == spread["parameter"].tolist()


def resumes_graphs(folder):
    saved = Training(*build(0, everyone(), split(0)))
    saved(), saved()
    checkpoint.save({"graph": saved}, checkpoint_id=f"{folder}/graph")
    state = copy.deepcopy(saved.state_dict())
    expected = [saved().item() for _ in range(2)]
    graph = Training(*build(1, everyone(), split(1)))
    checkpoint.load({"graph": graph}, checkpoint_id=f"{folder}/graph")
    assert [graph().item() for _ in range(2)] == pytest.approx(expected, abs=1e-5)
    graph.load_state_dict(state)
    assert [graph().item() for _ in range(2)] == pytest.approx(expected, abs=1e-5)


def resumes_zero(folder):
    for stage in (1, 3):
        saved = Training(*build(0, everyone(), broadcast), stage)
        saved(), saved()
        checkpoint.save({"graph": saved}, checkpoint_id=f"{folder}/zero")
        expected = [saved().item() for _ in range(2)]
        model, optimizer = build(1, everyone(), broadcast)
        graph = Training(model, optimizer, stage)
        # Before it is compiled, and after.
        for _ in range(2):
            checkpoint.load({"graph": graph}, checkpoint_id=f"{folder}/zero")
            assert optimizer.state[model[0].weight]["exp_avg"].sbp != (broadcast,)
            assert [graph().item() for _ in range(2)] == pytest.approx(expected, abs=1e-5)


def keeps_finer_state(folder):
    model, optimizer = build(1, everyone(), broadcast)
    train(model, optimizer, 1)
    for state in optimizer.state.values():
        state["exp_avg"] = state["exp_avg"].to_global(sbp=split(0))
    checkpoint.load({"model": model, "optimizer": optimizer}, checkpoint_id=f"{folder}/sharded")
    assert {state["exp_avg"].sbp for state in optimizer.state.values()} == {(split(0),)}
    check_resumed(model, optimizer)


def copies(folder):
    tensor = flow.arange(6.0, placement=everyone(), sbp=split(0)).reshape(2, 3)
    twin, row = copy.deepcopy([tensor, tensor[1]])
    twin += 10
    assert (twin.sbp, row.tolist(), tensor[1].tolist()) == (tensor.sbp, [13, 14, 15], [3, 4, 5])
    model = copy.deepcopy(build(0, flow.placement("cpu", [1]), split(0))[0])
    assert model[2].weight is model[0].weight and (values(model) == values(build(0)[0])).all()


def survives_damage(folder):
    """Only rank 1 needs the shard that is harmed."""
    first, second = (flow.ones(4, placement=flow.placement("cpu", [rank]), sbp=broadcast) for rank in (0, 1))
    for harm, error in [(Path.unlink, FileNotFoundError), (lambda path: path.write_bytes(bytes(16)), FormatError)]:
        checkpoint.save({"first": first * 2, "second": second * 2, "step": 2}, checkpoint_id=f"{folder}/harmed")
        if flow.env.get_rank() == 1:
            harm(*Path(folder, "harmed").glob("*rank1.shard"))
        state = {"first": first, "step": 1, "second": second}
        with pytest.raises(error, match=r"rank1\.shard is"):
            checkpoint.load(state, checkpoint_id=f"{folder}/harmed")
        assert (first.tolist(), second.tolist(), state["step"]) == ([1] * 4, [1] * 4, 1)


@pytest.mark.parametrize("count", [2, 4])
def test_resuming_on_other_ranks(folder, count):
    run_ranks(count, resumes, str(folder))


def test_resuming_in_one_process(folder):
    model, optimizer = build(1)
    checkpoint.load({"model": model, "optimizer": optimizer}, checkpoint_id=folder / "sharded")
    for name in ("one.pt", "one.safetensors"):
        loaded = flow.load(folder / name)
        assert all(flow.equal(each, loaded.get("model", loaded)[key]) for key, each in model.state_dict().items())
    check_resumed(model, optimizer)
    loaded = flow.load(folder / "one.pt")
    assert loaded["model"]["0.weight"].untyped_storage() is loaded["model"]["2.weight"].untyped_storage()
    assert isinstance(loaded["parameter"], nn.Parameter) and not list(folder.glob("refused*"))


def test_copies_are_written_once(folder):
    assert sum(each.stat().st_size for each in folder.glob("large/*.shard")) == 4 * 1024 * 2048 + 4000 + 12 + 1
    assert len(list(folder.glob("sharded/*"))) == 4
    state = {"sum": flow.zeros(2, 3), "elsewhere": None, "copies": None}
    checkpoint.load(state, checkpoint_id=folder / "large")
    assert (state["sum"].tolist(), state["elsewhere"].tolist()) == ([[3] * 3] * 2, [True])
    assert state["copies"].sum().item() == 1000


def dies_while_saving(folder):
    with mock.patch.object(tiles, "write", lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)):
        checkpoint.save({"value": flow.zeros(2)}, checkpoint_id=folder)


def test_a_killed_save_leaves_the_old_checkpoint(tmp_path):
    checkpoint.save({"value": flow.ones(2)}, checkpoint_id=tmp_path)
    (tmp_path / "notes.txt").touch()
    assert run_ranks(1, dies_while_saving, str(tmp_path), check=False).returncode
    assert len(list(tmp_path.iterdir())) == 4
    checkpoint.load(state := {}, checkpoint_id=tmp_path)
    assert state["value"].tolist() == [1, 1]
    checkpoint.save(state, checkpoint_id=tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".shard", ".txt"]


def test_plain_data(tmp_path):
    saved = {"a": [1, (2.5, None)], 3: {"counts": collections.Counter([1, 1]), "b": b"\xff"}, "c": float("-inf")}
    tensors = {"none": flow.ones(0, 2), "one": flow.tensor(1.5).bfloat16()}
    checkpoint.save(saved | tensors, storage_writer=checkpoint.FileSystemWriter(tmp_path))
    checkpoint.load(state := {}, storage_reader=checkpoint.FileSystemReader(tmp_path))
    assert state.pop("one").item() == 1.5
    assert state.pop("none").shape == (0, 2) and state == saved and type(state[3]["counts"]) is collections.Counter
    with pytest.raises(TypeError, match="without running code"):
        checkpoint.save({"path": tmp_path}, checkpoint_id=tmp_path)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"absent": 1}, "lacks"),
        ({"step": flow.ones(1)}, "is a tensor"),
        ({"other": nn.Linear(5, 3)}, "has shape"),
        ({"other": nn.Linear(5, 2, bias=False)}, r"lacks \['bias'\]"),
        ({"other": nn.Linear(5, 2, device="meta")}, "to_empty"),
        ({"optimizer": flow.optim.Adam(nn.Linear(5, 2).parameters())}, "groups of sizes"),
    ],
)
def test_a_mismatch_changes_nothing(tmp_path, wrong, message):
    model, optimizer = build(0)
    checkpoint.save({"model": model, "other": model[3], "optimizer": optimizer, "step": 1}, checkpoint_id=tmp_path)
    model = build(1)[0]
    with pytest.raises((RuntimeError, ValueError), match=message):
        checkpoint.load({"model": model} | wrong, checkpoint_id=tmp_path)
    assert (values(model) == values(build(1)[0])).all()


def test_a_bad_index(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a sharded checkpoint"):
        checkpoint.load({}, checkpoint_id=tmp_path)
    checkpoint.save({"step": 1234}, checkpoint_id=tmp_path)
    good = (tmp_path / "index.json").read_text()
    newer = json.dumps(json.loads(good) | {"version": 2})
    for text, message in [(good[:40], "truncated"), (good.replace("1234", "1235"), "checksum"), (newer, "upgrade")]:
        (tmp_path / "index.json").write_text(text)
        with pytest.raises(FormatError, match=message):
            checkpoint.load({}, checkpoint_id=tmp_path)
