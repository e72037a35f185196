"""cuDNN's switches, which scripts set before they know their device. They do not affect the CPU."""

import sys

from braidflow.backends.cuda import presence
from braidflow.backends.cuda.cudnn_loader import load_cudnn
from braidflow.backends.cuda.switches import Switches

enabled = allow_tf32 = True
benchmark = deterministic = False
# Set by `use_deterministic_algorithms`.
all_deterministic = False


def is_available() -> bool:
    """Whether cuDNN is installed and has a GPU to run on."""
    return presence.is_available() and load_cudnn() is not None


def version() -> int | None:
    """Of the installed library, such as 91300 for 9.13.0. It needs no GPU."""
    front_end = load_cudnn()
    return None if front_end is None else front_end.backend_version()


sys.modules[__name__].__class__ = Switches
