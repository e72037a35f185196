"""A weight as a length `<name>_g` and a direction `<name>_v`, joined by a hook before each call."""

from __future__ import annotations

from typing import Any

from braidflow.nn.parameter import Parameter, is_lazy
from braidflow.tensor import Tensor


def norm_except(weight: Tensor, dim: int) -> Tensor:
    """As in PyTorch, a `dim` of -1 means the norm of the whole."""
    if dim == -1:
        return weight.norm()
    others = [each for each in range(weight.ndim) if each != range(weight.ndim)[dim]]
    return weight.norm(2, others, True) if others else weight.abs()


def with_length(length: Tensor, direction: Tensor, dim: int) -> Tensor:
    return direction * (length / norm_except(direction, dim))


def hooks_on(module: Any, kind: type, name: str) -> list[int]:
    return [key for key, hook in module._forward_pre_hooks.items() if isinstance(hook, kind) and hook.name == name]  # type: ignore[attr-defined]


def checked_weight(module: Any, kind: type, name: str) -> Tensor:
    if hooks_on(module, kind, name):
        raise RuntimeError(f"Cannot register two {kind.__name__} hooks on the same parameter {name!r}")
    if is_lazy(weight := getattr(module, name)):
        raise ValueError(f"{kind.__name__}: {name!r} is not initialized yet; call the module's forward first")
    return weight


def taken_hook(module: Any, kind: type, name: str) -> Any:
    if not (keys := hooks_on(module, kind, name)):
        raise ValueError(f"{kind.__name__} of {name!r} not found in {type(module).__name__}")
    # A module with any entry here takes the slower call, through its hooks.
    module._hook_options.pop(keys[0], None)
    return module._forward_pre_hooks.pop(keys[0])


class WeightNorm:
    def __init__(self, name: str, dim: int | None) -> None:
        self.name, self.dim = name, -1 if dim is None else dim

    def compute_weight(self, module: Any) -> Tensor:
        return with_length(getattr(module, f"{self.name}_g"), getattr(module, f"{self.name}_v"), self.dim)

    def __call__(self, module: Any, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module))


def weight_norm(module: Any, name: str = "weight", dim: int | None = 0) -> Any:
    weight, hook = checked_weight(module, WeightNorm, name).detach(), WeightNorm(name, dim)
    length = norm_except(weight, hook.dim)
    delattr(module, name)
    module.register_parameter(f"{name}_g", Parameter(length))
    module.register_parameter(f"{name}_v", Parameter(weight))
    hook(module, ())
    module.register_forward_pre_hook(hook)
    return module


def remove_weight_norm(module: Any, name: str = "weight") -> Any:
    weight = taken_hook(module, WeightNorm, name).compute_weight(module)
    for suffix in ("", "_g", "_v"):
        delattr(module, name + suffix)
    module.register_parameter(name, Parameter(weight.detach()))
    return module
