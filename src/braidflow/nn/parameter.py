"""Tensors that a module registers when they are assigned to one of its attributes."""

from __future__ import annotations

from typing import Any

from braidflow.ops.creation import empty
from braidflow.tensor import Tensor

__all__ = ["Buffer", "Parameter"]


class Parameter(Tensor):
    """A trainable leaf on the memory of `data`. Ops on it return plain tensors."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        return Tensor._make_subclass(cls, _checked("Parameter", data), requires_grad)

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """The arguments were for `__new__`, and must not reach the tensor's constructor."""

    def __repr__(self) -> str:
        return "Parameter containing:\n" + super().__repr__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        return type(self)(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Parameter, (self.detach(), self.requires_grad), vars(self) or None


class _BufferType(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and getattr(instance, "_is_buffer", False)


class Buffer(Tensor, metaclass=_BufferType):
    """Marks `data` as state that is not trained. The result is a plain tensor on the same memory."""

    persistent: bool

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Any:
        data = _checked("Buffer", data)
        result = data.detach().requires_grad_(data.requires_grad)
        vars(result).update(_is_buffer=True, persistent=persistent)
        return result


def _checked(name: str, data: Any) -> Tensor:
    if data is None:
        return empty(0)
    if not isinstance(data, Tensor):
        raise TypeError(f"{name}: data must be a tensor, not {type(data).__name__}; convert it with braidflow.tensor()")
    return data


def empty_parameter(*shape: int, device: Any, dtype: Any, wanted: bool = True) -> Any:
    """A parameter for `reset_parameters` to fill, or None for one that the layer was told to go without."""
    return Parameter(empty(shape, device=device, dtype=dtype)) if wanted else None
