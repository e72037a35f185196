"""The names that PyTorch's pickles use for tensors and their parts, and what each means here."""

from __future__ import annotations

import reprlib
from typing import Any

from braidflow.core import devices, dtypes
from braidflow.core.shapes import Size
from braidflow.nn import Parameter
from braidflow.ops.creation import empty_strided
from braidflow.ops.pickling import rebuild_sparse
from braidflow.ops.sparsity import layout
from braidflow.ops.storages import STORAGE_TYPES, UntypedStorage, is_storage
from braidflow.serialization.files import FormatError
from braidflow.tensor import Tensor


def shown(value: Any) -> str:
    """For a message. Printing a container or a tensor from a file could take any time."""
    if isinstance(value, str | layout):
        return reprlib.repr(value)
    return value.__qualname__ if callable(value) and hasattr(value, "__qualname__") else f"a {type(value).__name__}"


def _check_options(dtype: Any, requires_grad: Any) -> None:
    if not isinstance(dtype, dtypes.dtype | None) or not isinstance(requires_grad, int | None):
        raise FormatError(f"a tensor has {shown(dtype)} as its dtype, and {shown(requires_grad)} as requires_grad")


def _check_integers(*groups: Any) -> None:
    if not all(isinstance(group, tuple) and all(type(each) is int for each in group) for group in groups):
        raise FormatError("a tensor's offset, shape and strides are not all integers")


def tensor_of_dtype(
    storage: Any, offset: int, size: Any, stride: Any, requires_grad: bool, hooks: Any, dtype: Any, flags: Any = None
) -> Tensor:
    _check_integers((offset,), size, stride)
    _check_options(dtype, requires_grad)
    if not is_storage(storage):
        raise FormatError(f"a tensor has a {type(storage).__name__} in place of its storage")
    if flags:
        raise FormatError("a tensor is a lazily negated or conjugated view; call resolve_neg() before saving it")
    try:
        return storage.untyped()._view(dtype or storage.dtype, offset, size, stride).requires_grad_(requires_grad)
    except (RuntimeError, TypeError) as error:
        raise FormatError(f"a tensor is impossible: {error}") from error


def tensor(
    storage: Any, offset: int, size: Any, stride: Any, requires_grad: bool = False, hooks: Any = None, flags: Any = None
) -> Tensor:
    return tensor_of_dtype(storage, offset, size, stride, requires_grad, hooks, None, flags)


def early_tensor(storage: Any, offset: int, size: Any, stride: Any) -> Tensor:
    return tensor(storage, offset, size, stride)


def meta_tensor(dtype: dtypes.dtype, size: Any, stride: Any, requires_grad: bool) -> Tensor:
    _check_integers(size, stride)
    _check_options(dtype, requires_grad)
    return empty_strided(size, stride, dtype=dtype, device=devices.META, requires_grad=requires_grad)


def layout_named(name: str) -> layout:
    if name not in [f"torch.{each.name}" for each in layout]:
        raise FormatError(f"the layout {shown(name)} is not supported; call to_dense() on sparse tensors before saving")
    return layout[name.removeprefix("torch.")]


def sparse_tensor(kind: Any, data: Any) -> Tensor:
    if kind is not layout.sparse_coo:
        raise FormatError(f"a sparse tensor has the layout {shown(kind)}; call to_dense() on it before saving")
    if type(data) is not tuple or len(data) < 3:
        raise FormatError("a sparse tensor is not described by its indices, values and size")
    indices, values, size = data[:3]
    _check_integers(size)
    if not all(type(each) is Tensor and not (each.is_sparse or each.requires_grad) for each in (indices, values)):
        raise FormatError("a sparse tensor's indices and values are not plain tensors")
    if indices.dtype is not dtypes.int64:
        raise FormatError(f"a sparse tensor's indices are {indices.dtype}, and not int64")
    try:
        return rebuild_sparse(*data)
    except (RuntimeError, TypeError) as error:
        raise FormatError(f"a sparse tensor cannot be loaded: {error}; call to_dense() on it before saving") from error


def _with_state(result: Any, state: Any) -> Any:
    if state and hasattr(result, "__setstate__"):
        result.__setstate__(state)
    elif state:
        if not isinstance(state, dict) or any(hasattr(Tensor, name) for name in state):
            raise FormatError("a tensor's saved attributes would replace parts of the tensor itself")
        vars(result).update(state)
    return result


def parameter(data: Tensor, requires_grad: bool, hooks: Any) -> Tensor:
    if not isinstance(data, Tensor):
        raise FormatError(f"a parameter has {shown(data)} in place of its tensor")
    _check_options(None, requires_grad)
    return Parameter(data, requires_grad)


def parameter_with_state(data: Tensor, requires_grad: bool, hooks: Any, state: Any) -> Tensor:
    return _with_state(parameter(data, requires_grad, hooks), state)


def tensor_of_class(rebuild: Any, cls: Any, arguments: tuple[Any, ...], state: Any) -> Tensor:
    if rebuild not in (tensor, tensor_of_dtype, meta_tensor, sparse_tensor) or not issubclass(cls, Tensor):
        raise FormatError(f"a tensor cannot be made by {shown(rebuild)} as {shown(cls)}")
    plain = rebuild(*arguments)
    return _with_state(Tensor._make_subclass(cls, plain, plain.requires_grad), state)


# What a pickle may call, beside Python's own containers.
CONSTRUCTORS: dict[str, Any] = {
    "torch._utils._rebuild_tensor": early_tensor,
    "torch._utils._rebuild_tensor_v2": tensor,
    "torch._utils._rebuild_tensor_v3": tensor_of_dtype,
    "torch._utils._rebuild_meta_tensor_no_storage": meta_tensor,
    "torch._utils._rebuild_parameter": parameter,
    "torch._utils._rebuild_parameter_with_state": parameter_with_state,
    "torch._tensor._rebuild_from_type_v2": tensor_of_class,
    "torch._utils._rebuild_sparse_tensor": sparse_tensor,
    "torch.serialization._get_layout": layout_named,
    "torch.Size": Size,
    "torch.device": devices.device,
}
# Those, and what it may only mention.
MEANINGS: dict[str, Any] = {
    **CONSTRUCTORS,
    "torch.Tensor": Tensor,
    "torch.nn.parameter.Parameter": Parameter,
    "torch.storage.UntypedStorage": UntypedStorage,
    # Of two names with one meaning, `save` writes the later.
    **{f"torch.cuda.{cls.__name__}": cls for cls in STORAGE_TYPES.values()},
    **{f"torch.{cls.__name__}": cls for cls in STORAGE_TYPES.values()},
    **{f"torch.{name}": dtype for name, dtype in dtypes.BY_NAME.items()},
}
