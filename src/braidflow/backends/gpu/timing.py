"""The profiler's ranges on an accelerator. Marks are queued around each op, and read only when the profile ends."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from braidflow.runtime import ranges, sites
from braidflow.runtime.ranges import Kind, Range

if TYPE_CHECKING:
    from braidflow.backends.gpu.driver import Driver

# Above any thread's number.
_FIRST_TRACK = 1 << 23


class Part(NamedTuple):
    """An eager op, or one of a graph's. Only the latter has a site."""

    name: str
    site: tuple[int, int] | None
    steps: range
    # See `Program.summary`.
    summary: Sequence[Any]


class Timeline:
    """What one device ran during one profile."""

    def __init__(self, driver: Driver, track: int) -> None:
        self._driver, self._track = driver, track
        self._spans: list[tuple[Part, tuple[int, int], Callable[[], int], Any, Any]] = []
        self._queueings: list[Range] = []

    def add(self, part: Part, site: tuple[int, int], sequence: Callable[[], int], start: Any) -> None:
        """The part lasts from the mark `start` until what is queued now has run. It may be numbered later."""
        self._spans.append((part, part.site or site, sequence, start, self._driver.mark()))

    @contextlib.contextmanager
    def queueing(self, part: Part, site: tuple[int, int]) -> Iterator[None]:
        """For a part that this thread queues itself."""
        sequence, began, start = next(ranges.sequences), time.monotonic_ns(), self._driver.mark()
        try:
            yield
        finally:
            self.add(part, site, lambda: sequence, start)
            thread = threading.current_thread().name, threading.get_native_id()
            times, line = (began, time.monotonic_ns()), sites.resolve(part.site or site)
            self._queueings.append(Range(part.name, *thread, *times, Kind.RUN, sequence, line, *part.summary))

    def __iter__(self) -> Iterator[Range]:
        """The device's clock is set against the host's by one last mark, which is waited for."""
        driver, spans = self._driver, list(self._spans)
        last = driver.mark()
        driver.seconds_between(last, last)
        now = time.monotonic_ns()
        yield from self._queueings
        for part, site, sequence, start, end in spans:
            began = now - round(driver.seconds_between(start, last) * 1e9)
            times = began, began + round(driver.seconds_between(start, end) * 1e9)
            track = str(driver.device), self._track
            yield Range(part.name, *track, *times, Kind.DEVICE, sequence(), sites.resolve(site), *part.summary)


def timeline_of(driver: Driver) -> Timeline | None:
    """None unless the profiler is on."""
    if (timelines := ranges.timelines) is None:
        return None
    return timelines.get(driver) or timelines.setdefault(driver, Timeline(driver, _FIRST_TRACK + len(timelines)))
