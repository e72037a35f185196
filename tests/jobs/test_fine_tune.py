"""Runs examples/fine_tune.py on PNG files: it is killed on two ranks, and resumes on one."""

import gzip
import os
import re
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from tests.distributed.ranks import run_job
from tests.libraries.children import LIBRARIES

FASHION = Path("/usr/share/datasets/fashion-mnist")
CLASSES = {1: "trouser", 4: "coat", 8: "bag", 9: "boot"}
BRAIDFLOW = [sys.executable, "-m", "braidflow"]
# Rank 1 gets SIGKILL at its tenth step, which is in the second epoch.
DOOMED = """
import itertools, os, runpy, signal
import braidflow as flow

call, steps = flow.nn.Graph.__call__, itertools.count(1)

def step(*arguments):
    loss = call(*arguments)
    if next(steps) == 10 and flow.env.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return loss

flow.nn.Graph.__call__ = step
runpy.run_path("examples/fine_tune.py", run_name="__main__")
"""


def write_images(folder, split, count):
    labels = np.frombuffer(gzip.decompress((FASHION / f"{split}-labels-idx1-ubyte.gz").read_bytes())[8:1008], np.uint8)
    with gzip.open(FASHION / f"{split}-images-idx3-ubyte.gz") as file:
        images = np.frombuffer(file.read(16 + 1000 * 28 * 28), np.uint8, offset=16).reshape(-1, 28, 28)
    for label, name in CLASSES.items():
        (folder / name).mkdir(parents=True)
        for number, image in enumerate(images[labels == label][:count]):
            Image.fromarray(image).save(folder / name / f"{number}.png")


def test_the_whole_job(tmp_path):
    write_images(tmp_path / "train", "train", 64)
    write_images(tmp_path / "test", "t10k", 16)
    (tmp_path / "doomed.py").write_text(DOOMED)
    arguments = [tmp_path, "--output", tmp_path / "run", "--size", "32", "--devices", "cpu", "opencl"]
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(LIBRARIES)]))

    launch = [*BRAIDFLOW, "launch", "--mock-torch", "-n", "2", tmp_path / "doomed.py"]
    killed = run_job([*launch, *arguments], timeout=900, check=False, PYTHONPATH=paths)
    assert killed.returncode and "rank 1 ended without warning" in killed.stderr, killed.stderr
    assert not killed.survivors, "loader workers end with their ranks"
    resumed = run_job([*BRAIDFLOW, "run", "examples/fine_tune.py", *arguments], timeout=900, PYTHONPATH=paths)

    before, after = (dict(re.findall(r"epoch (\d): loss (\S+)", job.stdout)) for job in (killed, resumed))
    assert (list(before), list(after)) == (["1"], ["2", "3"])
    assert float(before["1"]) > float(after["2"]) > float(after["3"])
    scores = {name: float(score) for name, score in re.findall(r"(.+): (\S+)%", resumed.stdout)}
    assert scores["trained model"] > 65, "chance is 25%"
    for device in ["cpu", "opencl"]:
        # An image is 1.6% of the test set.
        assert abs(scores[f"float32.onnx on {device}"] - scores["trained model"]) < 2
        assert abs(scores[f"int8.onnx on {device}"] - scores["trained model"]) < 7
    assert (tmp_path / "run" / "int8.onnx").stat().st_size < (tmp_path / "run" / "float32.onnx").stat().st_size / 3
