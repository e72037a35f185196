"""Times compiled and eager training steps against PyTorch's settings."""

import argparse
import contextlib
from typing import NamedTuple

import numpy as np
from networks import NETWORKS
from peak import peak_gflops
from results import against_fastest, record
from sides import KEEP_MEMORY, WARM_STEPS, busy_process, trainer

import braidflow as flow

ROUND_SECONDS = 0.5
# A setting that is this many times slower than its library's best gets one round.
HOPELESS = 2
AVX2 = {
    "BRAIDFLOW_CPU_TARGET": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


class Comparison(NamedTuple):
    title: str
    network: str
    batch: int
    # braidflow's modes, each with its target if it has one.
    modes: dict[str, float | None]
    narrow: bool = False
    avx2: bool = False
    busy: bool = False
    # The peer takes one step, in the setting that won the comparison before.
    brief: bool = False


def bfloat16_comparisons():
    """Without oneDNN's bfloat16 kernels, PyTorch takes a minute for one step of a larger batch."""
    import torch

    is_slow = not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return [
        Comparison("ResNet-50 in bfloat16", "resnet50", batch, {"graph": 1.3}, True, brief=is_slow and batch > 1)
        for batch in reversed(BATCHES)
    ]


BATCHES = [16, 8, 4, 2, 1]
SUITES = {
    "resnet50": lambda: [Comparison("ResNet-50", "resnet50", batch, {"graph": 1.5, "eager": 1.3}) for batch in BATCHES],
    "bfloat16": bfloat16_comparisons,
    "avx2": lambda: [
        Comparison("ResNet-50 limited to AVX2", "resnet50", 8, {"graph": 1.3, "compile": None}, avx2=True)
    ],
    "busy": lambda: [Comparison("ResNet-50 beside a busy process", "resnet50", 2, {"eager": None}, busy=True)],
    "gpt": lambda: [Comparison("GPT", "gpt", 8, {"graph": 1.4, "eager": 1.0})],
    "mobilenet": lambda: [Comparison("MobileNetV2", "mobilenet", 8, {"graph": 1.8, "eager": 1.0})],
    "densenet": lambda: [Comparison("DenseNet-121", "densenet", 8, {"graph": 1.3})],
    "unet": lambda: [Comparison("U-Net", "unet", 8, {"graph": 1.3})],
    "vit": lambda: [Comparison("ViT-Small", "vit", 8, {"graph": 1.3, "eager": 1.0})],
    "small": lambda: [
        Comparison("LSTM", "lstm", 32, {"eager": 1.0}),
        Comparison("Irregular CNN", "irregular", 16, {"eager": None}),
        Comparison("MLP", "mlp", 32, {"graph": None}),
    ],
}


def peer_settings(comparison):
    """Each one's name, variables and settings."""
    network = NETWORKS[comparison.network]
    tuning = {"channels_last": True} if len(network.shape) == 3 else {}
    tuning |= {"fused": True}
    for threads in sorted({max(flow.get_num_threads() - 1, 1), flow.get_num_threads()}) if comparison.busy else [None]:
        ending = f", threads={threads}" if threads else ""
        yield f"PyTorch{ending}", {}, {"threads": threads}
        yield f"PyTorch tuned{ending}", KEEP_MEMORY, {"threads": threads, **tuning}
    if comparison.modes.keys() - {"eager"}:
        yield "torch.compile", KEEP_MEMORY, {"mode": "compile", **tuning}


def warmed(side, first, narrow, steps=WARM_STEPS):
    """One at a time, so that no two compile together."""
    report = side.run(steps)
    side.losses, side.pace = report["losses"], report["seconds"][-1]
    expected = (first or side).losses[:steps]
    np.testing.assert_allclose(side.losses, expected, 5e-2 if narrow else 1e-2, err_msg=f"{side.name} has other losses")
    return side


def compare(comparison, rounds, last_winner):
    title, network, batch, modes, narrow, avx2, busy, brief = comparison
    common, variables = {"network": network, "batch": batch, "narrow": narrow}, AVX2 if avx2 else {}
    ours, peers = [], []
    for mode in modes:
        ours.append(warmed(trainer(mode, variables, library_name="braidflow", mode=mode, **common), None, narrow))
    for name, own, settings in peer_settings(comparison):
        if not brief or name == last_winner:
            side = trainer(name, variables | own, library_name="torch", **common, **settings)
            # The first step of torch.compile is mostly compiling.
            peers.append(warmed(side, ours[0], narrow, 1 if brief and name != "torch.compile" else WARM_STEPS))
            side.seconds += [side.pace] * brief
    fastest = min(side.pace for side in peers)
    with busy_process() if busy else contextlib.nullcontext():
        for turn in range(rounds):
            for side in ours if brief else ours + peers:
                if not turn or busy or side in ours or side.pace < HOPELESS * fastest:
                    side.seconds += side.run(max(1, round(ROUND_SECONDS / side.pace)))["seconds"]
    for side in ours + peers:
        side.close()
    least, peak = min(side.report["peak"] for side in peers), peak_gflops() * 1e9
    for side, target in zip(ours, modes.values()):
        rivals = {each.name: each.seconds for each in peers if side.name != "eager" or each.name != "torch.compile"}
        memory = side.report["peak"] / least
        notes = f"{peers[0].median / side.median:.2f}x plain PyTorch; {memory:.2f} of the memory"
        yield against_fastest(
            f"{title}, batch {batch}, {side.name}",
            side.seconds,
            rivals,
            target=target,
            seconds_at_peak=side.report["operations"] / peak,
            notes="one step of the peer" if brief else notes,
        )


def run_suite(name, rounds):
    winner = None
    for comparison in SUITES[name]():
        for row in compare(comparison, rounds, winner):
            winner = row.peer
            yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name in options.suites:
        record(name, run_suite(name, options.rounds))


if __name__ == "__main__":
    main()
