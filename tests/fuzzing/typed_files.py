"""Cases for the readers of what users type: prototypes, projects, an operator's cases, and settings."""

import ast
import json
import os
from pathlib import Path
from unittest import mock

import numpy as np

import braidflow as flow
from braidflow.core import settings as declared
from braidflow.opkit import Attribute, Input, Operator, Output, project, prototype, scaffold
from braidflow.opkit.testing.cases import Case
from braidflow.opkit.testing.folders import Folder
from braidflow.opkit.testing.problems import Problem
from tests.fuzzing.mutations import INTEGERS, TEXTS, damaged_bytes, damaged_json

_SAMPLE = Path(__file__).parents[1] / "opkit" / "samples" / "lazy_adam.json"
_DEFAULTS = {"string": "a", "list_int": "{1, 2}", "list_list_int": [[1]], "float": "1e-3", "bool": 1}


def prototypes(random, folder):
    [op] = json.loads(_SAMPLE.read_text())
    op["attr"] = [{"name": f"a_{kind}", "type": kind, "default_value": value} for kind, value in _DEFAULTS.items()]
    is_blind = random.random() < 0.3
    content = damaged_bytes(random, json.dumps([op]).encode()) if is_blind else damaged_json(random, [op]).encode()
    for path in scaffold.write_project(prototype.parse(content), folder / "made", "vendor"):
        if path.suffix == ".py":
            ast.parse(path.read_bytes())


def projects(random, folder):
    odd = random.choice(["1", "[]", "{}", '""', "[" * 5000 + "]" * 5000, "{a=" * 5000 + "1" + "}" * 5000, "9" * 5000])
    keys = ["project", "entry-points", f'"{project.GROUP}"', '"vendor.name"']
    whole = f'[{".".join(keys[:3])}]\n{keys[3]} = "package.module:name"\n'.encode()
    content = f"{'.'.join(keys[: random.randint(1, 4)])} = {odd}".encode()
    (folder / "pyproject.toml").write_bytes(content if random.random() < 0.2 else damaged_bytes(random, whole))
    assert all(isinstance(each.target, str) for each in project.entries(folder))


OPERATOR = Operator(
    "fuzzed",
    inputs=[Input("x", [flow.float32]), Input("more", [flow.int32], kind="dynamic")],
    outputs=[Output("y", [flow.float32])],
    attributes=[Attribute("alpha", "float", 0.5), Attribute("axes", "list_int", (1,)), Attribute("any", "object", ())],
    infer=lambda x, more, alpha, axes, any: x,
    tiling=lambda hardware, x, more, alpha, axes, any: hardware.cut(x.numel, 4),
    kernel=lambda block, x, more, y, tiling: None,
    reference=lambda x, more, alpha, axes, any: x,
    cases=lambda random: [{"x": np.ones((2, 3), np.float32), "more": [np.ones(2, np.int32)]}],
)
_LITERALS = ["(" * 300, "-" * 100_000 + "1", "1" + "+1" * 5000, "{[]}", "{{}: 1}", "f(x)", "1e999j", "a\0", "\ud800"]


def write_cases(root):
    folder, case = Folder(root, OPERATOR), Case(OPERATOR, OPERATOR.cases(None)[0])
    folder.write_case("case1", case, case.golden())
    return folder.path


def read_cases(root):
    folder = Folder(root, OPERATOR)
    for name in folder.names():
        folder.read_results(name, folder.read_case(name), "golden")
    folder.begin()


def operator_cases(random, folder):
    path = random.choice(sorted(write_cases(folder).rglob("*.*")))
    if random.random() < 0.3:
        path.write_bytes(damaged_bytes(random, path.read_bytes()))
    elif path.suffix == ".npy":
        kind = random.choice(["<f4", ">f8", "|O", "<U2", "|V0", "<c8", "<M8[s]", "|b1", "<f16", "<u8", [("a", "<f4")]])
        shape = tuple(random.choices([*INTEGERS, 0, 0, 0], k=random.choice([0, 1, 2, 3, 70])))
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": kind, "fortran_order": False, "shape": shape})
            file.write(random.randbytes(64))
    elif path.name == "arguments.json" and random.random() < 0.2:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"any": random.choice(_LITERALS)}))
    else:
        path.write_text(damaged_json(random, json.loads(path.read_text())))
    read_cases(folder)


_PIECES = [*TEXTS, "1", "on", "1.5", "GiB", "e9", ",", ":", "~", "~no such user", "9" * 400, "²", "٣", "_", "fusion"]


def settings(random, folder):
    setting = random.choice(declared.SETTINGS)
    text = "".join(random.choices(_PIECES, k=random.randint(1, 3))).replace("\0", "")
    with mock.patch.dict(os.environ, {random.choice(setting.names): text}):
        setting.get()


def is_refusal(error):
    if type(error) is ValueError:
        return any(str(error).startswith(f"{name}=") for each in declared.SETTINGS for name in each.names)
    return isinstance(error, prototype.PrototypeError | project.ProjectError | Problem)
