"""Fine-tunes a pretrained ResNet-18 on a folder of images, then exports, quantizes and serves it.

The folder has train/ and test/, each with a folder of images for each class. The program needs the `dist` and `onnx`
extras, Pillow, timm and torchvision. If it is killed, run it again, on any number of ranks: it resumes.

    braidflow launch --mock-torch -n 2 examples/fine_tune.py images/ --output run/
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import timm
from torchvision import transforms
from torchvision.datasets import ImageFolder

import braidflow as flow
from braidflow import nn
from braidflow.distributed import checkpoint
from braidflow.sbp import broadcast, split
from braidflow.utils.data import DataLoader, DistributedSampler


class Step(nn.Graph):
    def __init__(self, model, rate, steps):
        super().__init__()
        self.model = model
        optimizer = flow.optim.AdamW(model.parameters(), lr=rate)
        self.add_optimizer(optimizer, lr_sch=flow.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps))
        self.config.enable_amp(True, dtype=flow.bfloat16)

    def build(self, images, labels):
        loss = nn.functional.cross_entropy(self.model(images), labels)
        loss.backward()
        return loss


def read_folder(folder, size):
    normalize = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    return ImageFolder(folder, transforms.Compose([transforms.Resize((size, size)), transforms.ToTensor(), normalize]))


def train(model, dataset, options):
    """Every rank loads its share of each batch. The model comes back as an ordinary one."""
    ranks, sampler = flow.placement.all("cpu"), DistributedSampler(dataset)
    share = options.batch_size // flow.env.get_world_size()
    loader = DataLoader(dataset, share, sampler=sampler, num_workers=options.workers, drop_last=True)
    step = Step(model.to_global(ranks, broadcast), options.rate, options.epochs * len(loader))

    state, folder = {"step": step, "epoch": 0}, options.output / "checkpoint"
    if (folder / "index.json").exists():
        checkpoint.load(state, checkpoint_id=folder)
    for epoch in range(state["epoch"] + 1, options.epochs + 1):
        sampler.set_epoch(epoch)
        losses = [step(*(part.to_global(ranks, split(0)) for part in batch)) for batch in loader]
        loss = flow.stack(losses).mean().item()
        checkpoint.save({"step": step, "epoch": epoch}, checkpoint_id=folder)
        if flow.env.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss:.4f}", flush=True)
    return model.to_local()


def accuracy(classify, batches):
    def count_correct(batch):
        images, labels = batch
        return (classify(images).argmax(1) == labels).sum()

    with ThreadPoolExecutor(4) as pool:
        return sum(pool.map(count_correct, batches)) / sum(len(labels) for _, labels in batches)


def deploy(model, training, test, options):
    batches = [(images.numpy(), labels.numpy()) for images, labels in DataLoader(test, options.batch_size)]
    model.eval().requires_grad_(False)
    print(f"trained model: {accuracy(lambda images: model(flow.tensor(images)).numpy(), batches):.1%}")

    floats, integers = options.output / "float32.onnx", options.output / "int8.onnx"
    example = flow.tensor(batches[0][0])
    flow.onnx.export(model, (example,), floats, input_names=["images"], dynamic_axes={"images": {0: "batch"}})
    typical = islice(DataLoader(training, options.batch_size, shuffle=True), 8)
    flow.lite.quantize(floats, (images.numpy() for images, _ in typical), integers)

    for device in options.devices:
        for path in floats, integers:
            with flow.lite.Predictor(path, device, threads=1) as predictor:
                score = accuracy(lambda images: predictor.run({"images": images})[0], batches)
            print(f"{path.name} on {device}: {score:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("--output", type=Path, default=Path("run"), help="for the checkpoint and the ONNX files")
    parser.add_argument("--size", type=int, default=224, help="the side that images are resized to")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32, help="of all the ranks together")
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--workers", type=int, default=2, help="loader processes for each rank")
    parser.add_argument("--devices", nargs="+", default=["cpu"], help="where to serve, such as: cpu opencl")
    options = parser.parse_args()

    flow.manual_seed(0)
    training, test = (read_folder(options.images / name, options.size) for name in ["train", "test"])
    if options.batch_size % flow.env.get_world_size() or not 0 < options.batch_size <= len(training):
        parser.error(f"--batch-size must be a multiple of the number of ranks, and at most {len(training)}")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(training.classes))
    model = train(model, training, options)
    if flow.env.get_rank() == 0:
        deploy(model, training, test, options)


if __name__ == "__main__":
    main()
