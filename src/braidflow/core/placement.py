"""Where a global tensor lives: a mesh of ranks, and an SBP for each of its axes. Both records are interned."""

from __future__ import annotations

import builtins
import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from braidflow.core import sbp as kinds
from braidflow.core import world
from braidflow.core.devices import CPU, TYPES, alternatives, device, resolve

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
# By type of accelerator, what counts this machine's devices. The back ends lie above this layer, and fill it in.
device_counters: dict[str, Callable[[], int]] = {}


@functools.cache
def piece_device(type: str) -> device:
    """Where this process keeps its pieces of a placement's tensors. Those of type meta are planned as the CPU's."""
    if type in ("cpu", "meta"):
        return CPU
    return resolve(f"{type}:{world.local_rank() and world.local_rank() % max(1, device_counters[type]())}")


class placement:
    """A device type and the ranks that hold a tensor. Nested lists of ranks make a mesh with more axes."""

    __slots__ = ("type", "shape", "flat", "_mesh", "_coordinates", "__weakref__")
    type: str
    shape: tuple[int, ...]
    flat: tuple[int, ...]
    _mesh: np.ndarray
    _coordinates: dict[int, tuple[int, ...]]

    def __new__(cls, type: str, ranks: Any) -> Any:
        if type not in TYPES:
            raise RuntimeError(f"placement: the type must be {alternatives(TYPES)}, but got {type!r}")
        mesh = _checked_mesh(ranks)
        if mesh.max() >= world.size():
            raise ValueError(
                f"placement: there is no rank {mesh.max()} among {world.size()}; "
                f"start the program with `braidflow launch -n {mesh.max() + 1}`"
            )
        return _placement("meta" if world.is_imagined else type, mesh.shape, tuple(mesh.ravel().tolist()))

    @staticmethod
    def all(type: str) -> placement:
        return placement(type, range(world.size()))

    @property
    def ranks(self) -> np.ndarray:
        return self._mesh

    def of_type(self, type: str) -> placement:
        if type not in TYPES:
            raise RuntimeError(f"a global tensor cannot go to {type}; use to_local() for this rank's piece")
        return self if type == self.type or world.is_imagined else _placement(type, self.shape, self.flat)

    def coordinates(self, rank: int) -> tuple[int, ...] | None:
        return self._coordinates.get(rank)

    def line(self, coordinates: Sequence[int], axes: Collection[int]) -> list[int]:
        """The ranks whose coordinates differ from these only along `axes`."""
        key = tuple([slice(None) if axis in axes else at for axis, at in enumerate(coordinates)])
        return np.ravel(self._mesh[key]).tolist()

    def __repr__(self) -> str:
        if len(self.flat) <= 16:
            return f"placement(type={self.type!r}, ranks={self._mesh.tolist()})"
        mesh = "x".join(map(str, self.shape))
        return f"placement(type={self.type!r}, ranks={mesh} from {self.flat[0]} to {self.flat[-1]})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _placement, (self.type, self.shape, self.flat)


def _checked_mesh(ranks: Any) -> np.ndarray:
    try:
        mesh = np.array(ranks)
    except ValueError:
        raise ValueError(f"placement: the nested lists of ranks must have equal lengths, but got {ranks!r}") from None
    if not mesh.ndim or not mesh.size or mesh.dtype.kind not in "iu":
        raise TypeError(f"placement: ranks must be a list of integers, or nested lists of them, but got {ranks!r}")
    if mesh.min() < 0 or len(np.unique(mesh)) < mesh.size:
        raise ValueError(f"placement: ranks must be distinct and at least 0, but got {mesh.tolist()}")
    return mesh


def _placement(type: str, shape: tuple[int, ...], flat: tuple[int, ...]) -> placement:
    self = _interned.get((type, shape, flat))
    if self is not None:
        return self
    self = object.__new__(placement)
    self.type, self.shape, self.flat = type, shape, flat
    self._mesh, self._coordinates = np.reshape(flat, shape), dict(zip(flat, np.ndindex(shape)))
    self._mesh.flags.writeable = False
    return _interned.setdefault((type, shape, flat), self)


class Distribution(device):
    """A placement with its SBP: the device of a global tensor's meta. Factories take one as their `device`."""

    __slots__ = ("placement", "sbp", "__weakref__")
    placement: Any
    sbp: tuple[kinds.sbp, ...]

    def __new__(cls, place: placement, sbp: Sequence[kinds.sbp]) -> Any:
        key = (place, tuple(sbp))
        self = _interned.get(key)
        if self is not None:
            return self
        self = object.__new__(cls)
        self.type, self.index, self.placement, self.sbp = place.type, None, place, key[1]
        return _interned.setdefault(key, self)

    def __init__(self, *arguments: Any) -> None:
        """`__new__` has done everything."""

    @property
    def is_accelerator(self) -> bool:
        """Only its pieces lie on one."""
        return False

    def of_type(self, type: str) -> Distribution:
        return Distribution(self.placement.of_type(type), self.sbp)

    @property
    def whole(self) -> Distribution:
        return self.having([kinds.broadcast] * len(self.sbp))

    def having(self, sbp: Sequence[kinds.sbp]) -> Distribution:
        return Distribution(self.placement, sbp)

    def without_partial(self) -> Distribution:
        return self.having([kinds.broadcast if each is kinds.partial_sum else each for each in self.sbp])

    def axes_splitting(self, dim: int) -> list[int]:
        return [axis for axis, each in enumerate(self.sbp) if each.dim == dim and self.placement.shape[axis] > 1]

    def __eq__(self, other: builtins.object) -> bool:
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"{self.placement}, sbp=({', '.join(map(str, self.sbp))}{',' * (len(self.sbp) == 1)})"

    __str__ = __repr__

    def __reduce__(self) -> tuple[Any, ...]:
        return Distribution, (self.placement, self.sbp)


def distribution(name: str, place: Any, sbp: Any, ndim: int | None = None) -> Distribution:
    """What a user's `placement` and `sbp` arguments mean."""
    if not isinstance(place, placement):
        raise TypeError(f"{name}: placement must be a braidflow.placement, but got {place!r}")
    given = tuple(sbp) if isinstance(sbp, list | tuple) else (sbp,)
    if not all(isinstance(each, kinds.sbp) for each in given):
        raise TypeError(f"{name}: sbp must be split(dim), broadcast, partial_sum or a list of them, but got {sbp!r}")
    if len(given) != len(place.shape):
        raise ValueError(f"{name}: {place} needs one sbp for each of its {len(place.shape)} axes, but got {given}")
    result = Distribution(place, given)
    if ndim is not None:
        check_dims(name, result, ndim)
    return result


def check_dims(name: str, where: Distribution, ndim: int) -> None:
    for each in where.sbp:
        if each.dim is not None and each.dim >= ndim:
            raise ValueError(f"{name}: cannot split dimension {each.dim} of a tensor with {ndim} dimensions")
