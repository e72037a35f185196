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


def test_sharded():
    """Two ranks wrote it, with the weight split by columns."""
    state = {"weight": flow.zeros(2, 3), "tied": flow.zeros(2, 3), "scale": None, "progress": {}}
    flow.distributed.checkpoint.load(state, checkpoint_id=STORED / "sharded-1")
    assert state["weight"].tolist() == state["tied"].tolist() == [[1.5, -2, 3], [4, 5, 6.25]]
    assert (state["scale"].dtype, state["scale"].tolist()) == (flow.bfloat16, [0.5, -8])
    assert state["progress"] == {"step": 2**40, 0: [(0.9, None), "text"], "seen": {3}}
