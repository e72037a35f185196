"""The Python face of the native runtime: threads, memory, errors, host instructions and profiler ranges."""

from braidflow.runtime import communicator, faults, host, memory, threads
