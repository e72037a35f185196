"""One test for each kind of fault that fuzzing has found. Any that crashed or hung runs under the harness's caps."""

import json
import pickle
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import braidflow as flow
from braidflow.core import settings
from braidflow.distributed import checkpoint
from braidflow.lite import ModelError, Predictor
from braidflow.lite.optimizing.editing import attribute
from braidflow.onnx import files, functions
from braidflow.opkit import project
from braidflow.opkit.testing.cases import converted
from braidflow.opkit.testing.problems import Problem
from braidflow.serialization import FormatError, get_unsafe_globals_in_checkpoint
from tests.fuzzing import checkpoints, harness, typed_files
from tests.fuzzing.mutations import called, pickled


def test_a_pickle_cannot_multiply_the_work_of_loading_it():
    count = len(checkpoints.EXPANDING)
    assert harness.run("checkpoints.expanding", 0, count) == ({"refused": count}, {})


@pytest.mark.parametrize("is_zipped", [True, False])
def test_shared_and_nested_plain_data_still_loads(tmp_path, is_zipped):
    key, deep, shared = tuple(range(50)), (), [0]
    for _ in range(100):
        deep, shared = (deep,), [shared, shared]
    plain = [[{key: at} for at in range(5000)], {deep: frozenset([deep])}, bytearray(3 << 20)]
    flow.save([plain, shared], tmp_path / "a.pt", _use_new_zipfile_serialization=is_zipped)
    loaded, again = flow.load(tmp_path / "a.pt")
    assert loaded == plain and again[0] is again[1]


@pytest.mark.parametrize("name, step", [("append", pickle.APPEND), ("__setstate__", pickle.BUILD)])
def test_an_attribute_cannot_call_what_a_checkpoint_may_only_mention(tmp_path, name, step):
    state = b"}" + pickled(name) + b"ctorch.storage\nUntypedStorage\ns"
    path = checkpoints.write_pickle(tmp_path, called("collections.OrderedDict") + state + b"b" + pickled(99) + step)
    with pytest.raises(FormatError, match="would replace parts"):
        flow.load(path)


def test_a_device_needs_its_name(tmp_path):
    with pytest.raises(FormatError, match="without a name"):
        flow.load(checkpoints.write_pickle(tmp_path, b"ctorch\ndevice\n)" + pickle.NEWOBJ))


def test_listing_the_names_of_a_malformed_pickle(tmp_path):
    with pytest.raises(FormatError, match="malformed"):
        get_unsafe_globals_in_checkpoint(checkpoints.write_pickle(tmp_path, b"\x02"))


def _tile(entry, **changes):
    entry["tiles"][-1].update(changes)


BAD_INDEXES = {
    "no 'tiles' of type list": lambda state, weight: weight.pop("tiles"),
    "unknown type": lambda state, weight: weight.update(dtype="float99"),
    "impossible shape": lambda state, weight: weight.update(shape=[2, -3]),
    r"has a tile \[\[0, 2\]\]": lambda state, weight: _tile(weight, box=[[0, 2]]),
    "no shard's name": lambda state, weight: _tile(weight, file="../index.json"),
    # The count of elements is right, and the last column would be whatever the memory held.
    "exactly once": lambda state, weight: _tile(weight, box=[[0, 2], [1, 2]]),
    "share byte 0": lambda state, weight: _tile(weight, file=weight["tiles"][0]["file"]),
    "truncated or damaged, in the 8796093022208 bytes": lambda state, weight: weight.update(
        shape=[2**41], tiles=[weight["tiles"][1] | {"box": [[0, 2**41]]}]
    ),
    "name of a saved tensor": lambda state, weight: state.append(["more", {"tensor": "absent"}]),
    "not plain data": lambda state, weight: state.append(["more", {}]),
    "not base64": lambda state, weight: state.append(["more", {"saved": "a"}]),
}


@pytest.mark.parametrize("message", BAD_INDEXES)
def test_an_index_with_a_right_checksum_is_still_checked(tmp_path, message):
    shutil.copytree(checkpoints.STORED / "sharded-1", tmp_path, dirs_exist_ok=True)
    contents = json.loads((tmp_path / "index.json").read_text())["contents"]
    BAD_INDEXES[message](contents["state"]["dict"], contents["tensors"]["state_dict['weight']"])
    checkpoints.write_index(tmp_path, json.dumps(contents))
    with pytest.raises(FormatError, match=message):
        checkpoint.load({}, checkpoint_id=tmp_path)


@pytest.mark.parametrize(
    "groups, state", [(1, {}), ([{}], {}), ([{"params": [[0], 1]}], {}), ([{"params": [0, 1]}], {0: 5})]
)
def test_what_is_no_optimizers_state_is_refused_for_one(tmp_path, groups, state):
    checkpoint.save({"optimizer": {"state": state, "param_groups": groups}}, checkpoint_id=tmp_path)
    with pytest.raises(RuntimeError, match="Adam at .* differs from what was saved"):
        checkpoint.load({"optimizer": checkpoints.training()["optimizer"]}, checkpoint_id=tmp_path)


