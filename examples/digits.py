"""Trains a small CNN on scikit-learn's handwritten digits, which need no download."""

import argparse
import sys

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import braidflow as flow
from braidflow import nn
from braidflow.utils.data import DataLoader, TensorDataset


def make_model():
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(64 * 4 * 4, 10),
    )


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or opencl")
    parser.add_argument("--epochs", type=int, default=15)
    options = parser.parse_args(arguments)
    device, epochs = options.device, options.epochs

    flow.manual_seed(0)
    digits = load_digits()
    parts = train_test_split(digits.images[:, None] / 16, digits.target, random_state=0, stratify=digits.target)
    train_images, test_images = (flow.tensor(part, dtype=flow.float32) for part in parts[:2])
    train_labels, test_labels = (flow.tensor(part) for part in parts[2:])
    loader = DataLoader(TensorDataset(train_images, train_labels), batch_size=32, shuffle=True)

    model = make_model().to(device)
    optimizer = flow.optim.AdamW(model.parameters(), lr=2e-3)
    scheduler = flow.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)

    for _ in (progress := trange(epochs, desc="training", unit="epoch")):
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
        scheduler.step()
        progress.set_postfix(loss=f"{loss.item():.4f}")

    model.eval()
    with flow.no_grad():
        accuracy = (model(test_images.to(device)).argmax(1).cpu() == test_labels).float().mean().item()
    print(f"accuracy on {len(test_labels)} held-out digits: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main(sys.argv[1:])
