"""From a kernel's Python function to machine code. llvmlite is imported on first use, to keep start-up short."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

from braidflow.kernel import disk_cache
from braidflow.kernel.builder import Builder
from braidflow.kernel.ir import Function
from braidflow.kernel.targets import llvm as lowering
from braidflow.kernel.targets.c import SourceKernel
from braidflow.kernel.targets.processor import Target, current_target

# LLVM's global state is not thread-safe, and a child forked in mid-compile would inherit it half changed.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

# Loaded code is never freed: queued instructions may point into it.
_addresses: dict[str, int] = {}


def _new_machine(target: Target) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, target.features, opt=2, jit=True)


_machine = functools.cache(_new_machine)


@functools.cache
def _engine(target: Target) -> Any:
    """One engine holds every kernel: an engine each would cost far more memory than the code does."""
    import llvmlite.binding as llvm

    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(target))


class Kernel:
    """A built kernel. `address` compiles it, or reads it from the disk cache."""

    def __init__(self, function: Function, target: Target) -> None:
        import llvmlite.binding as llvm

        self.parameters, self.target, self.checks_data = function.parameters, target, function.checks_data
        self.failures = [each[:2] for each in function.failures]
        text = lowering.lower(function)
        identity = repr((text, target.triple, target.cpu, target.features, llvm.llvm_version_info))
        self.symbol = f"{function.name}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
        self.text = text.replace(lowering.SYMBOL, self.symbol)

    def word_of(self, name: str) -> int:
        """Where an argument starts among the kernel's words, or -1."""
        starts = itertools.accumulate((1 if count is None else count for *_, count in self.parameters), initial=0)
        return next((start for (own, *_), start in zip(self.parameters, starts) if own == name), -1)

    def _optimized(self) -> Any:
        import llvmlite.binding as llvm

        machine = _machine(self.target)
        module = llvm.parse_assembly(self.text)
        module.triple, module.data_layout = self.target.triple, str(machine.target_data)
        module.verify()
        # Kernels arrive vectorised and unrolled, so a few clean-up passes do all that the full pipeline would.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return module

    def assembly(self) -> str:
        with _lock:
            return _machine(self.target).emit_assembly(self._optimized())

    def object_code(self) -> bytes:
        code = disk_cache.read(self.symbol)
        if code is None:
            with _lock:
                code = _machine(self.target).emit_object(self._optimized())
            disk_cache.write(self.symbol, code)
        return code

    @property
    def address(self) -> int:
        import llvmlite.binding as llvm

        with _lock:
            if self.symbol not in _addresses:
                engine = _engine(self.target)
                engine.add_object_file(llvm.ObjectFileRef.from_data(self.object_code()))
                engine.finalize_object()
                _addresses[self.symbol] = engine.get_function_address(self.symbol)
            return _addresses[self.symbol]


def _for_target(function: Function, target: Target) -> Any:
    return (Kernel if target.dialect is None else SourceKernel)(function, target)


# For IR that is cached elsewhere.
kernel_of = functools.lru_cache(maxsize=512)(_for_target)


def kernel(function: Callable[..., None]) -> Callable[..., Kernel]:
    """Turns `function(builder, *constants)` into `function(*constants)`, which gives the kernel for those constants."""

    @functools.lru_cache(maxsize=512)
    def build(target: Target, *constants: Hashable) -> Kernel:
        builder = Builder(function.__name__.lstrip("_"), target)
        function(builder, *constants)
        return _for_target(builder.function, target)

    @functools.wraps(function)
    def specialize(*constants: Hashable) -> Kernel:
        return build(current_target(), *constants)

    return specialize
