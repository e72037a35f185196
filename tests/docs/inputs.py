"""What a page expects its reader to have. A function writes files, and may return names for the page's code."""

import shutil
from pathlib import Path

import numpy as np

import braidflow as flow
from braidflow import nn


def onnx_model():
    flow.manual_seed(0)
    layers = nn.Conv2d(3, 16, 8, 8), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    images = flow.randn(16, 3, 224, 224)
    model, axes = nn.Sequential(*layers, nn.Linear(16, 10)), {"images": {0: "batch"}}
    flow.onnx.export(model, (images[:2],), "model.onnx", input_names=["images"], dynamic_axes=axes)
    np.save("image.npy", images[:1].numpy())
    np.savez("samples.npz", images=images.numpy())


def image_folder():
    from PIL import Image

    random = np.random.default_rng(0)
    for name, colour in [("cats", 0), ("dogs", 2)] if flow.env.get_rank() == 0 else []:
        (folder := Path("images/train", name)).mkdir(parents=True)
        for number in range(8):
            pixels = random.integers(0, 100, (40, 48, 3), np.uint8)
            pixels[..., colour] += 150
            Image.fromarray(pixels).save(folder / f"{number}.jpg")
    flow.comm.barrier()


def pytorch_program():
    Path("train.py").write_text("import torch\n\nassert torch.nn.Linear(2, 3)(torch.ones(2)).shape == (3,)\n")
    Path("models").mkdir()
    shutil.copy("train.py", "models/layers.py")


def op_tools():
    from braidflow.ops.families import unary
    from tests.ops.table import sample

    return {"unary": unary, "sample": sample}


INPUTS = {
    "CONTRIBUTING.md": op_tools,
    "docs/fine-tuning.md": image_folder,
    "docs/migrating.md": pytorch_program,
    "docs/optimizing.md": onnx_model,
    "docs/quantization.md": onnx_model,
    "docs/serving.md": onnx_model,
}
