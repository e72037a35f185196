"""The loader's batches against PyTorch's, with and without workers."""

import inspect
import os
import random

import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow.utils.data import DataLoader, get_worker_info
from tests.support import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:Length of IterableDataset")


def table(library):
    features = library.tensor(np.arange(66, dtype=np.float32).reshape(2, 3, 11)).permute(2, 1, 0)
    return library.utils.data.TensorDataset(features, library.tensor(range(11)))


def shards(library):
    class Shards(library.utils.data.IterableDataset):
        """Its own iterator, with a share of another length in each worker."""

        def __iter__(self):
            worker = library.utils.data.get_worker_info()
            self.left = [
                np.int64(each) for each in (range(7) if worker is None else range(worker.id * 10, worker.id * 15 + 4))
            ]
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.left.pop()

        def __len__(self):
            return 7

    return Shards()


class Bulk:
    def __getitems__(self, indices):
        return [{"index": index, "together": len(indices)} for index in indices]

    def __len__(self):
        return 5


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}], ids=["alone", "workers"])
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (table, {"batch_size": 4}),
        (table, {"batch_size": 4, "drop_last": True, "collate_fn": len}),
        (table, {"batch_size": None, "sampler": [[1, 2], 3]}),
        (table, {"batch_sampler": [[3, -1], [0], [5, 5, 2]]}),
        (lambda library: library.utils.data.Subset(table(library), [9, 2, 4]), {"batch_size": 2}),
        (lambda library: {"a": np.ones(2), None: np.zeros(2)}, {"sampler": ["a", None], "batch_size": None}),
        (lambda library: [], {}),
        (lambda library: Bulk(), {"batch_size": 3}),
        (shards, {"batch_size": 3}),
        (shards, {"batch_size": 3, "drop_last": True}),
        (shards, {"batch_size": None}),
    ],
)
def test_batches_are_pytorchs(dataset, options, workers):
    ours, theirs = (library.utils.data.DataLoader(dataset(library), **options, **workers) for library in (flow, torch))
    assert len(ours) == len(iter(ours)) == len(theirs)
    batches, expected = list(ours), list(theirs)
    assert_matches(batches, expected, strides=ours.batch_sampler is not None)


def test_the_order_follows_the_seed_and_not_the_workers():
    def epochs(seed, **options):
        flow.manual_seed(seed)
        loader = DataLoader(table(flow), 4, shuffle=True, **options)
        return [[label for _, labels in loader for label in labels.tolist()] for _ in range(2)]

    first, second = expected = epochs(0)
    assert first != second and sorted(first) == sorted(second) == list(range(11))
    assert epochs(0, num_workers=2) == epochs(0, num_workers=2, persistent_workers=True) == expected != epochs(1)


class Draws:
    def __getitem__(self, index):
        return random.random(), np.random.rand(), flow.rand(()).item()

    def __len__(self):
        return 4


@pytest.mark.parametrize("persistent", [False, True])
def test_random_streams_differ_by_worker_and_epoch_and_repeat_by_seed(persistent):
    def draws(seed):
        generator = flow.Generator().manual_seed(seed)
        loader = DataLoader(Draws(), None, num_workers=2, persistent_workers=persistent, generator=generator)
        return [value for _ in range(2) for sample in loader for value in sample]

    first = draws(0)
    assert first == draws(0)
    assert len({*first, *draws(1)}) == 2 * 2 * 4 * 3


def test_what_a_worker_knows():
    class Reporter(list):
        def __getitem__(self, index):
            worker = get_worker_info()
            return worker.id, worker.num_workers, worker.seed - flow.initial_seed(), self.mark, flow.get_num_threads()

    def initialize(index):
        get_worker_info().dataset.mark = index + 10

    loader = DataLoader(Reporter(range(3)), None, num_workers=2, worker_init_fn=initialize)
    assert list(loader) == [[0, 2, 0, 10, 1], [1, 2, 0, 11, 1], [0, 2, 0, 10, 1]]
    assert get_worker_info() is None


def test_persistent_workers_start_afresh_after_an_early_stop():
    options = {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 1000}
    loader = DataLoader(range(900), None, collate_fn=lambda index: (index, os.getpid()), **options)
    _, process = next(iter(loader))
    indices, processes = zip(*loader)
    assert indices == tuple(range(900)) and processes[0] == process != os.getpid()


def test_out_of_order_batches_pass_a_slow_one():
    read_end, write_end = os.pipe()

    def hold_first(index):
        return index if index else os.read(read_end, 1)

    batches = iter(DataLoader(range(8), None, collate_fn=hold_first, num_workers=2, in_order=False, timeout=30))
    early = [next(batches) for _ in range(6)]
    os.write(write_end, b"!")
    assert (early, list(batches)) == ([1, 3, 4, 5, 6, 7], [b"!", 2])
    os.close(read_end)
    os.close(write_end)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods(method):
    loader = DataLoader(table(flow), 6, num_workers=1, multiprocessing_context=method)
    assert_matches(list(loader), list(torch.utils.data.DataLoader(table(torch), 6)))


@pytest.mark.parametrize("workers", [0, 2])
def test_iteration_goes_on_after_a_bad_sample(workers):
    batches = iter(DataLoader(table(flow), sampler=[0, 11, 2], num_workers=workers))
    assert next(batches)[1].item() == 0
    with pytest.raises(IndexError):
        next(batches)
    assert [labels.item() for _, labels in batches] == [2]


def test_signature_is_pytorchs():
    ours, theirs = (inspect.signature(each).parameters.values() for each in (DataLoader, torch.utils.data.DataLoader))
    assert [(each.name, each.kind, each.default) for each in ours] == [
        (each.name, each.kind, each.default) for each in theirs
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"batch_size": 0},
        {"batch_size": None, "drop_last": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"multiprocessing_context": "fork"},
        {"multiprocessing_context": "teleport", "num_workers": 1},
    ],
)
def test_bad_options(options):
    for library in (flow, torch):
        with pytest.raises(ValueError):
            library.utils.data.DataLoader([1, 2], **options)


def test_misuse():
    with pytest.raises(ValueError, match="IterableDataset"):
        DataLoader(shards(flow), shuffle=True)
    with pytest.raises(ValueError, match="batch_size"):
        DataLoader([1]).batch_size = 2
