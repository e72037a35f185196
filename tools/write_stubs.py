"""Writes the type stubs of the functions and methods that ops register; with --check, fails if they are stale."""

from __future__ import annotations

import inspect
import re
import sys
from pathlib import Path
from typing import Any

from braidflow.ops import functional_namespace, namespace
from braidflow.tensor.methods import TensorMethods

PACKAGE = Path(__file__).parents[1] / "src" / "braidflow"
HEADER = '''"""Written by tools/write_stubs.py."""

import builtins
from collections.abc import Sequence
from typing import Any

import numpy as np

from braidflow._native import Handle
from braidflow.core import dtypes
from braidflow.tensor.tensor import Tensor
'''
BUILTINS = {"bool", "int", "float", "str", "tuple", "list"}
KNOWN = BUILTINS | {"Tensor", "Sequence", "Any", "None", "np.ndarray", "dtypes.dtype"}


def annotation(text: Any) -> str:
    """Names that the stub does not import widen to Any; builtins are qualified, since methods shadow them."""
    if not isinstance(text, str) or not set(re.findall(r"[A-Za-z_][\w.]*", text)) <= KNOWN:
        return "Any"
    return re.sub(r"\b(" + "|".join(BUILTINS) + r")\b", r"builtins.\1", text)


def definition(name: str, function: Any, is_method: bool) -> str:
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    if getattr(function, "takes_out", False):
        out = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)
        parameters = sorted([*parameters, out], key=lambda parameter: parameter.kind)
    words, starred = [], False
    for parameter in parameters:
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if parameter.kind is parameter.KEYWORD_ONLY and not starred:
            words.append("*")
        starred |= parameter.kind >= parameter.VAR_POSITIONAL
        default = "" if parameter.default is parameter.empty else " = ..."
        words.append(f"{stars}{parameter.name}: {annotation(parameter.annotation)}{default}")
    if is_method:
        words[: 0 if words[0].startswith("*") else 1] = ["self"]
    overrides = "  # type: ignore[override]" if name in ("__eq__", "__ne__") else ""
    return f"def {name}({', '.join(words)}) -> {annotation(signature.return_annotation)}: ...{overrides}"


def entry(name: str, value: Any, is_method: bool) -> str:
    if inspect.isfunction(value):
        return definition(name, value, is_method)
    if isinstance(value, type) and value.__name__ == name and not is_method:
        return f"from {value.__module__} import {name} as {name}"
    return f"{name}: {annotation(value.fget.__annotations__.get('return')) if isinstance(value, property) else 'Any'}"


def module_stub(module: Any) -> str:
    names = sorted(module.__all__)
    entries = "".join(f"{entry(name, getattr(module, name), False)}\n" for name in names)
    return f"{HEADER}\n{entries}\n__all__ = [\n" + "".join(f'    "{name}",\n' for name in names) + "]\n"


def stubs() -> dict[Path, str]:
    methods = {name: value for name, value in vars(TensorMethods).items() if not isinstance(value, str | tuple | None)}
    entries = "".join(f"    {entry(name, value, True)}\n" for name, value in sorted(methods.items()))
    return {
        PACKAGE / "tensor" / "methods.pyi": f"{HEADER}\nclass TensorMethods(Handle):\n{entries}",
        PACKAGE / "ops" / "namespace.pyi": module_stub(namespace),
        PACKAGE / "ops" / "functional_namespace.pyi": module_stub(functional_namespace),
    }


if __name__ == "__main__":
    for path, text in stubs().items():
        if "--check" not in sys.argv:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path} is stale: run `make stubs`")
