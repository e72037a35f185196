"""Makes one batch from its keys: the same work in the loader's process and in a worker."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from braidflow.core import dtypes
from braidflow.ops.exchange import tensor
from braidflow.tensor import Tensor
from braidflow.utils.data.collate import default_collate
from braidflow.utils.data.dataset import IterableDataset, Subset, TensorDataset, samples_at


class Source(NamedTuple):
    """All that a worker needs of its loader."""

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool
    drop_last: bool

    def start_epoch(self) -> Callable[[Any], Any]:
        """A function from keys to their batch. For an iterable dataset it raises StopIteration at the end."""
        if not isinstance(self.dataset, IterableDataset):
            return self._by_keys
        # The chain stays finished, even over an iterator that would start again.
        samples = itertools.chain(_Remaining(iter(self.dataset)))
        return lambda keys: self._from_stream(samples, keys)

    def _by_keys(self, keys: Any) -> Any:
        if not self.batched:
            return self.collate(self.dataset[keys])
        rows = _gather_rows(self.dataset, keys) if self.collate is default_collate else None
        return self.collate(samples_at(self.dataset, keys)) if rows is None else rows

    def _from_stream(self, samples: Iterator[Any], keys: Any) -> Any:
        if not self.batched:
            return self.collate(next(samples))
        batch = list(itertools.islice(samples, len(keys)))
        if not batch or (self.drop_last and len(batch) < len(keys)):
            raise StopIteration
        return self.collate(batch)


class _Remaining:
    """Shields an iterator from further calls of `__iter__`, which rewind a dataset that is its own iterator."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator

    def __iter__(self) -> _Remaining:
        return self

    def __next__(self) -> Any:
        return next(self._iterator)


def _gather_rows(dataset: Any, indices: Any) -> list[Tensor] | None:
    """A batch of a TensorDataset in one op for each tensor, not one for each sample. None for other datasets."""
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    if type(dataset) is not TensorDataset or not all(type(each) is Tensor for each in dataset.tensors):
        return None
    if type(indices) is not list:
        return None
    for chosen in subsets:
        indices = [chosen[index] for index in indices]
    # Other keys go sample by sample, where a bad one raises at once.
    if set(map(type, indices)) != {int} or min(indices) < 0 or max(indices) >= len(dataset):
        return None
    rows = tensor(indices, dtype=dtypes.int64, device="cpu")
    return [each.index_select(0, rows).contiguous() for each in dataset.tensors]
