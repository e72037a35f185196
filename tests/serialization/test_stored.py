"""Files that released versions wrote. Every later version must open them, so never write them again."""

from pathlib import Path

import pytest

import braidflow as flow

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("name", ["0.1.0.pt", "0.1.0.safetensors"])
def test_values(name):
    loaded = flow.load(STORED / name)
    assert {key: (value.dtype, value.tolist()) for key, value in loaded.items()} == {
        "weight": (flow.float32, [[1.5, -2, 3], [4, 5, 6.25]]),
        "column": (flow.float32, [-2, 5]),
        "scale": (flow.bfloat16, [0.5, -8]),
        "step": (flow.int64, 2**40),
    }


def test_structure():
    loaded = flow.load(STORED / "0.1.0.pt")
    assert isinstance(loaded["weight"], flow.nn.Parameter) and loaded._metadata == {"": {"version": 1}}
    assert loaded["column"].untyped_storage() is loaded["weight"].untyped_storage()


class Recommender(flow.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = flow.nn.Embedding(6, 4, sparse=True)
        self.head = flow.nn.Sequential(flow.nn.BatchNorm1d(4), flow.nn.Dropout(0.25), flow.nn.Linear(4, 1))

    def forward(self, ids):
        return self.head(self.table(ids)).square().mean()


def training():
    """Everything that has a state, and a step."""
    model, scaler = Recommender(), flow.amp.GradScaler("cpu", growth_interval=2)
    dense, sparse = flow.optim.AdamW(model.head.parameters(), 0.1), flow.optim.LazyAdam(model.table.parameters(), 0.1)
    schedule = flow.optim.lr_scheduler.CosineAnnealingLR(dense, 8)

    def step():
        model.zero_grad()
        scaler.scale(loss := model(flow.randint(6, (8,)))).backward()
        scaler.step(dense), scaler.step(sparse), scaler.update(), schedule.step()
        return loss.item()

    return {"model": model, "dense": dense, "sparse": sparse, "schedule": schedule, "scaler": scaler}, step


def test_training_resumes_as_it_went_on_then():
    """It was saved after three steps, and holds the losses of the four that followed."""
    stored, (parts, step) = flow.load(STORED / "0.1.0-training.pt"), training()
    for name, part in parts.items():
        part.load_state_dict(stored[name])
    flow.set_rng_state(stored["random"])
    assert [step() for _ in range(4)] == pytest.approx(stored["losses"], rel=1e-4)
    assert parts["scaler"].get_scale() == 2**19


def test_sharded():
    """Two ranks wrote it, with the weight split by columns."""
    state = {"weight": flow.zeros(2, 3), "tied": flow.zeros(2, 3), "scale": None, "progress": {}}
    flow.distributed.checkpoint.load(state, checkpoint_id=STORED / "sharded-1")
    assert state["weight"].tolist() == state["tied"].tolist() == [[1.5, -2, 3], [4, 5, 6.25]]
    assert (state["scale"].dtype, state["scale"].tolist()) == (flow.bfloat16, [0.5, -8])
    assert state["progress"] == {"step": 2**40, 0: [(0.9, None), "text"], "seen": {3}}
