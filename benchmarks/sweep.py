"""Times the 100 most used ops against PyTorch at three sizes, compares their results, and lists the worst."""

import argparse
import os
import re
import statistics
import time

import numpy as np
import torch
from results import Row, record

import braidflow as flow

# An op that is repeated in place would share a pass over memory with its own repeats.
os.environ["BRAIDFLOW_EAGER_FUSION"] = "0"

# The side of a square matrix: about a thousand, 10^5 and 4 x 10^6 elements.
SIZES = {"small": 32, "medium": 320, "large": 2048}
TARGET = 0.5
# Long enough for either library's threads to stop spinning.
REST_SECONDS = 0.02

# Each is run as Python, with the names that `operands` gives.
OPS = """
x + y; x - y; x * y; x / y; x + row; x * 2.5; -x; x ** 2; positive ** 0.3; x.abs()
positive.sqrt(); positive.rsqrt(); x.exp(); positive.log(); x.sin(); x.cos(); x.tanh(); x.sigmoid(); x.floor()
x.clamp(-1, 1); m.maximum(x, y); m.where(mask, x, y); x.masked_fill(mask, 0); x == y; x > 0; mask & mask
out.add_(x, alpha=0.5); out.copy_(x); out.zero_(); x.clone(); x.t().contiguous(); x.to(m.bfloat16); index.float()
F.relu(x); F.gelu(x); F.silu(x); F.leaky_relu(x); F.hardswish(x); F.softmax(x, -1); F.log_softmax(x, -1)
x.sum(); x.sum(0); x.mean(-1); x.var(-1); x.max(); x.max(-1); x.argmax(-1); x.norm(); mask.any(); x.cumsum(-1)
x.sort(-1).values; x.argsort(-1); x.topk(5); index.unique(); mask.nonzero(); x[mask]; x[labels]; x.gather(1, index)
x.index_select(1, labels); y.scatter_add(1, index, x); m.cat([x, y], 1); m.stack([x, y]); x.repeat(2, 1)
x.repeat_interleave(2, 0); x.flip(1); x.roll(3, 1); x.tril(); F.pad(x, (1, 1)); F.one_hot(labels, n)
x @ weight.t(); F.linear(x, weight, row[:len(weight)]); m.bmm(heads[0], heads[0].mT)
m.einsum("bhqd,bhkd->bhqk", heads, heads); F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
F.conv2d(image, filters, padding=1); F.conv2d(image, filters[:, :1], padding=1, groups=16)
F.conv_transpose2d(image, filters, stride=2); F.batch_norm(image, None, None, training=True)
F.layer_norm(x, (n,), row, row); F.group_norm(image, 4); F.normalize(x); F.max_pool2d(image, 2); F.avg_pool2d(image, 2)
F.adaptive_avg_pool2d(image, 1); F.interpolate(image, scale_factor=2)
F.interpolate(image, scale_factor=2, mode="bilinear"); F.embedding(labels, x); F.cross_entropy(x, labels)
F.mse_loss(x, y); F.binary_cross_entropy_with_logits(x, positive); m.zeros(n, n); m.ones(n, n); m.arange(n * n)
F.grid_sample(image, grid, align_corners=False)
"""
# Only their shapes and means can be compared.
RANDOM_OPS = """
F.dropout(positive); m.rand(n, n); m.randn(n, n); m.randint(9, (n, n)); m.randperm(n * n); m.multinomial(positive, 1)
"""


def listed(text):
    return re.split(r"; |\n", text.strip())


def operands(library, n):
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    arrays = {
        # Without ties in a row, whose order is free.
        "x": random.permuted(np.linspace(-3, 4, n * n, dtype=np.float32)).reshape(n, n),
        "y": normal(n, n),
        "out": normal(n, n),
        "row": normal(n),
        "weight": normal(min(n, 256), n),
        "positive": random.uniform(0.01, 1, (n, n)).astype(np.float32),
        "mask": normal(n, n) > 0,
        "index": random.integers(0, n, (n, n)),
        "labels": random.integers(0, n, n),
        "image": normal(4, 16, n // 8, n // 8),
        "grid": normal(4, n // 8, n // 8, 2) / 2,
        "filters": normal(16, 16, 3, 3),
        "heads": normal(1, n * n // (min(n, 64) * 32), min(n, 64), 32),
    }
    tensors = {name: library.tensor(array) for name, array in arrays.items()}
    return {"m": library, "F": library.nn.functional, "n": n, **tensors}


def agree(ours, theirs, is_random):
    if isinstance(theirs, tuple):
        return all(agree(*pair, is_random) for pair in zip(ours, theirs, strict=True))
    ours, theirs = ours.double().numpy(), theirs.double().numpy()
    if ours.shape != theirs.shape:
        return False
    if is_random:
        return abs(ours.mean() - theirs.mean()) <= 8 * theirs.std() / theirs.size**0.5
    return np.allclose(ours, theirs, rtol=1e-3, atol=1e-4 * np.abs(theirs[np.isfinite(theirs)]).max(initial=0))


def turn(call, wait, seconds):
    """The time of one call, from batches that double until one lasts long enough."""
    time.sleep(REST_SECONDS)
    count = 1
    while True:
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        elapsed = time.perf_counter() - start
        if elapsed >= seconds:
            return elapsed / count
        count *= 2


def summary(size, ratios, listed):
    slow = sum(ratio < TARGET for ratio in ratios.values())
    worst = ", ".join(f"`{op}` {ratios[op]:.2f}x" for op in sorted(ratios, key=ratios.get)[:listed])
    notes = f"median {statistics.median(ratios.values()):.2f}x PyTorch; {slow} under {TARGET}x; worst: {worst}"
    return Row(f"{len(ratios)} common ops, about {SIZES[size] ** 2:,} elements", notes=notes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", default="", help="a regular expression that selects among them")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--milliseconds", type=float, default=5, help="the least length of a timed batch")
    parser.add_argument("--worst", type=int, default=3, help="how many to list for each size")
    options = parser.parse_args()

    ops = [each for each in listed(OPS) + listed(RANDOM_OPS) if re.search(options.ops, each)]
    ratios, differing = {size: {} for size in options.sizes}, []
    print(f"{'':8}{'braidflow us':>13}{'PyTorch us':>13}{'ratio':>8}")
    for size in options.sizes:
        scopes = [operands(library, SIZES[size]) for library in (flow, torch)]
        for op in ops:
            calls = [eval(f"lambda: {op}", scope) for scope in scopes]
            for scope in scopes:
                scope["out"].copy_(scope["y"])
            if not agree(*(call() for call in calls), op in listed(RANDOM_OPS)):
                differing.append(f"{op} ({size})")
            sides = list(zip(calls, (flow.synchronize, lambda: None)))
            rounds = [[turn(*side, options.milliseconds / 1e3) for side in sides] for _ in range(options.rounds)]
            ours, theirs = map(statistics.median, zip(*rounds))
            ratios[size][op] = theirs / ours
            print(f"{size:8}{ours * 1e6:13.1f}{theirs * 1e6:13.1f}{theirs / ours:7.2f}x  {op}", flush=True)
    if differing:
        raise SystemExit(f"results differ from PyTorch's: {'; '.join(differing)}")
    record("some_ops" if options.ops else "sweep", (summary(*item, options.worst) for item in ratios.items()))


if __name__ == "__main__":
    main()
