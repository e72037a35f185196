"""cuDNN's switches, which scripts set before they know their device. They do not affect the CPU."""

import sys

from braidflow.backends.cuda.switches import Switches

enabled = allow_tf32 = True
benchmark = deterministic = False


def is_available() -> bool:
    return False


def version() -> None:
    return None


sys.modules[__name__].__class__ = Switches
