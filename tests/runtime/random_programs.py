"""Runs seeded programs of views, in-place ops, reads and frees on several threads, and prints what each one read."""

import hashlib
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import braidflow as flow

F = flow.nn.functional


def run(seed, common):
    choices, seen = random.Random(seed), hashlib.sha256()
    generator = flow.Generator().manual_seed(seed)
    # Small tensors run at their call when they can, and large ones go through the queue and the pool.
    side = (6, 192)[seed % 2]
    array = np.ones((side, side), np.float32)
    live = [flow.from_numpy(array), *(flow.randn(side, side, generator=generator) for _ in range(3))]
    filters = flow.randn(3, 3, 3, 3, generator=generator)
    rows = flow.randperm(side, generator=generator)

    def part(x):
        start = choices.randrange(side // 2)
        return choices.choice([x, x.t()])[start : start + side // 2, :: choices.choice([1, 2])][:, : side // 2]

    def private(x):
        return F.conv2d(x.expand(1, 3, side, side), filters, padding=1).tanh_()[0, 1]

    def overwrite_shared(x, y):
        array[choices.randrange(side)] = choices.random()

    actions = [
        lambda x, y: live.append((x @ y / side).tanh()),
        lambda x, y: live.append(x.t()),
        lambda x, y: live.append(private(x)),
        lambda x, y: live.append(x[rows] - y.mean(0) + common[:side, :side]),
        lambda x, y: live.append(flow.tensor(np.full((side, side), choices.random(), np.float32))),
        lambda x, y: live.append(flow.rand(side, side, generator=generator)),
        lambda x, y: part(x).add_(part(y).clone(), alpha=0.5).clamp_(-2, 2),
        lambda x, y: part(x).copy_(part(y) * 0.7),
        lambda x, y: part(x).fill_(choices.random()),
        lambda x, y: x.index_add_(0, rows, y.sin()).mul_(0.5),
        lambda x, y: seen.update(repr(part(x).sum().item()).encode()),
        lambda x, y: seen.update(x.numpy().tobytes()),
        overwrite_shared,
    ]
    for _ in range(250):
        choices.choice(actions)(choices.choice(live), choices.choice(live))
        while len(live) > choices.randrange(3, 9):
            del live[choices.randrange(1, len(live))]
    for x in live:
        assert x.isfinite().all()
        seen.update(x.numpy().tobytes())
    return seen.hexdigest()


def pause_at_random(done):
    choices = random.Random(0)
    odb = flow.odb
    gates = [(odb.stop_vm_scheduler, odb.restart_vm_scheduler), (odb.stop_vm_worker, odb.restart_vm_worker)]
    while not done.wait(choices.random() / 300):
        stop, restart = choices.choice(gates)
        stop()
        time.sleep(choices.random() / 500)
        odb.step(choices.randrange(4))
        restart()


if __name__ == "__main__":
    sys.setswitchinterval(1e-4)
    common, done = flow.linspace(-1, 1, 192 * 192).view(192, 192), threading.Event()
    with ThreadPoolExecutor(5) as threads:
        pauses = threads.submit(pause_at_random if "--pauses" in sys.argv else id, done)
        try:
            print(*threads.map(run, range(12), [common] * 12))
        finally:
            done.set()
        pauses.result()
