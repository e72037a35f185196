"""Turns the recording of ranges on and off."""

from __future__ import annotations

import contextlib
import enum
import os
from collections.abc import Callable, Iterable

from braidflow.profiler.chrome_trace import write_trace
from braidflow.profiler.summary import Averages, summarize
from braidflow.runtime import ranges


class ProfilerActivity(enum.Enum):
    CPU = enum.auto()
    CUDA = enum.auto()


class Action(enum.Enum):
    NONE = enum.auto()
    RECORD = enum.auto()
    RECORD_AND_SAVE = enum.auto()


def schedule(*, wait: int, warmup: int, active: int, repeat: int = 0, skip_first: int = 0) -> Callable[[int], Action]:
    """Cycles of `wait` + `warmup` steps that are not recorded and `active` ones that are; `repeat=0` never ends."""
    if min(wait, warmup, repeat, skip_first) < 0 or active < 1:
        raise ValueError(f"schedule: active must be positive and the rest not negative: {wait, warmup, active, repeat}")

    def action(step: int) -> Action:
        cycle, place = divmod(step - skip_first, wait + warmup + active)
        if cycle < 0 or 0 < repeat <= cycle or place < wait + warmup:
            return Action.NONE
        return Action.RECORD_AND_SAVE if place == wait + warmup + active - 1 else Action.RECORD

    return action


class record_function(contextlib.ContextDecorator):
    """A named range on the calling thread. The ops submitted inside count toward it, whenever they run."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> record_function:
        ranges.range_push(self.name)
        return self

    def __exit__(self, *exception: object) -> None:
        ranges.range_pop()


class profile:
    """Records the work submitted inside a `with` block, and waits for it at the end.

    Every device, and shapes, operation counts, bytes and the submitting line, are always recorded, so the arguments
    that ask for them change nothing. `profile_memory` is not supported: see `flow.memory`.
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], Action] | None = None,
        on_trace_ready: Callable[[profile], object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
    ) -> None:
        if activities is not None and not set() < (chosen := set(activities)) <= set(ProfilerActivity):
            raise RuntimeError(
                f"profile: activities are one or both of ProfilerActivity.CPU and CUDA, but got {chosen}"
            )
        if profile_memory:
            raise NotImplementedError("profile: profile_memory is not supported; use flow.memory.peak() and summary()")
        self._action = schedule or (lambda step: Action.RECORD)
        self._on_trace_ready = on_trace_ready
        self._recording: contextlib.ExitStack | None = None
        self.step_num = 0
        self.ranges: list[ranges.Range] = []

    def start(self) -> None:
        if self._recording is None and self._action(self.step_num) is not Action.NONE:
            recording = contextlib.ExitStack()
            self.ranges = recording.enter_context(ranges.recording())
            self._recording = recording

    def stop(self) -> None:
        recording, self._recording = self._recording, None
        if recording is not None:
            recording.close()
            if self._on_trace_ready is not None:
                self._on_trace_ready(self)

    def step(self) -> None:
        """Tells the schedule that a training step has ended."""
        if self._action(self.step_num) is Action.RECORD_AND_SAVE:
            self.stop()
        self.step_num += 1
        self.start()

    def __enter__(self) -> profile:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def events(self) -> list[ranges.Range]:
        if self._recording is not None:
            raise RuntimeError("the profiler is still recording; read its results after the `with` block")
        return self.ranges

    def key_averages(self, group_by_input_shape: bool = False, group_by_stack_n: int = 0) -> Averages:
        """One row for each name; also for each set of input shapes, or each submitting line, if asked."""
        return summarize(self.events(), group_by_input_shape, group_by_stack_n > 0)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """A file for ui.perfetto.dev or chrome://tracing."""
        write_trace(self.events(), path)
