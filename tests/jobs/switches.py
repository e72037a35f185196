"""One tiny training program, in which each feature is a switch."""

import functools
import io

import numpy as np

import braidflow as flow
import braidflow.distributed.checkpoint
from braidflow import nn
from braidflow.opkit import Input, Operator, Output, float32, math
from braidflow.sbp import broadcast, split
from braidflow.utils.checkpoint import checkpoint

FEATURES = ("graph", "compile", "autocast", "global", "sparse", "custom", "opencl", "recompute", "resume", "hooks")
# These change the numbers. All the others must leave them as they are.
NUMERIC = frozenset({"autocast", "hooks"})
STEPS = 4


def _softsign_kernel(block, x, y, tiling):
    for start, stop in block.passes():
        for at, mask in block.vectors(start, stop):
            value = x.load(at, mask)
            y.store(at, value / (1 + math.absolute(value)), mask)


softsign = Operator(
    "pairs_softsign",
    inputs=[Input("x", [float32])],
    outputs=[Output("y", [float32])],
    infer=lambda x: x.shape,
    tiling=lambda hardware, x: hardware.cut(x.numel, 8),
    kernel=_softsign_kernel,
    gradient=[lambda grad, x: grad / (1 + x.abs()).square()],
    labels=lambda x: "ab->ab",
)


class Block(nn.Module):
    def __init__(self, is_custom):
        super().__init__()
        self.up, self.dropout, self.down, self.is_custom = nn.Linear(4, 8), nn.Dropout(0.25), nn.Linear(8, 4), is_custom

    def forward(self, x):
        x = self.up(x)
        return self.down(self.dropout(softsign(x) if self.is_custom else nn.functional.softsign(x.float())))


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.table, self.block = nn.Embedding(9, 4, sparse="sparse" in features), Block("custom" in features)
        self.recomputes = "recompute" in features
        self.narrow = flow.bfloat16 if "autocast" in features else flow.float32

    def forward(self, ids, targets):
        x = self.table(ids)
        y = checkpoint(self.block, x, use_reentrant=False) if self.recomputes else self.block(x)
        assert y.dtype is self.narrow
        return nn.functional.mse_loss(x + y, targets)


def add_hooks(model):
    """Each changes a value in its own way, so one that is skipped or run twice shows in the weights."""

    def after_up(module, inputs, output):
        (output := output * 1.5).register_hook(lambda grad: grad * 0.75)
        return output

    model.block.register_forward_pre_hook(lambda module, inputs: inputs[0] + 0.25)
    model.block.up.register_forward_hook(after_up)
    model.block.down.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 1.25,))
    model.block.up.register_full_backward_hook(lambda module, grads, _: (grads[0] * -2,))
    model.block.down.weight.register_hook(lambda grad: grad.clamp(-0.05, 0.05))
    model.table.weight.register_hook(lambda grad: grad * 3)


class Step(nn.Graph):
    def __init__(self, model, optimizers, autocasts):
        super().__init__()
        self.model = model
        self.config.enable_amp(autocasts, dtype=flow.bfloat16)
        for optimizer in optimizers:
            self.add_optimizer(optimizer)

    def build(self, ids, targets):
        (loss := self.model(ids, targets)).backward()
        return loss


class Trainer:
    def __init__(self, features, seed=0):
        self.features, self.device = features, "opencl" if "opencl" in features else "cpu"
        flow.manual_seed(seed)
        self.model = model = Model(features).to(self.device)
        if "global" in features:
            model.to_global(flow.placement.all(self.device), broadcast)
            model.table.to_global(sbp=split(0)), model.block.up.to_global(sbp=split(0))
        if "hooks" in features:
            add_hooks(model)
        # Adagrad has state, and moves a table alike whether its gradient is sparse or dense.
        self.optimizers = [
            flow.optim.Adagrad(model.table.parameters(), 0.2, initial_accumulator_value=0.1),
            flow.optim.SGD(model.block.parameters(), 0.1, momentum=0.9),
        ]
        self.forward = flow.compile(model, fullgraph=True) if "compile" in features else model
        self.graph = Step(self.forward, self.optimizers, "autocast" in features) if "graph" in features else None

    def placed(self, array):
        tensor = flow.tensor(array, device=self.device)
        if "global" in self.features:
            return tensor.to_global(flow.placement.all(self.device), broadcast).to_global(sbp=split(0))
        return tensor

    def step(self, number):
        random = np.random.default_rng(number)
        batch = self.placed(random.integers(9, size=6)), self.placed(random.standard_normal((6, 4), np.float32))
        flow.manual_seed(number)
        if self.graph is not None:
            return self.graph(*batch).item()
        with flow.autocast(self.device, flow.bfloat16, enabled="autocast" in self.features):
            loss = self.forward(*batch)
        loss.backward()
        assert self.model.table.weight.grad.is_sparse == ("sparse" in self.features)
        for optimizer in self.optimizers:
            optimizer.step(), optimizer.zero_grad()
        return loss.item()

    def owners(self):
        return {"graph": self.graph} if self.graph is not None else self.parts()

    def parts(self):
        return dict(zip(("model", "table", "block"), [self.model, *self.optimizers]))

    def hand_over(self, other, folder):
        """Through a file, or among ranks a sharded checkpoint."""
        if "global" in self.features:
            flow.distributed.checkpoint.save(self.owners(), checkpoint_id=folder)
            flow.distributed.checkpoint.load(other.owners(), checkpoint_id=folder)
            return
        flow.save([each.state_dict() for each in self.owners().values()], file := io.BytesIO())
        for each, state in zip(other.owners().values(), flow.load(io.BytesIO(file.getvalue()))):
            each.load_state_dict(state)

    def weights(self):
        return np.concatenate([each.detach().cpu().numpy().ravel() for each in self.model.parameters()])


def train(features, folder=None):
    """The losses, and the final weights."""
    trainer, losses = Trainer(features), []
    for number in range(STEPS):
        if "resume" in features and number == STEPS // 2:
            trainer.hand_over(trainer := Trainer(features, seed=1), folder)
        losses.append(trainer.step(number))
    return losses, trainer.weights()


expected = functools.cache(train)
