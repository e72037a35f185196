"""The format of a package of operators: entry points that name each `Operator`. docs/operators.md specifies it."""

from __future__ import annotations

import hashlib
import importlib
import os
import sys
import traceback
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

from braidflow.opkit.operator import Operator

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# What follows the prefix is the format's version.
GROUP_PREFIX = "braidflow.ops."
GROUP = f"{GROUP_PREFIX}v1"
_MACHINERY = ("<frozen ", os.path.dirname(importlib.__file__), os.path.dirname(os.path.dirname(__file__)) + os.sep)


class ProjectError(ImportError):
    """A project or a package of operators cannot be loaded."""


@dataclass(frozen=True)
class Entry:
    """One entry point, which is checked only when it is loaded."""

    # "vendor.name"
    name: str
    # "package.module:attribute"
    target: Any
    group: str
    # Where it is declared, in words.
    origin: str
    # The folder that holds its package; or None, for one that Python finds by itself.
    folder: Path | None = None

    def load(self) -> Operator:
        if self.group != GROUP:
            raise self._error(f"its format is {self.group}, but this braidflow reads {GROUP}; upgrade braidflow")
        module, _, attribute = (part.strip() for part in str(self.target).partition(":"))
        if not all(part.isidentifier() for part in [*module.split("."), attribute]):
            raise self._error(f'its entry point must be "package.module:name", but is {self.target!r}')
        root = "" if self.folder is None else f"{_root_package(self.folder)}."
        try:
            found = getattr(importlib.import_module(root + module), attribute)
        except (Exception, SystemExit) as error:
            raise self._error(_described(error).replace(root, "")) from error
        if not isinstance(found, Operator):
            raise self._error(f"{self.target} must be an Operator, but is of type {type(found).__name__}")
        if found.signature.op != self.name:
            raise self._error(f"{self.target} has the vendor and name {found.signature.op}; make the two agree")
        return found

    def _error(self, reason: str) -> ProjectError:
        return ProjectError(f"cannot load {self.name} from {self.origin}: {reason}")


def _root_package(folder: Path) -> str:
    """The name of a package whose members are the folder's, so that two folders may hold modules of one name."""
    name = f"_braidflow_ops_{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}"
    specification = ModuleSpec(name, None, is_package=True)
    specification.submodule_search_locations = [str(folder), str(folder / "src")]
    sys.modules.setdefault(name, module_from_spec(specification))
    return name


def _described(error: BaseException) -> str:
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(_MACHINERY)]
    place = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    return f"{place}{type(error).__name__}: {error}"


def entries(folder: Path) -> list[Entry]:
    """What the folder's pyproject.toml declares. Nothing is imported."""
    folder = folder.resolve()
    path = folder / "pyproject.toml"
    try:
        groups = tomllib.loads(path.read_text("utf-8-sig")).get("project", {}).get("entry-points", {})
        found = [
            Entry(name, target, group, str(path), folder)
            for group, table in groups.items()
            if group.startswith(GROUP_PREFIX)
            for name, target in table.items()
        ]
    except FileNotFoundError:
        raise ProjectError(f"{folder} has no pyproject.toml; go to the folder that `braidflow op new` made") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ProjectError(f"cannot read {path}: {error}") from None
    except AttributeError:
        found = []
    if not found or not all(isinstance(each.target, str) for each in found):
        raise ProjectError(
            f'{path} must list its operators under [project.entry-points."{GROUP}"], '
            'each as "vendor.name" = "package.module:name", with the quotes'
        )
    return found


def operators(folder: Path) -> dict[str, Operator]:
    """A project's operators by "vendor.name", from its own files even if it is also installed."""
    return {each.name: each.load() for each in entries(folder)}
