"""OneFlow's collectives on local tensors, among all ranks. `braidflow.distributed` has groups and more options."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from braidflow import distributed
from braidflow.core import dtypes
from braidflow.distributed.work import check_tensors
from braidflow.ops.creation import empty
from braidflow.runtime import tracebacks
from braidflow.tensor import Tensor


def all_reduce(tensor: Tensor) -> None:
    """Sums in place."""
    distributed.all_reduce(tensor)


def all_gather(tensor_list: list[Tensor], tensor: Tensor) -> None:
    distributed.all_gather(tensor_list, tensor)


def all_gather_into_tensor(output_tensor: Tensor, input_tensor: Tensor) -> None:
    distributed.all_gather_into_tensor(output_tensor, input_tensor)


def broadcast(tensor: Tensor, src: int) -> None:
    distributed.broadcast(tensor, src)


def scatter(tensor: Tensor, scatter_list: list[Tensor] | None = None, src: int = 0) -> None:
    """Only the list of `src` is read."""
    distributed.scatter(tensor, scatter_list if distributed.get_rank() == src else None, src)


def gather(tensor: Tensor, gather_list: list[Tensor] | None = None, dst: int = 0) -> None:
    """Only the list of `dst` is filled."""
    distributed.gather(tensor, gather_list if distributed.get_rank() == dst else None, dst)


def reduce(tensor: Tensor, dst: int) -> None:
    distributed.reduce(tensor, dst)


def all_to_all(output_tensor_list: list[Tensor], input_tensor_list: list[Tensor]) -> None:
    distributed.all_to_all(output_tensor_list, input_tensor_list)


def reduce_scatter(output: Tensor, input_list: list[Tensor]) -> None:
    distributed.reduce_scatter(output, input_list)


def reduce_scatter_tensor(output_tensor: Tensor, input_tensor: Tensor) -> None:
    distributed.reduce_scatter_tensor(output_tensor, input_tensor)


def barrier() -> None:
    distributed.barrier()


def send(input: Tensor, dst: int, send_meta: bool = True) -> None:
    """With `send_meta`, the receiver must give no shape and dtype; without it, both."""
    check_tensors("send", input)
    if send_meta:
        distributed.send_object_list([tuple(input.shape), input.dtype], dst)
    distributed.send(input, dst)


def recv(
    src: int,
    shape: Sequence[int] | None = None,
    dtype: dtypes.dtype | None = None,
    device: Any = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    if (shape is None) != (dtype is None):
        raise ValueError(f"recv: give both shape and dtype, or neither, but got shape={shape} and dtype={dtype}")
    facts: list[Any] = [shape, dtype]
    if shape is None:
        distributed.recv_object_list(facts, src)
    result = empty(facts[0], dtype=facts[1], device=device) if out is None else out
    distributed.recv(result, src)
    return result


tracebacks.guard(globals())
