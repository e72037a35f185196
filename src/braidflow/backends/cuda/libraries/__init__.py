"""The ops that cuBLAS and cuDNN compute. Whatever they decline runs as a generated kernel."""

import importlib
import pkgutil

from braidflow.backends.common.program import Schedule

# By op name: products, which take an `ending` too, and whole ops. Importing a module registers its own.
PRODUCTS: dict[str, Schedule] = {}
SCHEDULES: dict[str, Schedule] = {}

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
