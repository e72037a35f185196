"""Times greedy decoding with transformers' own distilgpt2, on braidflow and on PyTorch."""

import json
import sys
import time
from pathlib import Path

from results import against_fastest, record
from sides import KEEP_MEMORY, Side

NAME = "distilbert/distilgpt2"
PROMPT = "The river rose through the night, and by morning the people of the town had"
TOKENS, ROUNDS = 64, 5
ROOT = Path(__file__).parents[1]


def serve():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(NAME, use_kernels=False).eval()
    prompt = AutoTokenizer.from_pretrained(NAME)(PROMPT, return_tensors="pt")
    size = sum(each.numel() * each.element_size() for each in model.parameters())
    for _ in sys.stdin:
        start = time.perf_counter()
        with torch.inference_mode():
            text = model.generate(**prompt, max_new_tokens=TOKENS, min_new_tokens=TOKENS, do_sample=False)[0].tolist()
        print(
            json.dumps({"seconds": [(time.perf_counter() - start) / TOKENS], "text": text, "bytes": size}), flush=True
        )


def compare():
    from peak import read_bandwidth

    variables, peer = {"PYTHONPATH": str(ROOT / "build" / "libraries")}, ROOT / "tests" / "libraries" / "peer.py"
    ours, *peers = sides = [
        Side("braidflow", ["-m", "braidflow", "run", __file__, "serve"], variables),
        Side("PyTorch", [peer, __file__, "serve"], variables),
        Side("PyTorch tuned", [peer, __file__, "serve"], variables | KEEP_MEMORY),
    ]
    texts = [side.run(1)["text"] for side in sides]
    assert texts == texts[:1] * len(sides), "the sides generate different tokens"
    for _ in range(ROUNDS):
        for side in sides:
            side.seconds += side.run(1)["seconds"]
    for side in sides:
        side.close()
    bandwidth = read_bandwidth()
    yield against_fastest(
        "distilgpt2, a decoded token",
        ours.seconds,
        {side.name: side.seconds for side in peers},
        target=1.3,
        seconds_at_peak=ours.report["bytes"] / bandwidth,
        notes=f"{1 / ours.median:.0f} tokens a second; the peak is memory's, {bandwidth / 1e9:.0f} GB/s",
    )


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else record("decoding", compare())
