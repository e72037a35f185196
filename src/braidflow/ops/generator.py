"""The state behind random ops: a seed, and a count of the ops that have drawn from it."""

from __future__ import annotations

import operator
import os
import threading
from typing import Any

import numpy as np

from braidflow.backends import drivers
from braidflow.core import devices, dtypes, world
from braidflow.ops.registration import export, public
from braidflow.runtime import communicator
from braidflow.tensor import Tensor, memory
from braidflow.tensor.state import state

_FIRST_SEED = 67280421310721
_STATE = np.dtype("<u8")

_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def as_int64(value: int) -> int:
    """The same lower 64 bits, in the range that an op's number input takes."""
    return (value + 2**63) % 2**64 - 2**63


def _refuse_in_trace(action: str) -> None:
    if state.tracer is not None:
        state.tracer.refuse(f"{action} a random generator's state", "do that outside it")


class Generator:
    """A stream of random numbers. It repeats for a seed on any thread count, but is not PyTorch's stream."""

    def __init__(self, device: Any = "cpu") -> None:
        self.device = devices.resolve(device)
        drivers.require(self.device)
        self._state = (_FIRST_SEED, 0)

    def manual_seed(self, seed: int) -> Generator:
        _refuse_in_trace("sets")
        if isinstance(seed, bool) or not hasattr(seed, "__index__"):
            raise RuntimeError(f"manual_seed expected an integer, but got {type(seed).__name__}")
        seed = operator.index(seed)
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"manual_seed: the seed {seed} does not fit in 64 bits")
        with _lock:
            self._state = (seed % 2**64, 0)
        return self

    def seed(self) -> int:
        """Seeds from the operating system's entropy, and returns the seed."""
        return self.manual_seed(int.from_bytes(os.urandom(8), "little")).initial_seed()

    def initial_seed(self) -> int:
        return self._state[0]

    def get_state(self) -> Tensor:
        _refuse_in_trace("reads")
        return memory.from_array(np.array(self._state, _STATE).view(np.uint8))

    def set_state(self, new_state: Tensor) -> Generator:
        _refuse_in_trace("sets")
        if not isinstance(new_state, Tensor) or new_state.dtype is not dtypes.uint8:
            raise TypeError("set_state: the RNG state must be a uint8 tensor, as get_state() returns")
        if new_state.numel() != 2 * _STATE.itemsize:
            raise RuntimeError(
                f"set_state: expected an RNG state of {2 * _STATE.itemsize} bytes, but got {new_state.numel()}; "
                "a state saved by PyTorch cannot be used, so call manual_seed() instead"
            )
        seed, counter = np.frombuffer(memory.array_view(new_state).tobytes(), _STATE).tolist()
        with _lock:
            self._state = (seed, counter)
        return self

    def clone_state(self) -> Generator:
        return Generator(self.device).set_state(self.get_state())


default_generator = Generator()
default_generator.seed()
export("Generator", Generator)
export("default_generator", default_generator)


def next_key(generator: Generator | None, device: devices.device) -> tuple[int, int]:
    """The seed and counter for one random op. An op on the meta device draws nothing."""
    if generator is None:
        generator = default_generator
    elif not isinstance(generator, Generator):
        raise TypeError(f"generator must be a braidflow.Generator or None, not {type(generator).__name__}")
    if state.tracer is not None and device is not devices.META:
        return state.tracer.random_key(generator)
    seed, counter = advance(generator, int(device.type != "meta"))
    place = getattr(device, "placement", None)
    if place is not None and place.type != "meta" and place.coordinates(world.rank()) is not None:
        # Ranks may be seeded apart, but a global tensor has one value.
        seed, counter = communicator.announce("a random op", place.flat, (seed, counter))
    return as_int64(seed), as_int64(counter)


def advance(generator: Generator, count: int) -> tuple[int, int]:
    """Takes the counters of `count` ops, and returns the seed and the first of them."""
    with _lock:
        seed, counter = generator._state
        generator._state = (seed, (counter + count) % 2**64)
    return seed, counter


@public(method=False)
def manual_seed(seed: int) -> Generator:
    return default_generator.manual_seed(int(seed))


@public(method=False)
def seed() -> int:
    return default_generator.seed()


@public(method=False)
def initial_seed() -> int:
    return default_generator.initial_seed()


@public(method=False)
def get_rng_state() -> Tensor:
    return default_generator.get_state()


@public(method=False)
def set_rng_state(new_state: Tensor) -> None:
    default_generator.set_state(new_state)
