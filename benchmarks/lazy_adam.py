"""Times a large table's sparse step against PyTorch's SparseAdam, and the LazyAdam kernel against the memory's rate."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from results import Row, record

import braidflow as flow

ROWS, ENTRIES, COLUMNS = 2_000_000, 564_096, 32
ROUNDS = 9


def seconds(action: Callable[[], Any]) -> float:
    flow.synchronize()
    start = time.perf_counter()
    action()
    flow.synchronize()
    return time.perf_counter() - start


class Trainer:
    """The ids are drawn with replacement, and the caller keeps the gradient, so the step pays for a copy of it."""

    def __init__(self, library: Any, rows: int) -> None:
        self.library, self.rows, self.random = library, rows, np.random.default_rng(0)
        self.table = library.nn.Embedding.from_pretrained(library.ones(rows, COLUMNS), freeze=False, sparse=True)
        self.optimizer = library.optim.SparseAdam(self.table.parameters())
        self.gradient = library.tensor(self.random.standard_normal((ENTRIES, COLUMNS), np.float32))

    def step(self) -> float:
        self.optimizer.zero_grad()
        found = self.table(self.library.tensor(self.random.integers(0, self.rows, ENTRIES)))
        return seconds(lambda: (found.backward(self.gradient), self.optimizer.step()))


def in_turns(*actions: Callable[[], float]) -> list[tuple[float, ...]]:
    """They take turns, and the first round does not count."""
    rounds = [[action() for action in actions] for _ in range(ROUNDS + 1)]
    return list(zip(*rounds[1:]))


def steps() -> Iterator[Row]:
    ours, theirs, larger = Trainer(flow, ROWS), Trainer(torch, ROWS), Trainer(flow, 10 * ROWS)
    own, peer, large = in_turns(ours.step, theirs.step, larger.step)
    np.testing.assert_allclose(ours.table.weight.detach().numpy(), theirs.table.weight.detach().numpy(), 0, 2e-6)
    notes = f"{statistics.median(large) / statistics.median(own):.2f} of the time with ten times the rows"
    yield Row("A sparse table's backward and step", own, "PyTorch's SparseAdam", peer, notes=notes)


def kernel() -> Iterator[Row]:
    tables = [flow.rand(ROWS, COLUMNS) for _ in range(3)]
    ids = flow.randperm(ROWS)[:ENTRIES, None].int()
    gradient, rest = flow.randn(ENTRIES, COLUMNS), (*tables, flow.tensor([1e-3]), 0.9, 0.999, 1e-7)
    peers, rising = [torch.rand(ROWS, COLUMNS) for _ in range(2)], ids.sort(0).values
    shuffled, ordered, *streams = in_turns(
        lambda: seconds(lambda: flow.ops.braidflow.lazy_adam(gradient, ids, *rest)),
        lambda: seconds(lambda: flow.ops.braidflow.lazy_adam(gradient, rising, *rest)),
        lambda: seconds(lambda: tables[0].mul_(1.0)),
        lambda: seconds(lambda: peers[0].mul_(1.0)),
        lambda: seconds(lambda: peers[0].copy_(peers[1])),
    )
    bandwidth = 2 * tables[0].nbytes / min(map(statistics.median, streams))
    for order, own in (("random", shuffled), ("rising", ordered)):
        notes, least = f"the peak is memory's, {bandwidth / 1e9:.0f} GB/s", 7 * ENTRIES * COLUMNS * 4 / bandwidth
        yield Row(f"The `lazy_adam` operator, ids in {order} order", own, seconds_at_peak=least, notes=notes)


if __name__ == "__main__":
    record("lazy_adam", [*kernel(), *steps()])
