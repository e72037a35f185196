"""The table of op samples. Each file in samples/ lists one family's rows as `SAMPLES`."""

import importlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

FLOATS = ("float32", "float64", "float16", "bfloat16")
NUMBERS = (*FLOATS, "int64", "uint8")
EVERY_TYPE = (*NUMBERS, "bool")


@dataclass(frozen=True)
class Input:
    """Random values in [low, high). Without a dtype of its own, it takes the one under test."""

    shape: tuple
    low: float = -3
    high: float = 3
    dtype: str | None = None
    differentiable: bool = True

    def values(self, dtype, random):
        if dtype == "bool":
            return np.asarray(random.random(self.shape) < 0.5)
        if dtype in FLOATS:
            return np.asarray(random.uniform(self.low, self.high, self.shape))
        low = int(np.ceil(max(self.low, 0) if dtype == "uint8" else self.low))
        return np.asarray(random.integers(low, max(int(np.ceil(self.high)), low + 1), self.shape))


@dataclass(frozen=True)
class Sample:
    name: str
    function: Callable
    inputs: tuple
    dtypes: tuple
    # How many times it is differentiated.
    order: int
    # False where PyTorch's strides are an accident of its kernel, or the shape depends on the data.
    strides: bool
    meta: bool
    # False where PyTorch's answer for NaN and infinities is unspecified, or where it crashes on empty inputs.
    special: bool
    empty: bool

    def random(self):
        return np.random.default_rng(zlib.crc32(self.name.encode()))

    def emptied(self):
        """The sample with each size zero in turn, in every input that has it."""
        for size in sorted({size for each in self.inputs for size in each.shape}):
            shapes = [tuple(0 if own == size else own for own in each.shape) for each in self.inputs]
            yield replace(self, inputs=tuple(replace(each, shape=shape) for each, shape in zip(self.inputs, shapes)))


def sample(name, function, *inputs, dtypes=FLOATS, order=2, strides=True, meta=True, special=True, empty=True):
    """`function(library, *tensors)` runs on both libraries. An input is an `Input` or just a shape.

    Where PyTorch raises, we must raise the same type, so rows with bad arguments belong in the table too.
    """
    inputs = tuple(each if isinstance(each, Input) else Input(each) for each in inputs)
    return Sample(name, function, inputs, tuple(dtypes), order, strides, meta, special, empty)


def family(name):
    return importlib.import_module(f"tests.ops.samples.{name}").SAMPLES


def families():
    return sorted(path.stem for path in Path(__file__).with_name("samples").glob("*.py"))
