"""What a graph's compiled steps share. It does not refer to the graph, so dropping that frees them at once."""

from __future__ import annotations

import collections
from typing import Any

from braidflow import _native
from braidflow.nn.graph.config import GraphConfig


class Setup:
    def __init__(self, name: str) -> None:
        self.name, self.config = name, GraphConfig()
        self.optimizers: list[Any] = []
        self.schedulers: list[Any] = []
        self.scaler: Any = None
        self.debug_level = -1
        # The VM's sequence number after each of the latest calls.
        self._in_flight: collections.deque[int] = collections.deque()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_in_flight": collections.deque()}

    def wait_for_room(self) -> None:
        while len(self._in_flight) >= self.config.outputs_buffer_size:
            try:
                _native.wait_until(self._in_flight[0])
                self._in_flight.popleft()
            except IndexError:
                # Another thread took the last one.
                return

    def end_call(self) -> None:
        self._in_flight.append(_native.submitted())
        for optimizer in self.optimizers:
            optimizer._has_stepped = True
        for scheduler in self.schedulers:
            scheduler.step()
