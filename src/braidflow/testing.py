"""Assertions for users' tests."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from braidflow.core import devices, dtypes
from braidflow.ops.exchange import as_tensor
from braidflow.runtime import tracebacks
from braidflow.tensor import Tensor, memory

# (relative, absolute). Other types must be equal.
_TOLERANCES = {
    dtypes.float16: (1e-3, 1e-5),
    dtypes.bfloat16: (1.6e-2, 1e-5),
    dtypes.float32: (1.3e-6, 1e-5),
    dtypes.float64: (1e-7, 1e-7),
    dtypes.complex64: (1.3e-6, 1e-5),
    dtypes.complex128: (1e-7, 1e-7),
}


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _pairs(actual: Any, expected: Any, path: str) -> Iterator[tuple[Any, Any, str]]:
    """The leaves of two nests of sequences and mappings, with the way to them."""
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        if actual.keys() != expected.keys():
            raise AssertionError(f"The keys{path and ' of ' + path} differ: {list(actual)} != {list(expected)}.")
        keys = list(expected)
    elif _is_list(actual) and _is_list(expected):
        if len(actual) != len(expected):
            raise AssertionError(f"The lengths{path and ' of ' + path} differ: {len(actual)} != {len(expected)}.")
        keys = list(range(len(expected)))
    else:
        if actual is not None or expected is not None:
            yield actual, expected, path
        return
    for key in keys:
        yield from _pairs(actual[key], expected[key], f"{path}[{key!r}]")


def _as_tensors(actual: Any, expected: Any, allow_subclasses: bool) -> list[Tensor]:
    pair = actual, expected
    if all(isinstance(each, numbers.Complex | np.bool_) for each in pair):
        return [as_tensor(np.asarray(each), device=devices.CPU) for each in pair]
    related = isinstance(actual, type(expected)) or isinstance(expected, type(actual))
    if isinstance(actual, Tensor | np.ndarray) and (related if allow_subclasses else type(actual) is type(expected)):
        return [each if isinstance(each, Tensor) else as_tensor(each, device=devices.CPU) for each in pair]
    raise TypeError(f"assert_close cannot compare a {type(actual).__name__} with a {type(expected).__name__}")


def _value_difference(actual: Tensor, expected: Tensor, rtol: float, atol: float, equal_nan: bool) -> str | None:
    ours, wanted = (np.array(memory.array_view(each)) for each in (actual, expected))
    element = np.complex128 if actual.is_complex() or expected.is_complex() else np.float64
    wide, wide_wanted = ours.astype(element), wanted.astype(element)
    if rtol or atol or actual.dtype.is_differentiable or expected.dtype.is_differentiable:
        wrong = ~np.isclose(wide, wide_wanted, rtol, atol, equal_nan)
    else:
        wrong = ours != wanted
    if not wrong.any():
        return None
    lines = [f"Tensors are not close: {wrong.sum()} of {wrong.size} elements differ."]
    with np.errstate(all="ignore"):
        gaps = np.abs(wide - wide_wanted)
        for kind, errors, limit in (("absolute", gaps, atol), ("relative", gaps / np.abs(wide_wanted), rtol)):
            index = tuple(map(int, np.unravel_index(np.where(wrong, errors, -1).argmax(), wrong.shape)))
            lines.append(f"The largest {kind} difference is {errors[index]} at {index}, where {limit} is allowed.")
    return "\n".join(lines)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Asserts `|actual - expected| <= atol + rtol * |expected|`, for tensors, arrays, numbers and nests of them.

    Without `rtol` and `atol`, the tolerances follow the dtype.
    """

    def difference(first: Any, second: Any) -> str | None:
        one, other = _as_tensors(first, second, allow_subclasses)
        if (rtol is None) != (atol is None):
            raise ValueError("assert_close: give both rtol and atol, or neither")
        checked = {
            "shapes": (True, one.shape, other.shape),
            "devices": (check_device, one.device, other.device),
            "dtypes": (check_dtype, one.dtype, other.dtype),
            "layouts": (check_layout, one.layout, other.layout),
            "strides": (check_stride and not (one.is_sparse or other.is_sparse), one.stride(), other.stride()),
        }
        for name, (wanted, own, others) in checked.items():
            if wanted and own != others:
                return f"The {name} differ: {own} != {others}."
        if one.is_meta or other.is_meta:
            return None
        relative, absolute = map(max, *(_TOLERANCES.get(each.dtype, (0.0, 0.0)) for each in (one, other)))
        if rtol is not None and atol is not None:
            relative, absolute = rtol, atol
        return _value_difference(one.to_dense(), other.to_dense(), relative, absolute, equal_nan)

    for first, second, path in _pairs(actual, expected, ""):
        if message := difference(first, second):
            message += path and f"\nThe failure is in item {path}."
            raise AssertionError(msg(message) if callable(msg) else msg or message)


tracebacks.guard(globals())
