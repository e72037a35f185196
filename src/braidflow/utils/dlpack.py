"""DLPack exchange, under PyTorch's module path."""

from braidflow.ops.dlpack import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
