from tests.ops.samples.pooling import IMAGES, SEQUENCES, VOLUMES, WIDE, WIDE_FLOATS, call, channels_last, row
from tests.ops.table import FLOATS, Input, sample

PLANE_GRID, VOLUME_GRID = Input((2, 4, 11, 2), -2.5, 2.5), Input((2, 4, 1, 9, 3), -1.6, 1.6)


def resize(name, input, *arguments, dtypes=WIDE_FLOATS, special=True, **keywords):
    return row(name, call("interpolate", *arguments, **keywords), input, dtypes, special=special)


def sampled(input, grid, *arguments):
    def function(m, x, points):
        return m.nn.functional.grid_sample(x, points, *arguments)

    name = "_".join(map(str, ["grid_sample", len(input), *arguments]))
    # PyTorch cannot differentiate it twice, and leaves points that are not finite unspecified.
    return sample(name, function, input, grid, dtypes=("float64", "float32"), order=1, special=False)


SAMPLES = [
    resize("nearest_doubled", WIDE, scale_factor=2, dtypes=(*FLOATS, "uint8")),
    resize("nearest_size", SEQUENCES, 10),
    resize("nearest_volume", VOLUMES, scale_factor=(1.7, 0.5, 2.5)),
    resize("nearest_nearly_whole", IMAGES, scale_factor=(1.1, 2.1)),
    resize("nearest_exact", IMAGES, (14, 5), mode="nearest-exact"),
    resize("linear", SEQUENCES, scale_factor=1.7, mode="linear"),
    resize("linear_recomputed", SEQUENCES, scale_factor=0.4, mode="linear", recompute_scale_factor=True),
    resize("bilinear", WIDE, (12, 4), mode="bilinear", dtypes=FLOATS, special=False),
    resize("bilinear_corners", IMAGES, (1, 13), mode="bilinear", align_corners=True, special=False),
    resize("bilinear_antialiased", IMAGES, (4, 11), mode="bilinear", antialias=True, special=False),
    resize("trilinear", VOLUMES, (7, 4, 9), mode="trilinear", special=False),
    resize("bicubic", IMAGES, scale_factor=(1.6, 0.7), mode="bicubic", special=False),
    resize("bicubic_corners", IMAGES, (5, 17), mode="bicubic", align_corners=True, special=False),
    resize("bicubic_antialiased", IMAGES, (3, 13), mode="bicubic", antialias=True, special=False),
    resize("lanczos", IMAGES, (4, 13), mode="lanczos", antialias=True, special=False),
    resize("lanczos_aliased", IMAGES, 4, mode="lanczos"),
    row("area", call("interpolate", scale_factor=0.6, mode="area"), IMAGES, empty=False),
    row("nearest_channels_last", channels_last(call("interpolate", (5, 12))), IMAGES),
    resize("resize_without_size", IMAGES),
    resize("resize_with_both", IMAGES, 4, 2.0),
    resize("resize_to_nothing", IMAGES, 0),
    resize("resize_three_sizes", IMAGES, (2, 2, 2)),
    resize("resize_fractional_size", IMAGES, (2.5, 2.5)),
    resize("resize_wrong_mode", IMAGES, 4, mode="linear"),
    resize("nearest_corners", IMAGES, 4, align_corners=True),
    *(
        sampled((2, 3, 5, 7), PLANE_GRID, mode, padding, corners)
        for mode in ("bilinear", "nearest", "bicubic")
        for padding, corners in (("zeros", False), ("border", True), ("reflection", False), ("reflection", True))
    ),
    sampled((2, 8, 5, 6, 7), VOLUME_GRID, "bilinear", "zeros", True),
    sampled((2, 8, 5, 1, 7), VOLUME_GRID, "nearest", "reflection", False),
    sampled(VOLUMES, VOLUME_GRID, "bicubic", "zeros", True),
    sampled(IMAGES, VOLUME_GRID, "bilinear", "zeros", True),
    sampled(IMAGES, PLANE_GRID, "bilinear", "wrap", True),
    row("affine_grid", call("affine_grid", (4, 1, 5, 6), False), (4, 2, 3), special=False),
    row("affine_grid_volume", call("affine_grid", (2, 1, 5, 6, 7), True), (2, 3, 4), special=False),
    row("affine_grid_wrong_theta", call("affine_grid", (2, 1, 5, 6), True), (2, 3, 4)),
]
