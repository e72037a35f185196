"""Times greedy decoding with transformers' own distilgpt2, on braidflow and on PyTorch."""

import json
import sys
import time
from pathlib import Path

from results import against_fastest, record
from sides import KEEP_MEMORY, Side

NAME = "distilbert/distilgpt2"
PROMPT = "The river rose through the night, and by morning the people of the town had"
# The longer prompt fills most of the model's context.
TOKENS, ROUNDS, REPEATS = 64, 5, 54
ROOT = Path(__file__).parents[1]


class Clock:
    """A streamer that notes when each token is there. The prompt comes first."""

    def __init__(self):
        self.moments = []

    def put(self, tokens):
        tokens.tolist()
        self.moments.append(time.perf_counter())

    def end(self):
        self.seconds = (self.moments[-1] - self.moments[1]) / (len(self.moments) - 2)


def serve(repeats):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(NAME, use_kernels=False).eval()
    prompt = AutoTokenizer.from_pretrained(NAME)(" ".join([PROMPT] * repeats), return_tensors="pt")
    size = sum(each.numel() * each.element_size() for each in model.parameters())
    for _ in sys.stdin:
        start, clock = time.perf_counter(), Clock() if repeats > 1 else None
        with torch.inference_mode():
            text = model.generate(
                **prompt, max_new_tokens=TOKENS, min_new_tokens=TOKENS, do_sample=False, streamer=clock
            )[0].tolist()
        seconds = clock.seconds if clock else (time.perf_counter() - start) / TOKENS
        print(json.dumps({"seconds": [seconds], "text": text, "bytes": size}), flush=True)


def compare(repeats, **fields):
    from peak import read_bandwidth

    variables, peer = {"PYTHONPATH": str(ROOT / "build" / "libraries")}, ROOT / "tests" / "libraries" / "peer.py"
    ours, *peers = sides = [
        Side("braidflow", ["-m", "braidflow", "run", __file__, str(repeats)], variables),
        Side("PyTorch", [peer, __file__, str(repeats)], variables),
        Side("PyTorch tuned", [peer, __file__, str(repeats)], variables | KEEP_MEMORY),
    ]
    texts = [side.run(1)["text"] for side in sides]
    assert texts == texts[:1] * len(sides), "the sides generate different tokens"
    for _ in range(ROUNDS):
        for side in sides:
            side.seconds += side.run(1)["seconds"]
    for side in sides:
        side.close()
    bandwidth = read_bandwidth()
    return against_fastest(
        "distilgpt2, a decoded token" + f" after a prompt of {len(texts[0]) - TOKENS}" * (repeats > 1),
        ours.seconds,
        {side.name: side.seconds for side in peers},
        seconds_at_peak=ours.report["bytes"] / bandwidth,
        notes=f"{1 / ours.median:.0f} tokens a second; the peak is memory's, {bandwidth / 1e9:.0f} GB/s",
        **fields,
    )


if __name__ == "__main__":
    serve(int(sys.argv[1])) if sys.argv[1:] else record("decoding", [compare(1, target=1.3), compare(REPEATS)])
