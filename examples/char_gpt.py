"""Trains a character-level GPT, and then samples from it. The default text is Python's language reference."""

import argparse
import math
import sys
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

from tqdm import tqdm

import braidflow as flow
from braidflow import nn
from braidflow.nn import functional as F

GREATEST_NORM = 1.0
# The end of the text, one part in this many, is held out.
PARTS = 10


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        # A head's features lie together, so that splitting the projection among ranks splits the heads.
        query, key, value = self.project(self.norm(x)).unflatten(-1, (self.heads, 3, -1)).permute(3, 0, 2, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.merge(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.feed_forward(x))


class GPT(nn.Module):
    def __init__(self, characters, context, width, heads, layers, dropout):
        super().__init__()
        self.context = context
        self.characters, self.positions = nn.Embedding(characters, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, characters))
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, codes):
        """Scores for the character that follows each of `codes`, which is (batch, length)."""
        return self.head(self.blocks(self.characters(codes) + self.positions.weight[: codes.shape[1]]))


def loss_of(model, windows):
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


class TrainingGraph(nn.Graph):
    """One call is a whole step: forward, backward, clipping, the optimizer and the scheduler."""

    def __init__(self, model, optimizer, scheduler):
        super().__init__()
        self.model = model
        optimizer.param_groups[0]["clip_grad_max_norm"] = GREATEST_NORM
        self.add_optimizer(optimizer, lr_sch=scheduler)

    def build(self, windows):
        loss = loss_of(self.model, windows)
        loss.backward()
        return loss


def make_optimizer(model, learning_rate, steps):
    """An optimizer and its scheduler. The rate warms up, then falls along a cosine."""
    optimizer = flow.optim.AdamW(model.parameters(), learning_rate, betas=(0.9, 0.99))
    scheduler = flow.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, 20 * (step + 1) / steps) * (0.55 + 0.45 * math.cos(math.pi * step / steps))
    )
    return optimizer, scheduler


def make_step(mode, model, learning_rate, steps):
    """A function that trains on one batch and returns its loss."""
    optimizer, scheduler = make_optimizer(model, learning_rate, steps)
    if mode == "graph":
        return TrainingGraph(model, optimizer, scheduler)
    forward = flow.compile(loss_of) if mode == "compile" else loss_of

    def step(windows):
        optimizer.zero_grad()
        loss = forward(model, windows)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), GREATEST_NORM)
        optimizer.step()
        scheduler.step()
        return loss.detach()

    return step


def random_windows(codes, count, context):
    return codes[flow.randint(len(codes) - context, (count, 1)) + flow.arange(context + 1)]


@flow.no_grad()
def evaluate(model, codes, batch_size, most=1024):
    """The mean loss over at most `most` windows, spread evenly through `codes`."""
    windows = codes.unfold(0, model.context + 1, max(model.context, len(codes) // most))
    return sum(loss_of(model, batch) * len(batch) for batch in windows.split(batch_size)).item() / len(windows)


@flow.no_grad()
def generate(model, prompt, length, temperature):
    codes = list(prompt)
    for _ in range(length):
        scores = model(flow.tensor([codes[-model.context :]]))[0, -1].double()
        codes.append(flow.multinomial(((scores - scores.max()) / temperature).softmax(0), 1).item())
    return codes


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--text", type=Path, metavar="FILE", help="a UTF-8 file to learn from")
    parser.add_argument("--prompt", help="how the sample starts; without it, as the text does")
    parser.add_argument("--mode", choices=["eager", "compile", "graph"], default="graph", help="how a step runs")
    positive = {
        "steps": (1000, "training steps"),
        "batch-size": (32, "windows of text in a step"),
        "context": (64, "characters in a window"),
        "width": (128, "features of a character"),
        "heads": (4, "attention heads"),
        "layers": (4, "transformer blocks"),
        "learning-rate": (3e-3, "the schedule's peak"),
        "length": (500, "characters to sample"),
        "temperature": (0.8, "a lower one gives a more cautious sample"),
    }
    for name, (default, meaning) in positive.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=meaning)
    parser.add_argument("--dropout", type=float, default=0.1, help="the share of features dropped in training")
    parser.add_argument("--seed", type=int, default=0, help="for the weights, the batches and the sample")
    options = parser.parse_args(arguments)
    for name in positive:
        if not 0 < (value := getattr(options, name.replace("-", "_"))) < math.inf:
            parser.error(f"--{name} must be positive and finite, but got {value}")
    if not 0 <= options.dropout < 1:
        parser.error(f"--dropout must be at least 0 and below 1, but got {options.dropout}")
    if options.width % options.heads:
        parser.error(f"--width {options.width} must be a multiple of --heads {options.heads}")
    return parser, options


def read_text(parser, options):
    """The text and the prompt. Both are normalized, so that an accent matches however it was typed."""
    try:
        text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    except OSError as error:
        parser.error(f"cannot read {options.text}: {error.strerror}")
    except UnicodeDecodeError as error:
        parser.error(f"{options.text} is not UTF-8 (see byte {error.start}); save it as UTF-8")
    if "\0" in text:
        parser.error(f"{options.text} holds NUL bytes, so it is binary or UTF-16; save it as UTF-8")
    text = unicodedata.normalize("NFC", text)
    if len(text) < (needed := PARTS * (options.context + 1)):
        parser.error(
            f"the text has {len(text)} characters, but --context {options.context} needs {needed}; "
            "give a longer text or a smaller context"
        )
    prompt = unicodedata.normalize("NFC", options.prompt or text[0])
    if unknown := sorted(set(prompt) - set(text)):
        parser.error(f"--prompt has characters that the text lacks: {', '.join(map(repr, unknown))}")
    return text, prompt


def main(arguments=None):
    parser, options = parse(arguments)
    text, prompt = read_text(parser, options)
    alphabet = sorted(set(text))
    code_of = {character: code for code, character in enumerate(alphabet)}
    codes = flow.tensor([code_of[character] for character in text])
    train, held_out = codes.tensor_split([len(codes) - len(codes) // PARTS])

    flow.manual_seed(options.seed)
    model = GPT(len(alphabet), options.context, options.width, options.heads, options.layers, options.dropout)
    size = sum(parameter.numel() for parameter in model.parameters())
    print(f"{len(text):,} characters of {len(alphabet)} kinds; {size:,} parameters")

    step = make_step(options.mode, model, options.learning_rate, options.steps)
    losses = []
    with tqdm(range(options.steps), desc="training", leave=False) as progress:
        for _ in progress:
            losses.append(step(random_windows(train, options.batch_size, options.context)).item())
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
            if not math.isfinite(losses[-1]):
                break

    model.eval()
    loss = evaluate(model, held_out, options.batch_size)
    if not math.isfinite(loss):
        sys.exit(f"training diverged by step {len(losses)}; try a --learning-rate below {options.learning_rate}")
    print(f"held-out loss {loss:.3f} nats a character (guessing gives {math.log(len(alphabet)):.3f})\n")
    sampled = generate(model, [code_of[character] for character in prompt], options.length, options.temperature)
    sample = "".join(alphabet[code] for code in sampled)
    print(sample)
    return losses, loss, sample


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")
    main()
