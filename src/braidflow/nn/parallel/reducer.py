"""Follows backward passes, and averages each bucket of gradients as soon as it is complete."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from braidflow.distributed.groups import ProcessGroup
from braidflow.nn.parallel.buckets import NAME, Averaging
from braidflow.nn.parallel.tables import averaged
from braidflow.ops.creation import zeros_like
from braidflow.runtime import communicator
from braidflow.tensor import Tensor, engine
from braidflow.tensor.state import state


class Reducer:
    """Parameters go by their positions. Buckets are sent in their order, which is the same on every rank."""

    def __init__(
        self, parameters: dict[str, Tensor], group: ProcessGroup, label: str, limits: list[float], allows_unused: bool
    ) -> None:
        self.names, self.parameters = list(parameters), list(parameters.values())
        self.group, self.label, self.allows_unused = group, label, allows_unused
        # The bytes at which each bucket is full. The last holds for all further ones.
        self.limits = limits
        # The ids of those whose gradients may be sparse. Their rows travel after the buckets.
        self.tables: set[int] = set()
        # Whether the next backward pass averages.
        self.is_armed = False
        # Those that have got a gradient since the last averaging, and in the running pass.
        self._used: set[int] = set()
        self._ready: dict[int, None] | None = None
        self._sent: list[Averaging] = []
        self._is_stale = self._knows_order = False
        self._trained: list[bool] = []
        self._buckets: list[list[int]] = []
        self._bucket_of: dict[int, int] = {}
        self._awaited: list[int] = []

    def watch(self) -> None:
        """Parameters may be frozen or thawed between steps."""
        trained = [each._requires_grad for each in self.parameters]
        for index in [at for at, wanted in enumerate(trained) if wanted] if trained != self._trained else ():
            watcher = functools.partial(_if_alive, weakref.WeakMethod(self._arrived), index)
            engine.watchers[self.parameters[index]._node] = watcher
        if any(wanted and at not in self._bucket_of for at, wanted in enumerate(trained)):
            self._knows_order = False
            self._fill_buckets(at for at in reversed(range(len(trained))) if trained[at] or at in self._bucket_of)
        self._trained = trained

    def _fill_buckets(self, order: Iterable[int]) -> None:
        buckets: list[list[int]] = []
        size = 0
        for index in order:
            if not buckets or size >= self.limits[: len(buckets)][-1]:
                buckets.append([])
                size = 0
            buckets[-1].append(index)
            size += self.parameters[index].nbytes
        self._buckets, self._bucket_of = buckets, {index: at for at, each in enumerate(buckets) for index in each}

    def expect(self, outputs: Iterable[Tensor]) -> None:
        """Every backward pass through these averages, even one that reaches none of this rank's parameters."""
        self.is_armed = True
        for node in {each.grad_fn for each in outputs}:
            if node is not None:
                node.register_prehook(functools.partial(_if_alive, weakref.WeakMethod(self._entered)))

    def _entered(self, gradients: Any) -> None:
        if state.tracer is None and not state.partial_backward and any(self._is_trained(at) for at in self._bucket_of):
            self._begin()

    def _is_trained(self, index: int) -> bool:
        return self.parameters[index]._requires_grad

    def _begin(self) -> None:
        if self._ready is None:
            self._ready, self._sent, self._is_stale = {}, [], False
            self._awaited = [sum(map(self._is_trained, bucket)) for bucket in self._buckets]
            engine.at_end(self._end)

    def _arrived(self, index: int) -> None:
        self._used.add(index)
        if self.is_armed:
            self._begin()
        if self._ready is None:
            return
        if index in self._ready:
            # A nested backward pass has added to a gradient, which may have left already.
            self._is_stale |= self._bucket_of[index] < len(self._sent)
            return
        self._ready[index] = None
        self._awaited[self._bucket_of[index]] -= 1
        # The last bucket waits for the end, so that it can tell whether any has become stale.
        while len(self._sent) < len(self._buckets) - 1 and not self._awaited[len(self._sent)]:
            self._send_next()

    def _to_send(self, index: int) -> Tensor:
        parameter = self.parameters[index]
        if id(parameter) in self.tables:
            # The bucket only tells which ranks have used it.
            return parameter.new_zeros(1)
        if parameter._grad is not None and parameter._grad.is_sparse:
            raise RuntimeError(
                f"{NAME}: {self.names[index]} has a sparse gradient, but is not the weight of an Embedding or "
                "EmbeddingBag with sparse=True; use one of those, or sparse=False"
            )
        return zeros_like(parameter) if parameter._grad is None else parameter._grad

    def _send_next(self) -> None:
        bucket = self._buckets[len(self._sent)]
        held = [self.parameters[index]._grad for index in bucket]
        used = [index in self._used and each is not None for index, each in zip(bucket, held)]
        gradients = [self._to_send(index) for index in bucket]
        signature = f"{self.label}, bucket {len(self._sent) + 1} of {len(self._buckets)}"
        self._sent.append(Averaging(self.group, signature, gradients, used, self._is_stale))

    def _send_rest(self) -> list[Averaging]:
        while len(self._sent) < len(self._buckets):
            self._send_next()
        sent, self._sent = self._sent, []
        for averaging in sent:
            averaging.wait()
        return sent

    def _end(self, succeeded: bool) -> None:
        order, self._ready, self.is_armed = list(self._ready or ()), None, False
        if not succeeded:
            self._sent = []
            return
        sent = self._send_rest()
        if sent[-1].is_stale:
            # Averaging is linear, and changes nothing that is equal already. An accelerator starts afresh: delivering
            # the first round would overwrite what was added since.
            sent = self._send_rest()
        for averaging in sent:
            averaging.staging.deliver()
        self._used.clear()
        unused = []
        for bucket, each in zip(self._buckets, sent):
            for index, gradient, somewhere, everywhere in zip(
                bucket, each.gradients, each.used_somewhere, each.used_everywhere
            ):
                parameter = self.parameters[index]
                if somewhere:
                    parameter._grad = averaged(self.group, parameter) if id(parameter) in self.tables else gradient
                if not everywhere and self._is_trained(index):
                    unused.append(self.names[index])
        if unused and not self.allows_unused:
            raise RuntimeError(
                f"{NAME}: on some rank, {len(unused)} parameters got no gradient: {', '.join(sorted(unused)[:8])}. "
                "Use them in the loss, freeze them, or pass find_unused_parameters=True."
            )
        if not self._knows_order:
            # The order in which a module declares its parameters is only a guess at that of their gradients.
            order = communicator.announce(f"{NAME}'s bucket order", self.group.ranks, order)
            self._fill_buckets(dict.fromkeys([*order, *self._bucket_of]))
            self._knows_order = True


def _if_alive(method: weakref.WeakMethod[Any], argument: Any) -> None:
    """A wrapper that has been dropped averages nothing."""
    if (bound := method()) is not None:
        bound(argument)
