"""`braidflow op test`, on small projects with planted faults. A line that must be named is marked `# here`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from braidflow import cli
from braidflow.opkit.testing.comparison import compare

SOURCE = """
import numpy as np
from braidflow.opkit import *
from tests.opkit import operators

def infer(x, scale):
    return x

def tiling(hardware, x, scale):
    return hardware.cut(x.numel, x.dtype.itemsize, scale=[scale])

def kernel(block, x, y, tiling):
    staged = block.buffer(x.dtype, tiling.per_pass)
    for start, stop in block.passes():
        block.copy(staged, 0, x, start, stop - start)
        for at, mask in block.vectors(start, stop):
            y.store(at, staged.load(at - start, mask) * tiling.scale[0], mask)

def reference(x, scale):
    x *= scale
    return x

def cases(random):
    yield {"x": random.standard_normal((4, 25))}

op = Operator(
    "op", inputs=[Input("x", [float32])], outputs=[Output("y")], attributes=[Attribute("scale", "int", 2)],
    infer=infer, tiling=tiling, kernel=kernel, reference=reference, cases=cases,
)
"""
STORE = "y.store(at, staged.load(at - start, mask) * tiling.scale[0], mask)"
YIELD = 'yield {"x": random.standard_normal((4, 25))}'
CASE = Path("data/customize.op/case1")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            cli.main(["op", "test", *arguments])
            code = 0
        except SystemExit as ending:
            code = ending.code or 0
        return code, "".join(capsys.readouterr())

    return run


def write(*changes, more=""):
    """Returns the places of the marked lines."""
    source = SOURCE + more
    for old, new in changes:
        assert old in source
        source = source.replace(old, new)
    Path("pyproject.toml").write_text('[project.entry-points."braidflow.ops.v1"]\n"customize.op" = "mine:op"\n')
    Path("mine.py").write_text(source)
    return [f"mine.py:{at}: " for at, line in enumerate(source.splitlines(), 1) if "# here" in line]


def step(command, name):
    return command("--step", name, "--data", "data")


@pytest.mark.parametrize("arguments", [[], ["--mode", "sim"], ["--mode", "opencl"], ["--data", "data"]])
def test_every_type_passes(command, arguments):
    write(("[float32]", "[float32, bfloat16, int64]"))
    code, text = command(*arguments)
    assert code == 0 and "passed, 3 of 3" in text and "case1-bfloat16: ok" in text and "0 of 100 (0%) differ" in text


@pytest.mark.parametrize("arguments", [[], ["--mode", "sim"], ["--data", "data"]])
def test_lists_and_optional_operands(command, arguments):
    write(
        more="""
