"""Carries Python objects between two processes.

A message is an anonymous memory file, whose descriptor goes over a socket. So a sender never waits for its reader, a
message arrives whole or not at all, the size of /dev/shm does not matter, and the system frees whatever a killed
process leaves. The file holds a pickle and then the tensors' bytes, which are copied once in and once out.
"""

from __future__ import annotations

import ctypes
import functools
import os
import pickle
import socket
from typing import IO, Any

import numpy as np

from braidflow.core import strides as stride_rules
from braidflow.core.dtypes import dtype
from braidflow.core.meta import Layout, TensorMeta
from braidflow.core.shapes import Shape
from braidflow.tensor import Tensor, layouts, memory

# A socket takes a few hundred messages before its sender blocks.
MOST_UNREAD = 64
_HEADER_BYTES = 8
_CLOSE_ON_EXEC = 1
_LIBC = ctypes.CDLL(None, use_errno=True)


class Closed(Exception):
    """The other side is gone."""


def pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    for end in ends:
        # Programs that download their data often set a default timeout for all sockets.
        end.setblocking(True)
    return ends


def _memory_file() -> int:
    # conda's Pythons are built for an old glibc, and so have no `os.memfd_create`.
    descriptor = _LIBC.memfd_create(b"braidflow-loader", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def send(end: socket.socket, message: Any) -> None:
    with open(_memory_file(), "wb") as file:
        pickler = _Pickler(file)
        pickler.dump(message)
        header = file.tell().to_bytes(_HEADER_BYTES, "little")
        file.writelines(block.data for block in pickler.blocks)
        file.flush()
        try:
            socket.send_fds(end, [header], [file.fileno()])
        except ConnectionError:
            raise Closed from None


def receive(end: socket.socket, discard: bool = False) -> Any:
    try:
        header, descriptors, _, _ = socket.recv_fds(end, _HEADER_BYTES, 1)
    except ConnectionError:
        raise Closed from None
    if not header:
        raise Closed
    if not descriptors:
        raise OSError("a DataLoader cannot receive a batch: too many open files; raise the limit with `ulimit -n`")
    with open(descriptors[0], "rb") as file:
        file.seek(0)
        return None if discard else _Unpickler(file, int.from_bytes(header, "little")).load()


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.blocks: list[np.ndarray] = []
        self._size = 0

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.is_meta:
            return NotImplemented
        # A slice sends just its own elements, not the storage behind it.
        dense = value if stride_rules.is_dense(value.shape, value.stride()) else value.detach().clone()
        layouts.restore(dense)
        dense._storage.wait(False)
        first, position = dense._offset * dense.itemsize, self._size
        if dense.nbytes:
            self.blocks.append(dense._storage.bytes()[first : first + dense.nbytes])
            self._size += dense.nbytes
        return _read_tensor, (position, tuple(dense.shape), dense.stride(), dense.dtype, value.requires_grad)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], tensors_start: int) -> None:
        super().__init__(file)
        self._read_tensor = functools.partial(_read_tensor, file.fileno(), tensors_start)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._read_tensor if found is _read_tensor else found


def _read_tensor(
    descriptor: int, start: int, position: int, shape: Shape, strides: Shape, element: dtype, requires_grad: bool
) -> Tensor:
    # Mapping the file would save this copy, but ops on foreign memory cannot run asynchronously.
    result = memory.allocate(Layout(TensorMeta(shape, element), strides), "DataLoader")
    result._storage.wait(True)
    done = 0
    while done < result.nbytes:
        done += os.preadv(descriptor, [result._storage.bytes()[done:]], start + position + done)
    return result.requires_grad_() if requires_grad else result
