"""What third-party libraries need beyond PyTorch's public API."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from braidflow.core.refusals import refusal
from braidflow.version import __version__

# Libraries choose their code paths by the version of the PyTorch that they find.
TORCH_VERSION = f"2.13.0+braidflow.{__version__}"


def _explain_compiled_ops(module: Any) -> None:
    """torchvision would advise reinstalling it."""
    module._assert_has_ops = refusal(
        "Calling torchvision's compiled ops (nms, roi_align, deform_conv2d and the like)",
        "they are built for PyTorch's C++ library, and are out of braidflow's scope.",
    )


def _explain_compiled_codecs(module: Any) -> None:
    module._assert_has_image_ops = refusal(
        "Calling torchvision's compiled image codecs",
        "they are out of braidflow's scope. Use PIL.Image.open, and then torchvision's pil_to_tensor.",
    )


def _keep_tv_tensor_types(module: Any) -> None:
    """Ops never call `__torch_function__`. Its result is a plain tensor like theirs, but for a few methods."""

    def keeping_type(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
            result = method(self, *arguments, **keywords)
            # As a step of another op, such as `float`, it keeps no type: PyTorch would not see that call.
            if sys._getframe(1).f_globals.get("__name__", "").startswith("braidflow."):
                return result
            return self._wrap_output(result, (self, *arguments), keywords)

        return call

    for method in module._FORCE_TORCHFUNCTION_SUBCLASS:
        setattr(module.TVTensor, method.__name__, keeping_type(method))


def _refuse_tv_tensor_results(module: Any) -> None:
    original = module.set_return_type

    def set_return_type(return_type: str) -> Any:
        if return_type.lower() == "tvtensor":
            refusal("set_return_type('TVTensor')", "ops return plain tensors. Use tv_tensors.wrap on the result.")()
        return original(return_type)

    module.set_return_type = set_return_type


def _without_hub_kernels(module: Any) -> None:
    """transformers would download kernels that are compiled for PyTorch. It has plain code for each of them."""
    module._kernels_enabled = lambda: False


# By a library module's full name: a function that gets the module just after its code has run.
AFTER_IMPORT: dict[str, Callable[[ModuleType], None]] = {
    "transformers.integrations.hub_kernels": _without_hub_kernels,
    "torchvision.extension": _explain_compiled_ops,
    "torchvision.io.image": _explain_compiled_codecs,
    "torchvision.tv_tensors._torch_function_helpers": _refuse_tv_tensor_results,
    "torchvision.tv_tensors._tv_tensor": _keep_tv_tensor_types,
}
