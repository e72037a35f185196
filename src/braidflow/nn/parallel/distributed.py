"""`DistributedDataParallel`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from braidflow.core import devices, world
from braidflow.distributed import groups
from braidflow.nn.modules.module import Module
from braidflow.nn.modules.sparse import Embedding, EmbeddingBag
from braidflow.nn.parallel import buckets
from braidflow.nn.parallel.buckets import NAME
from braidflow.nn.parallel.reducer import Reducer
from braidflow.nn.utils.rnn import PackedSequence
from braidflow.runtime import communicator
from braidflow.tensor import Tensor
from braidflow.tensor.state import state

__all__ = ["DistributedDataParallel"]


class DistributedDataParallel(Module):
    """Each rank trains its own copy of `module` on its own data, and `backward` averages the gradients.

    `gradient_as_bucket_view`, `batched_grad_copy` and `skip_all_reduce_unused_params` change nothing: gradients are
    averaged in place, and those that no rank used are never sent. The last three arguments are OneFlow's, and of them
    `bucket_size` and `use_bucket` are hints that are not taken.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: Any = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: Any = None,
        param_to_hook_all_reduce: Any = None,
        mixed_precision: Any = None,
        device_mesh: Any = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: list[float] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        *,
        broadcast_parameters: bool = True,
        bucket_size: int = 10,
        use_bucket: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(module, Module):
            raise TypeError(f"{NAME}: expected a Module, but got {type(module).__name__}")
        self._device = _input_device(module, device_ids, output_device)
        unsupported = (delay_all_reduce_named_params, param_to_hook_all_reduce, mixed_precision, device_mesh)
        if any(each is not None for each in unsupported):
            raise NotImplementedError(
                f"{NAME}: delay_all_reduce_named_params, param_to_hook_all_reduce, mixed_precision and device_mesh "
                "are not supported"
            )
        if (group := groups.resolve(process_group)) is None:
            raise ValueError(f"{NAME}: rank {world.rank()} is not in the process_group")
        self.module, self.process_group, self.dim = module, group, dim
        self.device_ids = self.output_device = None
        if self._device is not None:
            self.device_ids = [self._device.index]
            self.output_device = _named(self._device, self._device if output_device is None else output_device).index
        # Only the older of the two options also leaves the buffers out at the start.
        shares_buffers = forward_sync_buffers is not None or broadcast_buffers is None or broadcast_buffers
        self.broadcast_buffers = shares_buffers if forward_sync_buffers is None else forward_sync_buffers
        self.find_unused_parameters, self.static_graph = find_unused_parameters, static_graph
        self._limits = [each * 2**20 for each in bucket_cap_mb_list or [25 if bucket_cap_mb is None else bucket_cap_mb]]
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        self._label = self._compare_replicas(shares_buffers)
        self._reducer = self._new_reducer()
        if init_sync and broadcast_parameters:
            self._broadcast("parameters", list(module.parameters()))
        if init_sync and shares_buffers:
            self._broadcast("buffers", list(module.buffers()))

    def _compare_replicas(self, shares_buffers: bool) -> str:
        """Returns a name for this model that all ranks share, and that tells it from other models of the job."""
        buffers = self.module.named_buffers() if shares_buffers else ()
        tensors = [*self.module.named_parameters(), *buffers]
        own = [f"{name} ({_described(each)}{', frozen' * (not each.requires_grad)})" for name, each in tensors]
        ranks = self.process_group.ranks
        answers = communicator.share(NAME, ranks, (own, os.urandom(3).hex()))
        for rank, (theirs, _) in zip(ranks, answers):
            for first, second in itertools.zip_longest(answers[0][0], theirs, fillvalue="nothing more"):
                if first != second:
                    raise RuntimeError(
                        f"{NAME} needs the same model on every rank, but rank {ranks[0]} has {first} where rank {rank} "
                        f"has {second}"
                    )
        for name, tensor in tensors:
            if tensor.is_global:
                raise RuntimeError(
                    f"{NAME}: {name} is a global tensor, which needs no wrapper; split the input instead"
                )
            if tensor.is_meta:
                raise RuntimeError(f"{NAME}: {name} is a meta tensor; give it memory with to_empty() first")
        if not any(each.requires_grad for each in self.module.parameters()):
            raise RuntimeError(f"{NAME} is not needed when a module has no parameter that requires a gradient")
        return f"{type(self.module).__name__} {answers[0][1]}"

    def _new_reducer(self) -> Reducer:
        parameters: dict[str, Tensor] = dict(self.module.named_parameters())
        allows_unused = self.find_unused_parameters or self.static_graph
        reducer = Reducer(parameters, self.process_group, self._label, self._limits, allows_unused)
        tables = [each for each in self.module.modules() if isinstance(each, Embedding | EmbeddingBag) and each.sparse]
        reducer.tables = {id(each.weight) for each in tables}
        return reducer

    def _broadcast(self, what: str, tensors: list[Any]) -> None:
        if tensors and self.process_group.size() > 1:
            buckets.broadcast(self.process_group, what, tensors)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if state.tracer is not None:
            state.tracer.refuse(
                f"calls {NAME}",
                "in nn.Graph use global tensors (model.to_global(placement, sbp.broadcast), and inputs with "
                f"sbp.split(0)); with compile, wrap the other way round: {NAME}(compile(model))",
            )
        if self.broadcast_buffers and self.require_forward_param_sync:
            self._broadcast("buffers", list(self.module.buffers()))
        self.require_forward_param_sync = averages = state.grad_enabled and self.require_backward_grad_sync
        if state.grad_enabled:
            self._reducer.watch()
            self._reducer.is_armed = False
        if self.device_ids:
            inputs, keywords = _moved((inputs, keywords), self._device)
        result = self.module(*inputs, **keywords)
        if averages:
            self._reducer.expect(_tensors_in(result))
        return result

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """The gradients of forward passes made inside only add up on each rank, until one outside averages them."""
        outer, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = outer

    def __getattr__(self, name: str) -> Any:
        """OneFlow's `ddp(model)` returns the model itself, so its programs read the model's attributes here."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            return getattr(self.module, name)

    def __getstate__(self) -> dict[str, Any]:
        group = None if self.process_group is groups.GroupMember.WORLD else self.process_group
        return vars(self) | {"_reducer": None, "process_group": group}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, process_group=groups.resolve(attributes["process_group"]))
        self._reducer = self._new_reducer()


def _described(tensor: Tensor) -> str:
    """Each rank may have a GPU of its own."""
    meta = tensor._layout.meta
    return str(meta).replace(str(meta.device), meta.device.type) if meta.device.is_accelerator else str(meta)


def _named(like: devices.device, name: Any) -> devices.device:
    return devices.resolve(f"{like.type}:{name}" if isinstance(name, int) else name)


def _input_device(module: Module, device_ids: Any, output_device: Any) -> devices.device | None:
    if not device_ids and output_device is None:
        return None
    places = {each.device for each in module.parameters()}
    found = ", ".join(sorted(map(str, places)))
    if len(places) != 1 or not (place := places.pop()).is_accelerator:
        raise ValueError(
            f"{NAME}: device_ids and output_device are for GPUs, and a module on just one, but got {device_ids} and "
            f"{output_device} with parameters on {found or 'no device'}; leave them out"
        )
    if device_ids and [_named(place, each) for each in device_ids] != [place]:
        raise ValueError(f"{NAME}: device_ids must name only the module's device, {place}, but got {device_ids}")
    return place if device_ids else None


def _moved(value: Any, place: devices.device | None) -> Any:
    if isinstance(value, Tensor | PackedSequence):
        return value.to(place)
    if isinstance(value, list | tuple):
        items = [_moved(each, place) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        value = copy.copy(value)
        for key, each in list(value.items()):
            value[key] = _moved(each, place)
    return value


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(each)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])
