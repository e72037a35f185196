"""Serves two ONNX models from one pool of threads: a classifier, and a generator that enlarges images."""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import braidflow as flow
from braidflow import nn


def export_models(folder):
    """Untrained, since any ONNX file would do."""
    flow.manual_seed(0)
    models = {
        "classify": nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(3600, 10)),
        "enlarge": nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 12, 1), nn.PixelShuffle(2)),
    }
    paths = {name: Path(folder) / f"{name}.onnx" for name in models}
    for name, model in models.items():
        example, axes = (flow.zeros(2, 3, 32, 32),), {"images": {0: "batch"}}
        flow.onnx.export(model.eval(), example, paths[name], input_names=["images"], dynamic_axes=axes)
    return models, paths


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or opencl")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--requests", type=int, default=400)
    options = parser.parse_args(arguments)

    with tempfile.TemporaryDirectory() as folder:
        models, paths = export_models(folder)
        # The pool keeps the cores busy, so each call uses only the thread that makes it.
        predictors = {name: flow.lite.Predictor(path, options.device, threads=1) for name, path in paths.items()}

    def serve(request):
        name, images = request
        return predictors[name].run({"images": images})[0]

    random, names = np.random.default_rng(0), list(models)
    requests = [
        (names[number % 2], random.random((random.integers(1, 4), 3, 32, 32), np.float32))
        for number in range(options.requests)
    ]
    with ThreadPoolExecutor(options.workers) as pool:
        answers = list(pool.map(serve, requests))

    with flow.no_grad():
        expected = [models[name](flow.from_numpy(images)).numpy() for name, images in requests]
    error = max((np.abs(ours - theirs).max() for ours, theirs in zip(answers, expected)), default=0.0)
    print(f"{options.workers} threads answered {len(answers)} requests, all within {error:.1e} of the eager models")
    return error


if __name__ == "__main__":
    main()
