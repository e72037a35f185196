"""Named tensors in the safetensors format."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from braidflow.core import devices, dtypes
from braidflow.ops.creation import empty
from braidflow.serialization.files import (
    HEAD_BYTES,
    SAFETENSORS,
    FileName,
    FormatError,
    check_kind,
    is_special,
    replacing,
)
from braidflow.serialization.ranks import refuse_global
from braidflow.tensor import Tensor, memory

_DTYPES = {
    "BOOL": dtypes.bool,
    "BF16": dtypes.bfloat16,
    "C64": dtypes.complex64,
    **{
        f"{dtype.numpy.kind.upper()}{8 * dtype.itemsize}": dtype
        for dtype in dtypes.BY_NAME.values()
        if dtype.numpy.kind in "iuf"
    },
}


def save_safetensors(tensors: Mapping[str, Tensor], path: FileName, metadata: Mapping[str, str] | None = None) -> None:
    """Saves atomically. The format has no views: tensors that share memory are each written in full."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"safetensors holds a mapping of names to tensors, not a {type(tensors).__name__}")
    for name, value in tensors.items():
        if not isinstance(name, str) or name == "__metadata__" or not isinstance(value, Tensor):
            raise TypeError(
                f"safetensors holds only named tensors, but got a {type(value).__name__} under {name!r}. "
                "Save other objects under another suffix, such as .pt."
            )
    arrays = {name: np.asarray(memory.array_view(refuse_global(value)), order="C") for name, value in tensors.items()}
    # Libraries built on PyTorch look for this mark.
    header = {"format": "pt", **(metadata or {})}
    if is_special(path):
        with open(path, "wb") as file:
            file.write(safetensors.numpy.save(arrays, header))
        return
    try:
        with replacing(path) as temporary:
            safetensors.numpy.save_file(arrays, temporary, header)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot save {path}: {error}") from error


def _read(file: Any, name: str, device: devices.device) -> Tensor:
    entry = file.get_slice(name)
    if entry.get_dtype() not in _DTYPES:
        raise ValueError(f"{name} has the unsupported type {entry.get_dtype()}")
    if device is devices.META:
        try:
            return empty(entry.get_shape(), dtype=_DTYPES[entry.get_dtype()], device=device)
        except RuntimeError as error:
            raise ValueError(f"{name} has an impossible shape: {error}") from None
    return memory.from_array(file.get_tensor(name), op="load").to(device)


def load_safetensors(path: FileName, device: Any = None) -> dict[str, Tensor]:
    """The tensors by name. The format has no checksum, so damage to the values themselves goes unnoticed."""
    place = devices.resolve(device)
    with open(path, "rb") as head:
        check_kind(os.fspath(path), head.read(HEAD_BYTES), SAFETENSORS)
    try:
        with safetensors.safe_open(path, framework="np") as file:
            return {name: _read(file, name, place) for name in file.keys()}
    except (safetensors.SafetensorError, ValueError) as error:
        raise FormatError(f"{path} is truncated, damaged or unsupported: {error}") from error
