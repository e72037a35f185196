"""Writes a new operator project from prototypes."""

from __future__ import annotations

import contextlib
import keyword
import os
import re
from collections.abc import Sequence
from pathlib import Path

from braidflow.opkit.discovery import is_reserved
from braidflow.opkit.prototype import LONGEST_NAME, Prototype
from braidflow.opkit.skeleton import WIDTH, OperatorSource

_PYPROJECT = """\
[build-system]
requires = ["flit_core>=3.4"]
build-backend = "flit_core.buildapi"

[project]
name = "{distribution}"
version = "0.1.0"
description = "Operators for braidflow"
readme = "README.md"
requires-python = ">=3.10"
dependencies = ["braidflow"]

# Each op needs a line here.
[project.entry-points."braidflow.ops.v1"]
{entry_points}

[tool.ruff]
line-length = {width}
"""

_README = """\
# {distribution}

Operators for braidflow. Write the kernel and the reference in each file:

{files}

Then, in this folder:

```sh
braidflow op test --mode cpu  # compares the kernel with the reference, or says what is left to write
braidflow op test --mode sim  # also finds bad accesses, races and buffer overflows
braidflow op build
pip install dist/*.whl
```
"""


def _check_vendor(vendor: str) -> None:
    if len(vendor) > LONGEST_NAME or not re.fullmatch("[a-z][a-z0-9]*(_[a-z0-9]+)*", vendor):
        raise ValueError(
            f"the vendor must be a name in snake case, such as my_lab, of at most {LONGEST_NAME} characters, "
            f"but got {vendor!r}"
        )
    if keyword.iskeyword(vendor):
        raise ValueError(f"the vendor {vendor!r} is a keyword in Python; choose another")
    if vendor == "braidflow" or is_reserved(vendor):
        raise ValueError(f"the vendor {vendor!r} is taken by braidflow itself; choose another")


def project_files(prototypes: Sequence[Prototype], vendor: str = "customize") -> dict[str, str]:
    """The text of each file, by its path in the project."""
    _check_vendor(vendor)
    package, names = f"{vendor}_{prototypes[0].name}", [each.name for each in prototypes]
    distribution = package.replace("_", "-")
    entry_points = "\n".join(f'"{vendor}.{name}" = "{package}.{name}:{name}"' for name in names)
    listed = "\n".join(f"- `{package}/{name}.py`, for `flow.ops.{vendor}.{name}`" for name in names)
    return {
        "pyproject.toml": _PYPROJECT.format(distribution=distribution, entry_points=entry_points, width=WIDTH),
        "README.md": _README.format(distribution=distribution, files=listed),
        f"{package}/__init__.py": f'"""Operators of flow.ops.{vendor}, one in each file."""\n',
        **{f"{package}/{each.name}.py": OperatorSource(each).source(vendor) for each in prototypes},
    }


def write_project(prototypes: Sequence[Prototype], folder: Path, vendor: str = "customize") -> list[Path]:
    """Writes all the files or none. The folder may exist, but nothing in it is replaced."""
    files = project_files(prototypes, vendor)
    for name in files:
        if os.path.lexists(top := folder / Path(name).parts[0]):
            raise FileExistsError(f"{top} exists already; choose another folder with -o")
    with contextlib.ExitStack() as undo:
        for name, text in files.items():
            path = folder / name
            for parent in reversed(path.parents):
                if not parent.is_dir():
                    parent.mkdir()
                    undo.callback(parent.rmdir)
            with open(path, "x", encoding="utf-8") as file:
                undo.callback(path.unlink)
                file.write(text)
        undo.pop_all()
    return [folder / name for name in files]
