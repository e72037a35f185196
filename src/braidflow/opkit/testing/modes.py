"""The places where a kernel can run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from braidflow.backends.drivers import BACKENDS, driver_of
from braidflow.core import devices
from braidflow.kernel.blocks import Hardware
from braidflow.kernel.blocks.program import definition_line
from braidflow.opkit.simulation import simulate
from braidflow.opkit.testing import native
from braidflow.opkit.testing.cases import Arrays, Case, named
from braidflow.opkit.testing.problems import Problem, quoted


class Run(NamedTuple):
    outputs: Arrays
    notes: Sequence[str] = ()
    # With any of these the case fails, and its outputs mean nothing.
    findings: Sequence[str] = ()


class Mode(NamedTuple):
    summary: str
    run: Callable[[Case, Hardware], Run]
    # Whether it heeds the stated cores, buffer and lanes.
    takes_hardware: bool = False


def _simulated(case: Case, hardware: Hardware) -> Run:
    operator, declared = case.operator, case.operator.signature.outputs
    result, report = simulate(operator, hardware, **case.tensors())
    moved = [read + written for read, written in zip(report.read, report.written)]
    notes = [
        f"read {sum(report.read):,} bytes, wrote {sum(report.written):,}; local buffer {report.buffer_bytes:,} of "
        f"{hardware.buffer_bytes:,} bytes ({report.buffer_bytes / hardware.buffer_bytes:.0%})",
        f"blocks {report.tiling.blocks}; balance {report.balance:.0%}, with {min(moved):,} to {max(moved):,} bytes "
        "a core",
    ]
    # The op's own checks carry no line.
    start = f"{definition_line(operator.phases[0])}: a check in this kernel failed: "
    findings = [quoted(f"{kind}: {start if kind == 'check' else ''}{message}") for kind, message in report.findings]
    return Run(named(declared, [result] if len(declared) == 1 else result), notes, findings)


def _on_device(name: str, case: Case, hardware: Hardware) -> Run:
    place = devices.resolve(name)
    try:
        driver_of(place)
    except RuntimeError as error:
        raise Problem(str(error)) from None
    return Run(native.run(case, place))


MODES = {
    "cpu": Mode("this processor", lambda case, hardware: Run(native.run(case))),
    "sim": Mode("the simulator, which watches every access", _simulated, takes_hardware=True),
} | {
    name: Mode(f"the first {backend.title} device", functools.partial(_on_device, name))
    for name, backend in BACKENDS.items()
}
