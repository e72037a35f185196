"""The loader: a dataset, an order and a way to collate, as an iterable of batches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic

from braidflow.ops.generator import Generator
from braidflow.tensor import pinning
from braidflow.utils.data.collate import default_collate, default_convert, pin_batch
from braidflow.utils.data.dataset import IterableDataset, Sample
from braidflow.utils.data.fetching import Source
from braidflow.utils.data.sampler import BatchSampler, RandomSampler, Sampler, SequentialSampler, batch_count, draw_seed
from braidflow.utils.data.worker_info import get_worker_info

if TYPE_CHECKING:
    from braidflow.utils.data.pool import Pool

__all__ = ["DataLoader", "default_collate", "default_convert", "get_worker_info"]

# Other attributes are derived from these.
_FIXED = {"dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers"}


class _Endless(Sampler[None]):
    """The keys of an iterable dataset, which decides for itself when to end."""

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)


def _refuse(conflict: object, message: str) -> None:
    if conflict:
        raise ValueError(f"DataLoader: {message}")


class DataLoader(Generic[Sample]):
    """Batches of a dataset. `batch_size=None` gives its samples one by one, converted but not stacked.

    With `num_workers`, processes prepare `prefetch_factor` batches each in advance. They are forked, unless
    `multiprocessing_context` or the program's start method says otherwise. Each seeds Python's, NumPy's and our
    random numbers from its own number and a draw from `generator`. `pin_memory` has no effect without a GPU.
    """

    _is_built = False
    _persistent_pool: Pool | None = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        _refuse(num_workers < 0, f"num_workers cannot be negative, but is {num_workers}; 0 means no processes")
        _refuse(timeout < 0, f"timeout cannot be negative, but is {timeout}; 0 means none")
        _refuse(prefetch_factor is not None and prefetch_factor < 1, f"prefetch_factor is {prefetch_factor}, below 1")
        _refuse(not num_workers and prefetch_factor is not None, "prefetch_factor needs num_workers > 0")
        _refuse(not num_workers and persistent_workers, "persistent_workers needs num_workers > 0")
        has_order = shuffle or sampler is not None
        if isinstance(dataset, IterableDataset):
            _refuse(
                has_order or batch_sampler is not None, "an IterableDataset takes no shuffle, sampler or batch_sampler"
            )
            sampler = _Endless()
        elif sampler is None:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        else:
            _refuse(shuffle, "sampler and shuffle exclude each other")
        if batch_sampler is not None:
            _refuse(
                has_order or batch_size != 1 or drop_last,
                "batch_sampler excludes batch_size, shuffle, sampler and drop_last",
            )
            batch_size = None
        elif batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        else:
            _refuse(drop_last, "drop_last needs a batch_size")

        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.batch_size, self.drop_last, self.generator = batch_size, drop_last, generator
        default = default_convert if batch_sampler is None else default_collate
        self.collate_fn = default if collate_fn is None else collate_fn
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        self.num_workers, self.persistent_workers, self.in_order = num_workers, persistent_workers, in_order
        self.timeout, self.worker_init_fn = timeout, worker_init_fn
        self.prefetch_factor = prefetch_factor or (2 if num_workers else None)
        self.multiprocessing_context = multiprocessing_context
        self._is_built = True

    def __setattr__(self, name: str, value: Any) -> None:
        _refuse(self._is_built and name in _FIXED, f"{name} cannot be changed afterwards; make another loader")
        if name == "multiprocessing_context" and value is not None:
            _refuse(not self.num_workers, "multiprocessing_context needs num_workers > 0")
            value = _checked_context(value)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_persistent_pool": None}

    @property
    def _keys(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __len__(self) -> int:
        """For an iterable dataset it is an estimate: every worker may end on a short batch."""
        if not isinstance(self.dataset, IterableDataset):
            return len(self._keys)
        return batch_count(len(self.dataset), self.batch_size or 1, self.drop_last)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        keys = iter(self._keys)
        # Drawn with or without workers, so that their number does not change what a seed gives.
        seed = draw_seed(self.generator)
        source = Source(self.dataset, self.collate_fn, self.batch_sampler is not None, self.drop_last)
        if not self.num_workers:
            if self.timeout:
                raise AssertionError("DataLoader: timeout needs num_workers > 0")
            return _Epoch(self, functools.partial(next, map(source.start_epoch(), keys)))
        from braidflow.utils.data.pool import Pool

        pool = self._persistent_pool
        if pool is None or not pool.stop.alive:
            pool = Pool(source, self.num_workers, seed, self.worker_init_fn, self.multiprocessing_context, self.timeout)
            self._persistent_pool = pool if self.persistent_workers else None
        pool.start_epoch(keys, self.prefetch_factor or 2)
        return _Epoch(self, functools.partial(pool.next_batch, self.in_order))


class _Epoch:
    """One pass. It can go on after a batch has raised. Workers that only it refers to end when it does."""

    def __init__(self, loader: DataLoader[Any], next_batch: Callable[[], Any]) -> None:
        self._loader = loader
        self._next_batch: Callable[[], Any] | None = next_batch

    def __iter__(self) -> _Epoch:
        return self

    def __next__(self) -> Any:
        if self._next_batch is not None:
            try:
                batch = self._next_batch()
            except StopIteration:
                self._next_batch = None
            else:
                return pin_batch(batch) if self._loader.pin_memory and pinning.backend() else batch
        raise StopIteration

    def __len__(self) -> int:
        return len(self._loader)


def _checked_context(context: Any) -> Any:
    import multiprocessing

    if isinstance(context, str):
        return multiprocessing.get_context(context)
    if not isinstance(context, multiprocessing.context.BaseContext):
        raise TypeError(f"multiprocessing_context must be a context or a start method's name, but got {context!r}")
    return context
