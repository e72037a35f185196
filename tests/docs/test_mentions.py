"""What the pages name exists: commands, flags, targets, extras, variables, files and attributes."""

import contextlib
import functools
import io
import itertools
import re
import shlex
import sys

import pytest

import braidflow as flow
from braidflow import cli
from braidflow.core.settings import SETTINGS
from tests.distributed.ranks import run_job
from tests.docs.pages import FENCE, PAGES, ROOT, SHELL, blocks_of, commands_of, read

SOURCE = ROOT / "src" / "braidflow"
FLAG = re.compile(r"(?<![\w-])--?[a-z][\w-]*")
# Examples of names that are missing.
ABSENT = {"flow.cube"}


def spans_of(page):
    return [" ".join(each.split()) for each in re.findall(r"`([^`]+)`", FENCE.sub("", read(page)))]


@functools.cache
def help_of(*words):
    if words[0] != "braidflow":
        return run_job([sys.executable, *words, "--help"]).stdout
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as end:
        cli.main([*words[1:], "--help"])
    assert end.value.code == 0, f"there is no command `{' '.join(words)}`"
    return printed.getvalue()


def assert_flags_exist(arguments, *command):
    if given := {each for each in arguments if FLAG.fullmatch(each)}:
        assert given <= set(FLAG.findall(help_of(*command))), f"{' '.join(command)} lacks one of {given}"


def check_command(line):
    words = list(itertools.dropwhile(lambda word: re.match(r"[A-Z_]+=", word), shlex.split(line, comments=True)))
    script = next((index for index, word in enumerate(words) if word.endswith(".py")), len(words))
    if script < len(words) and words[script].startswith("examples/") and words[0] in ("python", "braidflow"):
        # Such an example imports libraries that only its own test provides, so it cannot print its help here.
        if {"--mock-torch", "run"} & set(words[:script]):
            assert set(FLAG.findall(" ".join(words[script + 1 :]))) <= set(FLAG.findall(read(words[script])))
        else:
            assert_flags_exist(words[script + 1 :], words[script])
    if words[:1] == ["braidflow"] and words[1:2] != ["run"]:
        command = words[: 3 if words[1:2] == ["op"] else 2]
        help_of(*command)
        assert_flags_exist(words[:script], *command)
    elif words[:1] == ["make"]:
        targets = re.findall(r"^([\w-]+):", read("Makefile"), re.MULTILINE)
        assert {word for word in words[1:] if "=" not in word} <= set(targets), line
    elif words[:2] == ["pip", "install"]:
        assert not re.search(r"[ '\"]braidflow(\[|$| )", line), "braidflow is on no index, so install it by its path"
        extras = re.findall(r"^(\w+) = \[", read("pyproject.toml").split("optional-dependencies]")[1], re.MULTILINE)
        assert {each for group in re.findall(r"\[(.*?)\]", line) for each in group.split(",")} <= set(extras), line


@pytest.mark.parametrize("page", PAGES)
def test_commands(page):
    blocks = [each for each in blocks_of(read(page)) if each.language in SHELL]
    lines = [command.splitlines()[0] for block in blocks for command, _ in commands_of(block)]
    for line in lines + [each for each in spans_of(page) if re.match(r"(braidflow(?! lacks)|make|pip|python) ", each)]:
        check_command(line)


@pytest.mark.parametrize(
    "line",
    [
        "braidflow serve model.onnx",
        "braidflow op test --mood sim",
        "braidflow launch --ranks 2 train.py",
        "python examples/serve.py --callers 2",
        "make manual",
        "pip install '.[gpu]'",
        "pip install 'braidflow[onnx]'",
    ],
)
def test_a_wrong_command_fails(line):
    with pytest.raises(AssertionError):
        check_command(line)


@pytest.mark.parametrize("page", PAGES)
def test_variables(page):
    names = {each.name.removeprefix("BRAIDFLOW_") for each in SETTINGS}
    assert set(re.findall(r"\b(?:BRAIDFLOW|ONEFLOW)_(\w+)", read(page))) <= names


@pytest.mark.parametrize("page", PAGES)
def test_files(page):
    paths = [each for each in spans_of(page) if re.fullmatch(r"[\w/]+/(\w+\.\w+)?", each)]
    ours = [each for each in paths if any((folder / each.split("/")[0]).is_dir() for folder in (ROOT, SOURCE))]
    made = ("build/", "dist/", "data/")
    assert not [
        each for each in ours if not (each.startswith(made) or (ROOT / each).exists() or (SOURCE / each).exists())
    ]


@pytest.mark.parametrize("page", PAGES)
def test_attributes(page):
    for name in {each for span in spans_of(page) for each in re.findall(r"\bflow(?:\.\w+)+", span)} - ABSENT:
        functools.reduce(getattr, name.split(".")[1:], flow)
