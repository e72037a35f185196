import json

import pytest
import safetensors.torch
import torch

import braidflow as flow
from braidflow.serialization import FormatError, load_safetensors, save_safetensors
from tests.ops.exchange_support import DTYPE_NAMES, counting
from tests.support import assert_matches


def tensors(m):
    result = {name: counting(m, 2, 3).to(getattr(m, name)).t() for name in DTYPE_NAMES}
    return dict(sorted((result | {"scalar": m.tensor(1.5), "empty": m.zeros(0, 2)}).items()))


def test_both_directions(tmp_path):
    expected, path = tensors(torch), tmp_path / "weights"
    save_safetensors(tensors(flow), path, {"epoch": "3"})
    assert_matches(tensors(flow), dict(sorted(safetensors.torch.load_file(path).items())))
    assert safetensors.safe_open(path, "pt").metadata() == {"format": "pt", "epoch": "3"}
    safetensors.torch.save_file({name: value.contiguous() for name, value in expected.items()}, path)
    assert_matches(load_safetensors(path), expected)
    with pytest.raises(FormatError, match="load_safetensors"):
        flow.load(path)


@pytest.mark.parametrize("value", [flow.ones(1), {"epoch": 3}, {1: flow.ones(1)}])
def test_only_named_tensors_are_saved(tmp_path, value):
    with pytest.raises(TypeError, match="safetensors holds"):
        flow.save(value, tmp_path / "a.safetensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "change", [{"shape": [2**40]}, {"shape": [-1]}, {"data_offsets": [0, 2**40]}, {"dtype": "F8_E4M3", "shape": [4]}]
)
def test_a_bad_header_is_refused(tmp_path, change):
    header = json.dumps({"a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | change}).encode()
    (path := tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with pytest.raises(FormatError):
        flow.load(path)