def test_a_deeply_nested_project_file(tmp_path):
    (tmp_path / "pyproject.toml").write_text("project = " + "[" * 5000 + "]" * 5000)
    with pytest.raises(project.ProjectError, match="cannot read"):
        project.entries(tmp_path)


@pytest.mark.parametrize(
    "change", [{"any": "{[]}"}, {"any": "-" * 100_000 + "1"}, {"more": json.loads("[" * 600 + "]" * 600)}]
)
def test_odd_arguments_in_an_operators_case(tmp_path, change):
    path = typed_files.write_cases(tmp_path) / "case1" / "arguments.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(Problem, match="case1"):
        typed_files.read_cases(tmp_path)


def test_settings_past_what_python_can_convert(monkeypatch):
    monkeypatch.setenv("BRAIDFLOW_MEMORY_LIMIT", "9" * 400)
    assert settings.MEMORY_LIMIT.get() == 2**62
    monkeypatch.setenv("BRAIDFLOW_CACHE_DIR", "~no such user/kernels")
    with pytest.raises(ValueError, match="BRAIDFLOW_CACHE_DIR=.* is not valid"):
        settings.CACHE_DIR.get()


def _model(nodes, constants=(), **more):
    graph = helper.make_graph(nodes, "g", [], [helper.make_empty_tensor_value_info("y")], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19), helper.make_opsetid("own", 1)], **more)


@pytest.mark.parametrize("large", ["body", "attribute", "name"])
def test_functions_cannot_expand_to_any_number_of_bytes(monkeypatch, large):
    monkeypatch.setattr(functions, "_FREE_BYTES", 1 << 20)
    value = numpy_helper.from_array(np.zeros(1 if large == "name" else 100_000, np.uint8))
    constants = [helper.make_node("Constant", [], [f"c{at}"]) for at in range(1 if large == "body" else 100)]
    for each in constants:
        passed = onnx.AttributeProto(name="value", type="TENSOR", ref_attr_name="value")
        each.attribute.append(helper.make_attribute("value", value) if large == "body" else passed)
    function = helper.make_function("own", "f", [], ["c0"], constants, [helper.make_opsetid("", 19)], ["value"])
    given = {"body": {}, "attribute": {"value": value}, "name": {"value": value, "name": "n" * 100_000}}[large]
    calls = [helper.make_node("f", [], ["y" * (1 + at)], domain="own", **given) for at in range(101 - len(constants))]
    with pytest.raises(ModelError, match=r"expand to more than \d+ bytes"):
        Predictor(_model(calls, functions=[function]))


def test_external_tensors_cannot_repeat_their_data_past_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "usable_memory", lambda: 10_000)
    (tmp_path / "a.data").write_bytes(bytes(1000))
    place = {"data_location": "EXTERNAL", "external_data": [{"key": "location", "value": "a.data"}]}
    tensors = [onnx.TensorProto(name="y" * (1 + at), data_type=2, dims=[1000], **place) for at in range(11)]
    (tmp_path / "a.onnx").write_bytes(_model([], tensors[:10]).SerializeToString())
    assert Predictor(tmp_path / "a.onnx").run({})[0].shape == (1000,)
    (tmp_path / "a.onnx").write_bytes(_model([], tensors).SerializeToString())
    with pytest.raises(ModelError, match="take 11000 bytes"):
        Predictor(tmp_path / "a.onnx")


def test_a_segment_is_not_taken_for_its_whole_tensor():
    tensor = numpy_helper.from_array(np.zeros(2, np.float32), "y")
    tensor.segment.end = 2
    with pytest.raises(ModelError, match="one segment"):
        Predictor(_model([], [tensor]))


def test_optimizing_names_the_node_whose_constants_fail(tmp_path):
    constants = [numpy_helper.from_array(np.zeros(4, np.float32), "x"), numpy_helper.from_array(np.int64([[9]]), "at")]
    model = _model([helper.make_node("GatherND", ["x", "at"], ["y"], "pick")], constants)
    with pytest.raises(ModelError, match="'pick'.* index 9"):
        flow.lite.optimize(model, tmp_path / "a.onnx")


def test_optimizing_refuses_a_list_for_a_number():
    with pytest.raises(ModelError, match="'epsilon' .* must be one float"):
        attribute(helper.make_node("BatchNormalization", [], ["y"], epsilon=[1.0, 2.0]), "epsilon", 1e-5)


def test_optimizing_refuses_what_shape_inference_refuses(tmp_path):
    with pytest.raises(ModelError, match="not valid ONNX.*Concat"):
        flow.lite.optimize(_model([helper.make_node("Concat", [], ["y"], axis=0)]), tmp_path / "a.onnx")


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("shape", [[0, 2**63 - 1, 3], [0] * 65])
def test_an_empty_tensor_cannot_have_any_shape(tmp_path, shape, device):
    header = json.dumps({"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(FormatError, match="a.safetensors"):
        flow.load(tmp_path / "a.safetensors", map_location=device)


def test_an_empty_case_too_large_for_its_type():
    with pytest.raises(Problem, match="x has the impossible shape"):
        converted(np.empty((0, 2**62), np.uint8), flow.float32, "x")
