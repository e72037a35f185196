"""MPI reads and writes the CPU's memory, so an accelerator's tensors travel through stand-ins there."""

from __future__ import annotations

from typing import Any

from braidflow.core.devices import CPU
from braidflow.core.meta import preserved_layout
from braidflow.core.op import REGISTRY
from braidflow.tensor import crossings, execution, memory


class Staging:
    """The stand-ins of one call. A CPU tensor stands for itself, and only `deliver` ever waits."""

    def __init__(self) -> None:
        self._results: list[tuple[Any, Any]] = []

    @staticmethod
    def source(tensor: Any) -> Any:
        """For a tensor that is read. It has the values that the device's queue has reached at this call."""
        return crossings.downloaded(tensor, waits=False) if tensor.device.is_accelerator else tensor

    def target(self, tensor: Any, is_read: bool = False) -> Any:
        """For a tensor that is written."""
        if not tensor.device.is_accelerator:
            return tensor
        stand_in = self.source(tensor) if is_read else memory.allocate(preserved_layout(tensor._layout, None, CPU))
        self._results.append((tensor, stand_in))
        return stand_in

    @property
    def awaited(self) -> list[Any]:
        """The storages that `deliver` has yet to write."""
        return [tensor._storage for tensor, _ in self._results]

    def deliver(self) -> None:
        """Waits for the results, and queues their way back. After an error, the tensors keep their values."""
        results, self._results = self._results, []
        for tensor, stand_in in results:
            stand_in._storage.wait(False)
            if not tensor.numel():
                continue
            fills_storage = tensor._layout.span * tensor.itemsize == tensor._storage.nbytes
            if fills_storage and crossings.on(tensor._layout, CPU) is stand_in._layout:
                tensor._storage.write(stand_in._storage.bytes())
            else:
                execution.execute_into(REGISTRY["copy"], tensor, (stand_in,), (tensor._layout,))
