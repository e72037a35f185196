"""Operators, one file a family. Importing a file registers its ops, their public functions and their methods."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
