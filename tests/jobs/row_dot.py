"""A user's operator: what `braidflow op new` writes, filled in."""

import numpy as np

from braidflow import opkit


def infer(x, y, scale):
    if x.ndim != 2 or x.shape != y.shape:
        raise ValueError(f"row_dot: x and y must be matrices of one shape, not {x.shape} and {y.shape}")
    return x.shape[:1]


def tiling(hardware, x, y, scale):
    rows, width = x.shape
    return hardware.cut(rows, 2 * width * x.dtype.itemsize, width=width, scale=scale)


def kernel(block, x, y, score, tiling):
    for start, stop in block.passes():
        for row in block.range(start, stop):
            total = block.variable(0, opkit.float32, block.lanes)
            for at, mask in block.vectors(row * tiling.width, (row + 1) * tiling.width):
                total.value += x.load(at, mask) * y.load(at, mask)
            score[row] = opkit.math.lane_sum(total.value) * tiling.scale


def reference(x, y, scale):
    return (x.astype(np.float64) * y).sum(1) * scale


def cases(random):
    for shape in [(100, 33), (7, 3), (0, 4), (4, 0)]:
        yield {"x": random.standard_normal(shape), "y": random.standard_normal(shape), "scale": 0.5}


row_dot = opkit.Operator(
    "row_dot",
    vendor="shop",
    inputs=[opkit.Input("x", opkit.float32), opkit.Input("y", opkit.float32)],
    outputs=[opkit.Output("score", opkit.float32)],
    attributes=[opkit.Attribute("scale", "float", 1.0)],
    infer=infer,
    tiling=tiling,
    kernel=kernel,
    gradient=[lambda grad, y, scale: grad[:, None] * y * scale, lambda grad, x, scale: grad[:, None] * x * scale],
    labels=lambda x, y, scale: "ab,ab->a",
    reference=reference,
    cases=cases,
)
