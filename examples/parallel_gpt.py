"""Trains the GPT of char_gpt.py with data, tensor and pipeline parallelism, and ZeRO. Its losses are one process's.

braidflow launch -n 4 examples/parallel_gpt.py --data 2 --pipeline 2 --micro-batches 4 --zero 1
"""

import argparse
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

import braidflow as flow
from braidflow import nn
from braidflow.nn import functional as F
from braidflow.sbp import broadcast, split

if __package__:
    from . import char_gpt
else:
    import char_gpt


class Sizes(NamedTuple):
    characters: int = 128
    context: int = 64
    width: int = 128
    heads: int = 4
    layers: int = 4


class ParallelGraph(char_gpt.TrainingGraph):
    def build(self, windows):
        scores = self.model(windows[:, :-1])
        loss = F.cross_entropy(scores.flatten(0, 1), windows[:, 1:].flatten().to_global(scores.placement))
        loss.backward()
        return loss


def split_block(block):
    """The first layer of each pair gives a rank some of the heads or features, and the second sums over them."""
    for first, second in ((block.project, block.merge), (block.feed_forward[1], block.feed_forward[3])):
        first.to_global(sbp=[broadcast, split(0)])
        second.to_global(sbp=[broadcast, split(1)])


def distribute(model, data, tensor, pipeline):
    """Each stage has a mesh of `data` by `tensor` ranks."""
    meshes = [flow.placement("cpu", ranks) for ranks in np.arange(pipeline * data * tensor).reshape(-1, data, tensor)]
    stages = {model.characters: 0, model.positions: 0, model.head: pipeline - 1}
    stages |= {block: index * pipeline // len(model.blocks) for index, block in enumerate(model.blocks)}
    for module, stage in stages.items():
        module.to_global(meshes[stage], [broadcast, broadcast])
        module.to(nn.graph.GraphModule).set_stage(stage, meshes[stage])
    for block in model.blocks if tensor > 1 else ():
        split_block(block)


def spread(windows, model):
    """The first rank's batch, cut among the first stage's data-parallel ranks."""
    mesh = model.characters.weight.placement
    whole = windows.to_global(mesh, [broadcast, broadcast])
    return whole.to_global(sbp=[split(0), broadcast]) if len(mesh.ranks) > 1 else whole


def build(
    data=1,
    tensor=1,
    pipeline=1,
    *,
    zero=0,
    micro_batches=1,
    sizes=Sizes(),  # noqa: B008
    batch_size=32,
    learning_rate=3e-3,
    steps=1000,
    device="cpu",
):
    """The model, the graph that trains it, and inputs for that. On the meta device they take no memory."""
    with flow.device(device):
        model = char_gpt.GPT(*sizes, dropout=0)
        windows = flow.zeros(batch_size, sizes.context + 1, dtype=flow.int64)
    distribute(model, data, tensor, pipeline)
    graph = ParallelGraph(model, *char_gpt.make_optimizer(model, learning_rate, steps))
    graph.config.set_gradient_accumulation_steps(micro_batches)
    if zero:
        graph.config.enable_zero(stage=zero)
    return model, graph, (spread(windows, model),)


def parse(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    counts = {
        "data": (1, "ranks that share a batch"),
        "tensor": (1, "ranks that share a layer"),
        "pipeline": (1, "stages that share the layers"),
        "micro-batches": (1, "parts that a batch is cut into"),
        "steps": (200, "training steps"),
        "batch-size": (32, "windows of text in a step"),
        "context": (64, "characters in a window"),
        "width": (128, "features of a character"),
        "heads": (4, "attention heads"),
        "layers": (4, "transformer blocks"),
    }
    for name, (default, meaning) in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help=meaning)
    parser.add_argument("--zero", type=int, choices=range(4), default=0, help="the ZeRO stage; 0 is none")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the batches")
    options = parser.parse_args(arguments)
    values = {name: getattr(options, name.replace("-", "_")) for name in counts}
    for name, value in values.items():
        if value < 1:
            parser.error(f"--{name} must be at least 1, but got {value}")
    for whole, part in (("width", "heads"), ("heads", "tensor"), ("batch-size", "micro-batches")):
        if values[whole] % values[part]:
            parser.error(f"--{whole} {values[whole]} must be a multiple of --{part} {values[part]}")
    if options.layers < options.pipeline:
        parser.error(f"--pipeline {options.pipeline} needs as many --layers, but got {options.layers}")
    if (needed := options.data * options.tensor * options.pipeline) != flow.env.get_world_size():
        parser.error(
            f"--data, --tensor and --pipeline multiply to {needed}, but the job's size is {flow.env.get_world_size()}; "
            f"start it with `braidflow launch -n {needed}`"
        )
    return parser, options


def main(arguments=None):
    parser, options = parse(arguments)
    alphabet, codes = np.unique(list("\n".join(topics.values())), return_inverse=True)
    if options.context >= len(codes):
        parser.error(f"--context {options.context} must be below the text's length, {len(codes)}")
    flow.manual_seed(options.seed)
    model, graph, _ = build(
        options.data,
        options.tensor,
        options.pipeline,
        zero=options.zero,
        micro_batches=options.micro_batches,
        sizes=Sizes(len(alphabet), options.context, options.width, options.heads, options.layers),
        batch_size=options.batch_size,
        steps=options.steps,
    )
    codes, losses = flow.tensor(codes), []
    for step in range(1, options.steps + 1):
        windows = char_gpt.random_windows(codes, options.batch_size, options.context)
        # Reading a global tensor takes every rank.
        losses.append(graph(spread(windows, model)).mean().item())
        if flow.env.get_rank() == 0 and (step % 10 == 0 or step in (1, options.steps)):
            print(f"step {step}: loss {losses[-1]:.4f}", flush=True)
    return losses


if __name__ == "__main__":
    main()
