"""Trains a CNN on Fashion-MNIST (Zalando Research, MIT licence). Debian's dataset-fashion-mnist has the files."""

import argparse
import gzip
from pathlib import Path

import numpy as np
from tqdm import tqdm

import braidflow as flow
from braidflow import nn
from braidflow.utils.data import DataLoader, TensorDataset


def read_idx(path):
    """An IDX file of bytes: four bytes that end with the rank, the big-endian sizes, then the values."""
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def read_split(folder, split):
    images = flow.tensor(read_idx(folder / f"{split}-images-idx3-ubyte.gz")).unsqueeze(1) / 255
    return TensorDataset(images, flow.tensor(read_idx(folder / f"{split}-labels-idx1-ubyte.gz"), dtype=flow.long))


def block(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)


@flow.no_grad()
def evaluate(model, dataset):
    model.eval()
    correct = sum((model(images).argmax(1) == labels).sum() for images, labels in DataLoader(dataset, batch_size=500))
    return correct.item() / len(dataset)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=0, help="loader processes")
    parser.add_argument("--save", type=Path, help="where to write the trained weights")
    options = parser.parse_args(arguments)
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        train, test = read_split(options.data, "train"), read_split(options.data, "t10k")
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing: install dataset-fashion-mnist, or give its folder with --data")

    flow.manual_seed(0)
    loader = DataLoader(train, batch_size=128, shuffle=True, num_workers=options.workers)
    model = nn.Sequential(
        *block(1, 32),
        *block(32, 64),
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 128),
        nn.ReLU(),
        nn.Dropout(0.25),
        nn.Linear(128, 10),
    )
    optimizer = flow.optim.AdamW(model.parameters())
    scheduler = flow.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=options.epochs * len(loader))

    for epoch in range(1, options.epochs + 1):
        model.train()
        for images, labels in tqdm(loader, desc=f"epoch {epoch}", leave=False):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            scheduler.step()
        accuracy = evaluate(model, test)
        print(f"epoch {epoch}: test accuracy {accuracy:.2%}")
    if options.save:
        flow.save(model.state_dict(), options.save)
    return accuracy


if __name__ == "__main__":
    main()
