"""The import hook."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from braidflow.mock_torch import fronts, libraries, missing

ROOTS = ("torch", "oneflow")


def is_mocked(name: str) -> bool:
    return name.partition(".")[0] in ROOTS


def own_name(name: str) -> str:
    return ".".join(["braidflow", *name.split(".")[1:]])


def _register_shadowed(name: str, package: ModuleType) -> None:
    """Importing `autograd.gradcheck` under a new name would put the module in the place of the function."""
    for child, value in list(vars(package).items()):
        module = sys.modules.get(f"{own_name(name)}.{child}")
        if module is not None and module is not value and f"{name}.{child}" not in _FRONTS:
            sys.modules[f"{name}.{child}"] = module


_FRONTS = fronts.make()


class _Alias(importlib.abc.Loader):
    """Python's import gives whatever a loader leaves in `sys.modules`."""

    def __init__(self, own: ModuleSpec) -> None:
        self.own = own

    def exec_module(self, placeholder: ModuleType) -> None:
        name = placeholder.__name__
        if name in _FRONTS:
            module = _FRONTS[name]
            module.__spec__, module.__package__ = placeholder.__spec__, placeholder.__package__
        else:
            module = importlib.import_module(self.own.name)
        sys.modules[name] = module
        _register_shadowed(name, module)
        missing.explain_modules()

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        loader: Any = self.own.loader
        return loader.get_code(self.own.name)


class _Adapter:
    """A library's own loader, which changes the module once it has run."""

    def __init__(self, loader: Any, adapt: Callable[[ModuleType], None]) -> None:
        self._loader, self._adapt = loader, adapt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._adapt(module)


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        files = {
            "METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {libraries.TORCH_VERSION}\n",
            "top_level.txt": "torch\n",
        }
        return files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[2] / path


def _refuse(name: str) -> None:
    """`importlib.util.find_spec` asks the same question as `import`, but expects None for a missing module."""
    frames = itertools.dropwhile(
        lambda function: function != "_find_spec",
        (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())),
    )
    callers = list(itertools.islice(frames, 1, 5))
    if callers[:1] != ["_find_and_load_unlocked"]:
        return
    if callers[-1] == "_handle_fromlist":
        package, _, member = name.rpartition(".")
        raise ImportError(f"cannot import name {member!r} from {package!r}: braidflow lacks it", name=package)
    raise ModuleNotFoundError(f"No module named {name!r}: braidflow lacks it", name=name)


class Finder(importlib.metadata.DistributionFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if is_mocked(name):
            return self._alias(name)
        if name not in libraries.AFTER_IMPORT:
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if spec is not None and spec.loader is not None:
            spec.loader = _Adapter(spec.loader, libraries.AFTER_IMPORT[name])
        return spec

    def _alias(self, name: str) -> ModuleSpec | None:
        wanted = own_name(name)
        if (loaded := sys.modules.get(wanted)) is not None:
            own: ModuleSpec | None = loaded.__spec__ or ModuleSpec(wanted, None)
        else:
            own = importlib.util.find_spec(wanted)
        if own is None:
            _refuse(name)
            return None
        spec = ModuleSpec(name, _Alias(own), origin=own.origin, is_package=own.submodule_search_locations is not None)
        spec.has_location = own.has_location
        return spec

    def find_distributions(self, context: Any = importlib.metadata.DistributionFinder.Context()) -> Iterator[Any]:
        if (context.name or "torch").lower() == "torch":
            yield _Distribution()
