"""CUDA's switches, which scripts set before they know their device. They do not affect the CPU."""

from types import SimpleNamespace

matmul = SimpleNamespace(allow_tf32=False)


def is_built() -> bool:
    return False