import copy
op = copy.copy(operators.scale_each)
op.signature = copy.copy(op.signature)
op.signature.op = "customize.op"
op.cases = lambda random: [dict(terms=[random.random(9)] * 2, factors=[2, 3], sums=sums) for sums in (True, False)]
op.reference = lambda terms, bias, factors, sums: ([terms[0] * 2, terms[1] * 3], terms[0] * 5 if sums else None)
"""
    )
    code, text = command(*arguments)
    assert code == 0 and text.count("scaled.1: 0 of 9") == 2 and text.count("total: 0 of 9") == 1


@pytest.mark.parametrize("mode", ["cpu", "sim", "opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_built_in_operator_needs_no_project(command, mode):
    code, text = command("braidflow.lazy_adam", "--mode", mode)
    assert code == 0 and "inputVar: 0 of 32000 (0%) out of tolerance 1e-06" in text


def test_the_worst_element_and_the_share(command):
    write(
        ("return x\n\ndef cases", "x[1, 2], x[3, 4] = 3, 7\n    return x\n\ndef cases"),
        (YIELD, "yield {'x': np.ones((4, 25))}"),
    )
    code, text = command()
    assert code == 1 and "y: 2 of 100 (2%) out of tolerance 1e-05; worst at [3, 4]: got 2.0, expected 7.0" in text


@pytest.mark.parametrize(
    ("got", "expected", "wrong"),
    [
        ([np.nan, np.inf, -np.inf, 0.0], [np.nan, np.inf, -np.inf, -0.0], 0),
        ([np.nan, 1, np.inf, 1, np.inf, np.nan], [1, np.nan, 1, np.inf, -np.inf, np.inf], 6),
        ([1000.5, 0.0005, 1002, 0.002], [1000.0, 0, 1000, 0], 2),
        ([2**62 + 1, -(2**63), -5], [2**62, 2**63 - 1, -5], 2),
        ([True, False], [True, True], 1),
    ],
)
def test_comparison(got, expected, wrong):
    assert compare(np.array(got), np.array(expected), 1e-3).wrong == wrong


@pytest.mark.parametrize("value", ["0", "np.nan"])
def test_unwritten_elements_never_pass(command, value):
    write(("hardware.cut(x.numel,", "hardware.cut(x.numel - 1,"), (YIELD, f"yield dict(x=np.full(9, {value}))"))
    code, text = command()
    assert code == 1 and "1 of 9 elements of y are never written" in text and "at [8]" in text


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ([("    return x\n\ndef tiling", "    return x.nothing  # here\n\ndef tiling")], "AttributeError"),
        ([("scale=[scale])", "scale=1 / 0)  # here")], "ZeroDivisionError"),
        ([(STORE, "y[0] = tiling.scael  # here")], "no 'scael'"),
        ([(STORE, "y[100] = 1  # here")], "write of y[100]"),
        ([("x *= scale", "np.stack([x, x[0]])  # here")], "ValueError"),
        ([("x *= scale", "raise SystemExit(0)  # here")], "SystemExit"),
        ([(YIELD, "yield {'x': random.nothing}  # here")], "AttributeError"),
        ([("def cases(random):", "def cases(random):  # here"), (YIELD, "yield {'z': 1}")], "argument"),
        ([("def cases(random):", "def cases(random):  # here"), (YIELD, "yield [1]")], "must yield dicts"),
        ([("def cases(random):", "def cases(random):  # here"), (YIELD, "return []")], "yielded no case"),
        ([("def reference(x, scale):", "def reference(x, scale):  # here"), ("x *= scale", "x = x[:1]")], "[1, 25]"),
        ([("x *= scale", "return x, x")], "returned a tuple of 2"),
        ([("x *= scale", "return")], "must return y, but gave None"),
        ([("[float32]", "[int32]"), ("x *= scale", "x = x * 0 + 0.5")], "0.5, which int32 cannot hold"),
        ([("reference=reference, cases=cases,", "")], "cases= and reference="),
        ([("(4, 25)", "0")], "nothing was verified"),
        ([("cases=cases,", "cases=cases, tolerance=np.nan")], "tolerance must be"),
    ],
)
def test_faults_are_named(command, changes, words):
    places = write(*changes)
    code, text = command()
    assert code == 1 and words in text and all(place in text for place in places), text


@pytest.mark.parametrize("has_cases", [True, False])
def test_all_that_is_left_to_write(command, has_cases):
    parts = {STORE: "kernel", "x *= scale": "reference"} | ({} if has_cases else {YIELD: "cases"})
    places = write(*((old, f'raise NotImplementedError("write the {part}")  # here') for old, part in parts.items()))
    code, text = command()
    assert code == 1 and "left to write" in text
    assert all(text.count(f"{place}write the {part}") == 1 for place, part in zip(places, parts.values()))


def test_the_simulators_report(command):
    write()
    code, text = command("--mode", "sim", "--cores", "3", "--buffer", "64", "--lanes", "4")
    assert code == 0 and "3 cores, local buffer 64 bytes, 4 lanes" in text
    assert "read 400 bytes, wrote 400; local buffer 64 of 64 bytes" in text and "98%, with 256 to 272 bytes" in text


def test_a_finding_quotes_its_line(command):
    [place] = write((STORE, "y[0] = 1  # here"))
    code, text = command("--mode", "sim")
    assert code == 1 and f"{place}race" in text and "y[0] = 1  # here" in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--mode sim --cores 0", "from 1 to 4096"),
        ("--mode sim --buffer 9999MiB", "64MiB"),
        ("--mode sim --buffer 3parsecs", "192KiB"),
        ("--mode sim --lanes 3", "invalid choice"),
        ("--seed -1", "from 0"),
        ("--cores 2", "--mode sim"),
        ("--step run", "--data"),
        ("no.such", "braidflow.lazy_adam"),
        ("", "no pyproject.toml"),
    ],
)
def test_bad_usage(command, arguments, words):
    code, text = command(*arguments.split())
    assert code == 2 and words in text


def test_replaced_files_and_stale_outputs(command):
    write()
    assert "--step generate" in step(command, "run")[1]
    assert step(command, "generate")[0] == 0
    assert "no run has succeeded" in step(command, "verify")[1]
    assert step(command, "run")[0] == step(command, "verify")[0] == 0
    np.save(CASE / "input/x.npy", np.ones((4, 25)))
    code, text = step(command, "verify")
    assert code == 1 and "stale" in text
    assert step(command, "run")[0] == 0 and step(command, "verify")[0] == 1
    np.save(CASE / "golden/y.npy", np.full((4, 25), 2))
    assert step(command, "verify")[0] == 0
    code, text = step(command, "generate")
    assert code == 1 and "it is kept" in text and np.load(CASE / "input/x.npy").sum() == 100
    Path("mine.py").write_text(SOURCE.replace("* tiling.scale[0]", "* 3"))
    assert "stale" in step(command, "verify")[1]


def test_a_failed_run_leaves_nothing_to_verify(command):
    write(("block.buffer(x.dtype, tiling.per_pass)", "block.buffer(x.dtype, 100)"))
    assert command("--data", "data")[0] == 0
    assert command("--step", "run", "--data", "data", "--mode", "sim", "--buffer", "64")[0] == 1
    assert step(command, "verify")[0] == 1


def test_generating_again_keeps_what_is_the_users(command):
    write()
    step(command, "generate")
    first = np.load(CASE / "input/x.npy")
    shutil.copytree(CASE, CASE.with_name("own"))
    (CASE / "notes.txt").write_text("mine")
    code, text = command("--data", "data", "--seed", "1")
    assert code == 0 and "passed, 2 of 2" in text and (CASE / "notes.txt").read_text() == "mine"
    assert not np.array_equal(first, np.load(CASE / "input/x.npy"))


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("golden/y.npy", Path.unlink, "is missing"),
        ("output/y.npy", lambda path: path.write_bytes(path.read_bytes()[:-9]), "not a whole .npy"),
        ("input/x.npy", lambda path: path.write_bytes(b""), "not a whole .npy"),
        ("input/x.npy", lambda path: np.save(path, np.array([{}])), "not a whole .npy"),
        ("golden/y.npy", lambda path: np.save(path, np.ones(25)), "has the shape [25]"),
        ("golden/y.npy", lambda path: np.save(path, np.array(["a"])), "must hold float32"),
        ("arguments.json", Path.unlink, "cannot read"),
        ("arguments.json", lambda path: path.write_text(json.dumps({"x": "real"})), "must be one of"),
    ],
)
def test_damaged_files(command, name, damage, words):
    write()
    assert command("--data", "data")[0] == 0
    damage(CASE / name)
    code, text = step(command, "verify")
    assert code == 1 and words in text and str(CASE / name) in text


def test_importing_braidflow_leaves_the_tester_out():
    script = "import sys, braidflow; sys.exit('braidflow.opkit.testing' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
