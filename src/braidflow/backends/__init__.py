"""Back ends: each claims ops by name and turns them into kernel launches. Importing one registers it."""

import importlib

from braidflow.backends import common, cpu, cuda, cudnn, mps
from braidflow.core.devices import ACCELERATORS

for _name in ACCELERATORS:
    importlib.import_module(f"{__name__}.{_name}")
