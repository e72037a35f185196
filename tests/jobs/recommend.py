"""Trains a recommender, and saves its losses and weights in the file that the second argument names.

"graph" compiles the step, with the user's operator and the tables split by rows. "plain" uses none of these.
"""

import sys

import braidflow as flow
from braidflow import nn
from braidflow.sbp import broadcast, split

# Neither count divides among two ranks.
USERS, ITEMS, WIDTH = 41, 27, 8


class Recommender(nn.Module):
    def __init__(self, row_dot):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(count, WIDTH, sparse=True) for count in [USERS, ITEMS])
        self.tower, self.row_dot = nn.Linear(WIDTH, WIDTH), row_dot

    def forward(self, users, items):
        return self.row_dot(self.tower(self.tables[0](users)), self.tables[1](items), scale=0.5)

    def optimizers(self):
        return flow.optim.LazyAdam(self.tables.parameters(), lr=0.1), flow.optim.Adam(self.tower.parameters(), lr=0.02)


class Step(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        for optimizer in model.optimizers():
            self.add_optimizer(optimizer)

    def build(self, users, items, ratings):
        loss = nn.functional.mse_loss(self.model(users, items), ratings)
        loss.backward()
        return loss


def batches():
    ratings = flow.randn(USERS, 2) @ flow.randn(2, ITEMS)
    for _ in range(100):
        users, items = flow.randint(USERS, (64,)), flow.randint(ITEMS, (64,))
        yield users, items, ratings[users, items]


def train_plainly():
    model = Recommender(lambda x, y, scale: (x * y).sum(1) * scale)
    optimizers, losses = model.optimizers(), []
    for users, items, ratings in batches():
        model.zero_grad()
        losses.append(nn.functional.mse_loss(model(users, items), ratings))
        losses[-1].backward()
        for optimizer in optimizers:
            optimizer.step()
    return model, losses


def train_in_a_graph():
    ranks = flow.placement.all("cpu")
    model = Recommender(flow.ops.shop.row_dot).to_global(ranks, broadcast)
    model.tables.to_global(sbp=split(0))
    step = Step(model)
    losses = [
        step(*(part.to_global(ranks, broadcast).to_global(sbp=split(0)) for part in batch)) for batch in batches()
    ]
    print(f"rank {flow.env.get_rank()} holds {[len(table.weight.to_local()) for table in model.tables]} rows")
    return model, losses


if __name__ == "__main__":
    flow.manual_seed(0)
    model, losses = {"plain": train_plainly, "graph": train_in_a_graph}[sys.argv[1]]()
    flow.save({"losses": flow.stack(losses).detach(), **model.state_dict()}, sys.argv[2], global_dst_rank=0)
