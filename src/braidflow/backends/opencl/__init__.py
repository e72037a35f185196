"""The OpenCL back end. pyopencl is not imported before a device is asked for."""

from __future__ import annotations

import contextlib
from typing import Any

from braidflow.backends.drivers import Backend
from braidflow.backends.opencl import caches
from braidflow.core import settings
from braidflow.runtime.memory import human


class OpenCL(Backend):
    title, dlpack_type = "OpenCL", 4

    def find(self) -> list[Any]:
        """Those of every platform, GPUs first."""
        if settings.OPENCL.get() is False:
            raise RuntimeError(f"OpenCL is turned off by {settings.OPENCL.name}; unset it, or use the CPU")
        caches.prepare()
        try:
            import pyopencl as cl
        except ImportError as error:
            raise RuntimeError(f"OpenCL needs pyopencl ({error}): pip install 'braidflow[opencl]'") from None
        found = []
        # No platform at all is an error to OpenCL. One broken driver must not hide the others.
        with contextlib.suppress(cl.Error):
            for platform in cl.get_platforms():
                with contextlib.suppress(cl.Error):
                    found += platform.get_devices()
        if not found:
            raise RuntimeError("no OpenCL driver was found; install your GPU's, or PoCL (apt install pocl-opencl-icd)")
        return sorted(found, key=lambda each: not each.type & cl.device_type.GPU)

    def describe(self, hardware: Any) -> str:
        sizes = f"{hardware.max_compute_units} compute units, {human(hardware.global_mem_size)}"
        doubles = "with" if hardware.double_fp_config else "without"
        return f"{hardware.name} ({hardware.platform.name} {hardware.driver_version}), {sizes}, {doubles} float64"


backend = OpenCL("opencl")
contexts, check_process = backend.contexts, backend.check_process
devices, hardware, driver = backend.devices, backend.hardware, backend.driver
