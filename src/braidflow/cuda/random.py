"""One generator serves the CPU and every GPU, so these set and read the same state as `braidflow.manual_seed`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from braidflow.backends.cuda import presence
from braidflow.ops.generator import default_generator
from braidflow.tensor import Tensor

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


def manual_seed(seed: int) -> None:
    """Without a GPU it does nothing, as in PyTorch."""
    if presence.is_available():
        default_generator.manual_seed(int(seed))


def seed() -> None:
    if presence.is_available():
        default_generator.seed()


manual_seed_all, seed_all = manual_seed, seed


def initial_seed() -> int:
    presence.context_of()
    return default_generator.initial_seed()


def get_rng_state(device: Any = "cuda") -> Tensor:
    presence.context_of(device)
    return default_generator.get_state()


def set_rng_state(new_state: Tensor, device: Any = "cuda") -> None:
    presence.context_of(device)
    default_generator.set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [default_generator.get_state() for _ in range(presence.gpu_count())]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for each in new_states:
        set_rng_state(each)
