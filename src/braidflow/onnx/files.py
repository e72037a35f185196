"""A model's bytes: the file itself, and the tensors that it keeps inside or in other files."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from braidflow.core.shapes import MOST_DIMENSIONS
from braidflow.onnx.model import ModelError
from braidflow.onnx.types import DTYPES, dtype_of
from braidflow.runtime.limits import usable_memory

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto
# Protocol buffers hold no more.
_MOST_FILE_BYTES = 2**31
_MOST_TENSOR_BYTES = 2**40
# A sparse tensor is made dense, and its few bytes could ask for any number.
_MOST_SPARSE_BYTES = 2**32


def parse(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """A model that the caller may change, and its file."""
    model, path = onnx.ModelProto(), None
    if isinstance(source, onnx.ModelProto):
        model.CopyFrom(source)
        return model, None
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if (size := path.stat().st_size) > _MOST_FILE_BYTES or not path.is_file():
            raise ModelError(f"{path} is not an ONNX model, which is a regular file of up to 2 GiB")
        # NumPy asks for huge pages, which take a fraction of the time to fault in.
        source = np.fromfile(path, np.uint8, size).data
    elif not isinstance(source, bytes | bytearray | memoryview):
        raise TypeError(f"a model is a path, bytes or an onnx.ModelProto, but got {type(source).__name__}")
    if not len(source):
        raise ModelError(f"{path or 'the model'} is empty")
    try:
        model.ParseFromString(memoryview(source))
    except (DecodeError, UnicodeError) as error:
        raise ModelError(
            f"{path or 'the model'} is truncated, damaged, nested too deeply, or not an ONNX model ({error})"
        ) from None
    return model, path


def check_shape(subject: str, shape: Any, itemsize: int = 1, most: int = _MOST_TENSOR_BYTES) -> None:
    if len(shape) > MOST_DIMENSIONS:
        raise ModelError(f"{subject} declares {len(shape)} dimensions, and at most {MOST_DIMENSIONS} are supported")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) * itemsize > most:
        raise ModelError(f"{subject} declares an absurd shape, {list(shape)}")


def check_total(graphs: Iterable[onnx.GraphProto]) -> None:
    """A sparse or external tensor is a few bytes of the model, and any number of them may name the same data."""
    total = 0
    for graph in graphs:
        attributes = [each for node in graph.node for each in node.attribute]
        dense = [*graph.initializer, *(each.t for each in attributes if each.HasField("t"))]
        sparse = [
            *graph.sparse_initializer,
            *(each.sparse_tensor for each in attributes if each.HasField("sparse_tensor")),
        ]
        external = [each for each in dense if each.data_location == onnx.TensorProto.EXTERNAL]
        sized = [("tensor", each, each.dims, _MOST_TENSOR_BYTES) for each in external]
        sized += [("sparse tensor", each.values, each.dims, _MOST_SPARSE_BYTES) for each in sparse]
        for kind, tensor, shape, most in sized:
            itemsize = DTYPES[tensor.data_type].itemsize if tensor.data_type in DTYPES else 1
            check_shape(f"the {kind} {tensor.name!r}", shape, itemsize, most)
            total += math.prod(shape) * itemsize
    if total and total > (memory := usable_memory()):
        raise ModelError(f"the model's sparse and external tensors take {total} bytes, and the machine has {memory}")


def _external_file(subject: str, location: Any, model: Path | None) -> Path:
    if model is None:
        raise ModelError(f"{subject} is external data in {location!r}, so the model must be loaded by its path")
    if not isinstance(location, str) or not location or "\0" in location:
        raise ModelError(f"{subject} is external data with no valid location: {location!r}")
    folder, real = Path(os.path.realpath(model.parent)), Path(os.path.realpath(model.parent / location))
    # In a Hugging Face cache, the model and its data are links from REPOSITORY/snapshots/ into REPOSITORY/blobs/.
    store = Path(os.path.realpath(model)).parent
    is_cached = store.name == "blobs" and real.parent == store and folder.is_relative_to(store.parent / "snapshots")
    if os.path.isabs(location) or ".." in Path(location).parts or not (real.is_relative_to(folder) or is_cached):
        raise ModelError(f"{subject} is external data in {location!r}, which points outside the model's folder")
    if not os.path.isfile(real):
        raise ModelError(f"{subject} is external data in {model.parent / location}, which is missing or not a file")
    return real


def external_bytes(tensor: onnx.TensorProto, model: Path | None, needed: int | None = None) -> np.ndarray:
    subject, fields = f"the tensor {tensor.name!r}", {each.key: each.value for each in tensor.external_data}
    path = _external_file(subject, fields.get("location"), model)
    size = path.stat().st_size
    try:
        offset = int(fields.get("offset", 0))
        length = int(fields.get("length", max(size - offset, 0) if needed is None else needed))
    except ValueError:
        offset = length = -1
    if min(offset, length) < 0 or needed not in (None, length):
        raise ModelError(f"{subject} of shape {list(tensor.dims)} has external data at an invalid place: {fields}")
    if offset + length > size:
        raise ModelError(f"{subject} needs {length} bytes at offset {offset} of {path}, which is too short: {size}")
    return np.fromfile(path, np.uint8, length, offset=offset)


def array_of(tensor: onnx.TensorProto, model: Path | None) -> np.ndarray:
    """It may be read-only, and does not keep the protocol buffer alive."""
    subject, element, shape = f"the tensor {tensor.name!r}", dtype_of(tensor.data_type), list(tensor.dims)
    check_shape(subject, shape, element.itemsize)
    if tensor.HasField("segment"):
        raise ModelError(f"{subject} is one segment of a larger tensor; save the model with whole tensors")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        return external_bytes(tensor, model, math.prod(shape) * element.itemsize).view(element.numpy).reshape(shape)
    try:
        if tensor.HasField("raw_data"):
            return np.frombuffer(tensor.raw_data, element.numpy).reshape(shape)
        return onnx.numpy_helper.to_array(tensor)
    except ValueError as error:
        raise ModelError(f"{subject} does not hold the data of its shape, {shape}: {error}") from None


def dense_array_of(sparse: onnx.SparseTensorProto, model: Path | None) -> np.ndarray:
    subject, shape = f"the sparse tensor {sparse.values.name!r}", list(sparse.dims)
    values, indices = array_of(sparse.values, model), array_of(sparse.indices, model)
    check_shape(subject, shape, values.itemsize, _MOST_SPARSE_BYTES)
    dense = np.zeros(shape, values.dtype)
    try:
        if indices.dtype.kind != "i" or indices.ndim not in (1, 2) or values.shape != indices.shape[:1]:
            raise ValueError(f"they are {indices.dtype}{list(indices.shape)}, for values of {list(values.shape)}")
        place = (indices.reshape(1, -1), dense.size) if indices.ndim == 1 else (indices.T, shape)
        dense.reshape(-1)[np.ravel_multi_index(tuple(place[0]), place[1])] = values
    except ValueError as error:
        raise ModelError(f"{subject} of shape {shape} has invalid indices: {error}") from None
    return dense
