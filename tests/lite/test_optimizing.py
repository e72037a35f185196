"""`flow.lite.optimize` and `braidflow opt`, with ONNX Runtime's results before and after."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from braidflow.cli import main
from braidflow.core.errors import OutOfMemoryError
from braidflow.lite import Predictor, optimize, plan_fast_memory
from braidflow.lite.optimizing import computing, writing
from tests.lite.small_models import (
    INTEGER_PRODUCTS,
    NORM,
    PRODUCTS,
    assert_same,
    expected,
    model,
    norm_parameters,
    normal,
    with_norm,
)


@pytest.fixture
def optimized(tmp_path):
    def run(made, inputs=None):
        before = made.SerializeToString()
        optimize(made, tmp_path / "out.onnx")
        result = onnx.load(tmp_path / "out.onnx")
        onnx.checker.check_model(result, full_check=True)
        assert made.SerializeToString() == before
        assert result.graph.input == made.graph.input and result.graph.output == made.graph.output
        if inputs is not None:
            assert_same(expected(result, inputs), expected(made, inputs))
        return result

    return run


def ops(made):
    return [node.op_type for node in made.graph.node]


def stored(made):
    return {each.name: numpy_helper.to_array(each) for each in made.graph.initializer}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_batch_norm_is_folded(optimized, name):
    result = optimized(*with_norm(name))
    assert len(ops(result)) == 1 and len(stored(result)) == 2


@pytest.mark.parametrize("name", INTEGER_PRODUCTS)
def test_a_batch_norm_is_folded_into_the_scales_of_integers(optimized, name):
    made, inputs = with_norm(name)
    result = optimized(made, inputs)
    assert ops(result)[:-1] == ["QuantizeLinear", "DequantizeLinear", "DequantizeLinear"]
    assert stored(result)[result.graph.node[2].input[0]].flat[0] == -128
    assert_same(Predictor(result).run(inputs), expected(made, inputs))


def test_a_shared_weight_an_output_and_a_value_with_two_readers_survive(optimized):
    norms = " ".join(f"{name}2 = {NORM.replace('(p', f'({name}')}" for name in "abc")
    body = f"a = Conv(x, w) b = Conv(x, w) c = Conv(x, w) {norms} y = Sum(a2, b2, c2, c)"
    text = f"(float[1, 2, 4, 4] x) => (float[1, 6, 4, 4] y, float[1, 6, 4, 4] b) {{ {body} }}"
    result = optimized(model(text, w=normal(6, 2, 1, 1), **norm_parameters(6)), {"x": normal(1, 2, 4, 4)})
    assert ops(result).count("BatchNormalization") == 2


def test_a_norm_over_another_dimension_than_the_columns_stays(optimized):
    text = f"(float[2, 6, 4] x) => (float[2, 6, 6] y) {{ p = MatMul(x, w) y = {NORM} }}"
    result = optimized(model(text, w=normal(4, 6), **norm_parameters(6)), {"x": normal(2, 6, 4)})
    assert ops(result) == ["MatMul", "BatchNormalization"]


def test_identities_go_but_outputs_and_inner_graphs_keep_their_names(optimized):
    branch = "g () => (float[N] {0}) {{ {0} = {1}(i) }}"
    body = "a = Identity(x) b = Dropout(a) r = Relu(b) y = Identity(r) z = Identity(r) u = Identity(x) n = Neg(x)"
    then, otherwise = branch.format("t", "Abs"), branch.format("e", "Exp")
    body += f" i = Identity(n) v = If<then_branch = {then}, else_branch = {otherwise}>(c)"
    outputs = ", ".join(f"float[N] {name}" for name in "yzuv")
    result = optimized(
        model(f"(float[N] x, bool c) => ({outputs}) {{ {body} }}"), {"x": normal(3), "c": np.array(True)}
    )
    assert ops(result) == ["Relu", "Identity", "Identity", "Neg", "If"]


def test_what_is_random_or_has_a_mask_that_is_read_stays(optimized):
    body = "r = RandomNormalLike(w) d = Dropout(w, half, yes) e, m = Dropout(x) y = Sum(r, d, e)"
    made = model(f"(float[3] x) => (float[3] y, bool[3] m) {{ {body} }}", w=normal(3), half=0.5, yes=True)
    assert sorted(ops(optimized(made))) == sorted(ops(made))


def test_constants_are_exact(optimized):
    body = "f = ConstantOfShape<value = int64[1] {9007199254740993}>(size) y = Add(f, one) n = Neg(infinite)"
    body += " z = Expand(n, size)"
    result = optimized(model(f"() => (int64[2] y, float[2] z) {{ {body} }}", size=[2], one=1, infinite=np.inf), {})
    assert not ops(result)
    assert {name: each.tolist() for name, each in stored(result).items()} == {"y": [2**53 + 2] * 2, "z": [-np.inf] * 2}


def test_running_out_of_memory_is_not_blamed_on_the_model(optimized, monkeypatch):
    def exhausted(tensor):
        raise OutOfMemoryError("no room")

    monkeypatch.setattr(computing, "memory", SimpleNamespace(array_view=exhausted))
    with pytest.raises(OutOfMemoryError, match="no room"):
        optimized(model("() => (float y) { y = Neg(one) }", one=1.0))


@pytest.mark.parametrize("size", [[1000, 100], [1 << 20, 1 << 20]])
def test_a_huge_fill_stays_a_node(optimized, size):
    body = "s = Abs(size) f = ConstantOfShape(s) y = Add(x, f)"
    result = optimized(model(f"(float x) => (float[?, ?] y) {{ {body} }}", size=size))
    assert ops(result) == ["ConstantOfShape", "Add"] and result.ByteSize() < 1000


def test_fixed_sizes_are_computed_and_symbolic_ones_stay(optimized):
    body = "s = Shape(x) c = Gather(s, second) n = Gather(s, first) t = Concat<axis = 0>(c, rest) y = Reshape(x, t)"
    made = model(f"(float[N, 6] x) => (float[6, N] y, int64[1] n) {{ {body} }}", first=[0], second=[1], rest=[-1])
    assert sorted(ops(optimized(made, {"x": normal(5, 6)}))) == ["Gather", "Reshape", "Shape"]


@pytest.mark.parametrize(
    ("source", "cut", "order", "joined", "end", "wanted"),
    [
        ([12, 3, 5], [3, 2, 2, 3, 5], [1, 4, 2, 5, 3], [3, 6, 10], "Relu(j)", "DepthToSpace"),
        ([12, 3, 5], [2, 2, 3, 3, 5], [3, 4, 1, 5, 2], [3, 6, 10], "Relu(j)", "DepthToSpace"),
        ([3, 6, 10], [3, 3, 2, 5, 2], [3, 5, 1, 2, 4], [12, 3, 5], "Relu(j)", "SpaceToDepth"),
        ([3, 6, 10], [3, 3, 2, 5, 2], [1, 3, 5, 2, 4], [12, 3, 5], "Conv(j, w)", "SpaceToDepth"),
        ([3, 6, 10], [3, 3, 2, 5, 2], [1, 3, 5, 2, 4], [12, 3, 5], "Relu(j)", "Reshape"),
        ([12, 3, 5], [3, 2, 2, 3, 5], [1, 4, 2, 5, 3], [3, 10, 6], "Relu(j)", "Reshape"),
        ([12, 3, 5], [3, 4, 1, 3, 5], [1, 4, 2, 5, 3], [3, 12, 5], "Relu(j)", "Reshape"),
    ],
)
def test_pixel_shuffles_become_one_node(optimized, source, cut, order, joined, end, wanted):
    body = f"c = Reshape(x, cut) t = Transpose<perm = {[0, *order]}>(c) j = Reshape(t, joined) y = {end}"
    text = f"(float[N, {str(source)[1:]} x) => (float[N, ?, ?, ?] y) {{ {body} }}"
    made = model(text, cut=[-1, *cut], joined=[-1, *joined], w=normal(2, 12, 1, 1))
    assert ops(optimized(made, {"x": normal(2, *source)}))[0] == wanted


def test_duplicates_and_dead_nodes_go_while_defaults_and_metadata_stay(optimized):
    body = "d = Exp(x) e = Neg(default) y = Sum(x, a, b, c, e)"
    zero = np.zeros(1, np.float32)
    made = model(f"(float[1] x, float[1] default) => (float[1] y) {{ {body} }}", a=zero, b=zero, c=-zero, default=zero)
    made.doc_string = "about"
    onnx.helper.set_model_props(made, {"labels": "cat"})
    result = optimized(made, {"x": normal(1), "default": normal(1, seed=1)})
    assert ops(result) == ["Neg", "Sum"] and set(stored(result)) == {"a", "c", "default"}
    assert (result.doc_string, result.metadata_props) == ("about", made.metadata_props)


def test_an_op_that_braidflow_lacks_passes_through(tmp_path):
    made = model("(float[3] x) => (float[3] y) { m = custom.Mystery(w) i = Identity(m) y = Add(x, i) }", w=normal(3))
    made.opset_import.add(domain="custom", version=1)
    optimize(made, tmp_path / "out.onnx")
    assert ops(onnx.load(tmp_path / "out.onnx")) == ["Mystery", "Add"]


def test_a_large_model_gets_external_data_and_can_replace_itself(tmp_path, monkeypatch):
    (made, inputs), path = with_norm("conv"), tmp_path / "out.onnx"
    monkeypatch.setattr(writing, "MOST_BYTES", 1000)
    optimize(made, path), optimize(path, path)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["out.onnx", "out.onnx.data"]
    assert path.stat().st_size < 1000
    assert_same(expected(path, inputs), expected(made, inputs))


def network():
    body = f"p = Conv(x, w) n = {NORM} r = Relu(n) c = Conv(r, v) s = Add(c, r) y = Conv(s, v)"
    text = f"(float[N, 16, 8, 8] x) => (float[N, 16, 8, 8] y) {{ {body} }}"
    return model(text, w=normal(16, 16, 1, 1), v=normal(16, 16, 1, 1, seed=1), **norm_parameters(16))


def test_fast_memory_counts_a_plans_reads_and_writes():
    predictor = Predictor(network())
    with pytest.raises(RuntimeError, match="run it once"):
        plan_fast_memory(predictor, 4096)
    predictor.run({"x": normal(1, 16, 8, 8)})
    (small,), (large,) = plan_fast_memory(predictor, 4096), plan_fast_memory(predictor, 1 << 20)
    assert (name := max(small.buffers, key=lambda each: small.buffers[each].traffic)).endswith("relu")
    assert small.buffers[name].traffic == 3 * 4096 and small.offsets[name] == 0
    assert 0 < small.share < large.share == 1


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "in.onnx")
    (tmp_path / "cut.onnx").write_bytes(network().SerializeToString()[:900])
    (tmp_path / "out.onnx").write_text("old")
    return lambda text: main(["opt", "-o", "out.onnx", *text.split()])


def test_the_command_prints_what_each_pass_did(command, capsys):
    command("in.onnx --shape x=1x16x8x8 --fast-memory 1MiB")
    printed = capsys.readouterr().out
    wanted = "6 nodes became 5|1 batch norms folded|3 products with packed|1 packed_convolution+relu"
    for text in f"{wanted}|1 packed_convolution+add|kernels, with an arena|serve 100.0%|offset".split("|"):
        assert text in printed
    command("in.onnx")
    assert "not compiled; give --shape" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.onnx", "missing.onnx"),
        ("cut.onnx", "cut.onnx"),
        ("in.onnx --shape z=1", "the inputs are x"),
        ("in.onnx --shape x=1x3x8x8", "but it is [1, 16, 8, 8]"),
        ("in.onnx --shape x=-1", "must be like"),
        ("in.onnx --fast-memory 1MiB", "give --shape"),
        ("in.onnx --fast-memory 1MX", "must be a size"),
        ("in.onnx -o nowhere/out.onnx", "does not exist"),
        ("in.onnx -o .", "not a regular file"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_lost(command, capsys, tmp_path, arguments, message):
    with pytest.raises(SystemExit) as ending:
        command(arguments)
    assert ending.value.code and message in f"{ending.value.code}{capsys.readouterr().err}"
    assert (tmp_path / "out.onnx").read_text() == "old"
