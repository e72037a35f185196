"""Where the time goes: a table by op, and a trace with a row for each thread and accelerator."""

from braidflow.profiler.recording import ProfilerActivity, profile, record_function, schedule
from braidflow.runtime import tracebacks
from braidflow.runtime.ranges import range_pop, range_push

__all__ = ["ProfilerActivity", "profile", "range_pop", "range_push", "record_function", "schedule"]

tracebacks.guard(globals())
