"""The types of accelerator, and their drivers. No driver is imported before a tensor is put on its device."""

from __future__ import annotations

import abc
import importlib
import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from braidflow.core import dtypes
from braidflow.core.devices import device
from braidflow.core.placement import device_counters

if TYPE_CHECKING:
    from braidflow.backends.gpu.driver import Driver

BACKENDS: dict[str, Backend] = {}


class Backend(abc.ABC):
    """A type of accelerator. Its folder makes one when it is imported, and has its `Driver` as `context.Context`."""

    # What messages call it, and what `braidflow doctor` should add about it.
    title: str
    caveat: str | None = None
    # DLPack's number for its devices; by default the one for extensions.
    dlpack_type = 12
    # Whether its drivers have `pinned_array`.
    pins_memory = False

    def __init__(self, name: str) -> None:
        self.name = name
        # Each device has one for the whole process, made when it is first used.
        self.contexts: dict[device, Any] = {}
        self._loaded_by: int | None = None
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)
        BACKENDS[name], device_counters[name] = self, self.device_count

    @abc.abstractmethod
    def find(self) -> Sequence[Any]:
        """For each device, what its `Context` is given. With none, a RuntimeError says what is missing."""

    @abc.abstractmethod
    def describe(self, hardware: Any) -> str:
        """One of those, in a line."""

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def check_process(self) -> None:
        if self._loaded_by not in (None, os.getpid()):
            raise RuntimeError(
                f"{self.title} was in use before this process was forked; start it with the 'spawn' method instead"
            )

    def devices(self) -> Sequence[Any]:
        """It raises if there are none."""
        self.check_process()
        with self._lock:
            # Noted first, since another thread may fork while the library is half loaded.
            earlier, self._loaded_by = self._loaded_by, os.getpid()
            try:
                return self.find()
            except RuntimeError:
                self._loaded_by = earlier
                raise

    def device_count(self) -> int:
        """It raises if there are none."""
        return len(self.devices())

    def is_available(self) -> bool:
        try:
            return self.device_count() > 0
        except RuntimeError:
            return False

    def hardware(self, place: device) -> Any:
        found = self.devices()
        if (place.index or 0) >= len(found):
            names = "; ".join(f"{self.name}:{index} is {self.describe(each)}" for index, each in enumerate(found))
            raise RuntimeError(f"there is no device {place}: {names}")
        return found[place.index or 0]

    def driver(self, place: device) -> Driver:
        self.check_process()
        if place not in self.contexts:
            with self._lock:
                if place not in self.contexts:
                    found = self.hardware(place)
                    module = importlib.import_module(f"braidflow.backends.{self.name}.context")
                    self.contexts[place] = module.Context(place, found)
        return self.contexts[place]


def driver_of(place: device) -> Driver:
    return BACKENDS[place.type].driver(place)


def require(place: device) -> None:
    """Raises now, and says what is missing, if this is an accelerator that is not there."""
    if place.is_accelerator:
        driver_of(place)


def widest_float(place: device) -> dtypes.dtype:
    """For an op's own working tensors."""
    return dtypes.float32 if place.is_accelerator and not driver_of(place).target.has_float64 else dtypes.float64
