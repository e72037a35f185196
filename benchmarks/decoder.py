"""One side of the decoding benchmark: each line of input asks for that many greedy generations."""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
PROMPT = "The river rose through the night, and by morning the people of the town had"


def main(tokens):
    model = AutoModelForCausalLM.from_pretrained(NAME, use_kernels=False).eval()
    prompt = AutoTokenizer.from_pretrained(NAME)(PROMPT, return_tensors="pt")
    for line in sys.stdin:
        seconds = []
        for _ in range(int(line)):
            start = time.perf_counter()
            with torch.inference_mode():
                text = model.generate(**prompt, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)[0].tolist()
            seconds.append((time.perf_counter() - start) / tokens)
        print(json.dumps({"seconds": seconds, "results": text}), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
