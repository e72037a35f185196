"""Halves the batch until a training step fits in memory. Try it with BRAIDFLOW_MEMORY_LIMIT=512MB."""

import argparse

import braidflow as flow


def train_step(model, optimizer, batch):
    images, labels = flow.randn(batch, 3, 224, 224), flow.randint(1000, (batch,))
    optimizer.zero_grad()
    loss = flow.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=256, help="the first size to try")
    batch = parser.parse_args().batch
    model = flow.models.resnet18()
    optimizer = flow.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    while batch > 0:
        try:
            loss = train_step(model, optimizer, batch)
        except flow.OutOfMemoryError as error:
            print(f"batch {batch}: {error}")
            batch //= 2
        else:
            print(f"batch {batch} fits: loss {loss:.3f}, {flow.memory.allocated() >> 20} MiB held between steps")
            return
    raise SystemExit("not even one image fits; raise BRAIDFLOW_MEMORY_LIMIT")


if __name__ == "__main__":
    main()
