from tests.ops.table import FLOATS, NUMBERS, Input, sample

SEQUENCES, IMAGES, VOLUMES = (2, 5, 23), (2, 19, 9, 8), (2, 3, 5, 6, 7)
# Whole blocks of channels, and a tail.
WIDE = (2, 83, 7, 6)
WIDE_FLOATS = ("float32", "float64")


def call(name, *arguments, **keywords):
    return lambda m, x: getattr(m.nn.functional, name)(x, *arguments, **keywords)


def row(name, function, input, dtypes=WIDE_FLOATS, **options):
    return sample(name, function, input, dtypes=dtypes, **options)


def channels_last(function):
    return lambda m, x: function(m, x.contiguous(memory_format=m.channels_last))


def unpooled(rank, *arguments, **keywords):
    def function(m, x):
        pooled = call(f"max_pool{rank}d", *arguments, return_indices=True)(m, x)
        return getattr(m.nn.functional, f"max_unpool{rank}d")(*pooled, *arguments, **keywords)

    return function


SAMPLES = [
    row("max_pool1d", call("max_pool1d", 3, 2, 1, 2, True, True), SEQUENCES),
    row("max_pool2d", call("max_pool2d", 3, 2, 1), WIDE, NUMBERS),
    row("max_pool2d_indices", call("max_pool2d", (3, 2), (2, 1), (1, 0), (2, 3), True, True), IMAGES, FLOATS),
    row("max_pool2d_dilated", call("max_pool2d", 3, (2, 3), 1, (2, 2)), IMAGES),
    row("max_pool2d_ties", lambda m, x: call("max_pool2d", 3, 1, 1, return_indices=True)(m, x.relu()), IMAGES),
    row("max_pool2d_unbatched", call("max_pool2d", 2), (3, 9, 8)),
    row("max_pool2d_channels_last", channels_last(call("max_pool2d", 2, return_indices=True)), IMAGES),
    row("max_pool2d_large_window", call("max_pool2d", 17, 2), (1, 3, 20, 21)),
    row("max_pool2d_then_view", lambda m, x: call("max_pool2d", 2)(m, x).view(2, -1), IMAGES, empty=False),
    row("max_pool2d_then_in_place", lambda m, x: call("max_pool2d", 2)(m, x).relu_(), IMAGES),
    row("max_pool3d", call("max_pool3d", (2, 3, 2), 2, 1, ceil_mode=True), VOLUMES),
    row("max_pool_too_small", call("max_pool2d", 10), IMAGES),
    row("max_pool_much_padding", call("max_pool2d", 3, 1, 2), IMAGES),
    row("max_pool_zero_stride", call("max_pool2d", 3, 0), IMAGES),
    row("max_pool_three_sizes", call("max_pool2d", (2, 2, 2)), IMAGES),
    row("max_pool_matrix", call("max_pool2d", 2), (4, 4)),
    row("avg_pool1d", call("avg_pool1d", 4, 3, 2, True, False), SEQUENCES),
    row("avg_pool2d", call("avg_pool2d", 3, 2, 1), WIDE, (*FLOATS, "int64")),
    row("avg_pool2d_ceil", call("avg_pool2d", (2, 3), (2, 2), (0, 1), True), IMAGES),
    row("avg_pool2d_divisor", call("avg_pool2d", 2, 3, divisor_override=-5), (3, 9, 8)),
    row("avg_pool2d_channels_last", channels_last(call("avg_pool2d", 2)), IMAGES),
    row("avg_pool3d", call("avg_pool3d", 3, (1, 2, 3), 1, True, False), VOLUMES),
    row("avg_pool3d_large_kernel", call("avg_pool3d", 6, 1, 1), VOLUMES),
    row("avg_pool_zero_divisor", call("avg_pool2d", 2, divisor_override=0), IMAGES),
    # Without channels, PyTorch's backward pass refuses what its forward pass took.
    row("adaptive_avg_pool1d", call("adaptive_avg_pool1d", 7), SEQUENCES, empty=False),
    row("adaptive_avg_pool2d", call("adaptive_avg_pool2d", (4, None)), IMAGES, FLOATS, empty=False),
    row("adaptive_avg_pool2d_no_channels", call("adaptive_avg_pool2d", 2), (2, 0, 4, 4), order=0),
    row("adaptive_avg_pool2d_global", call("adaptive_avg_pool2d", 1), WIDE, FLOATS),
    row("adaptive_avg_pool2d_larger", call("adaptive_avg_pool2d", (13, 20)), (3, 9, 8), empty=False),
    row("adaptive_avg_pool3d", call("adaptive_avg_pool3d", (2, 4, 3)), VOLUMES),
    row("adaptive_avg_pool_negative", call("adaptive_avg_pool2d", -1), IMAGES),
    row("adaptive_max_pool1d", call("adaptive_max_pool1d", 5, True), SEQUENCES),
    row("adaptive_max_pool2d", call("adaptive_max_pool2d", (4, 11)), IMAGES, FLOATS),
    row("adaptive_max_pool3d", call("adaptive_max_pool3d", (2, None, 3), True), VOLUMES),
    row("lp_pool1d", call("lp_pool1d", 2, 3, 2, True), SEQUENCES),
    row("lp_pool2d", call("lp_pool2d", 1.5, (2, 3)), Input(IMAGES, 0.5, 3)),
    row("lp_pool2d_zeros", lambda m, x: call("lp_pool2d", 2, 2)(m, x.relu()), IMAGES, order=1),
    row("lp_pool2d_infinity", call("lp_pool2d", float("inf"), 2), IMAGES),
    row("lp_pool3d", call("lp_pool3d", 2, 2), VOLUMES),
    row("max_unpool1d", unpooled(1, 2, output_size=(23,)), SEQUENCES, empty=False),
    row("max_unpool2d", unpooled(2, 3, 2, 1, output_size=IMAGES), IMAGES, empty=False),
    row("max_unpool3d", unpooled(3, 2), (2, 3, 4, 6, 8)),
    row("max_unpool_far_size", unpooled(2, 2, output_size=(20, 20)), IMAGES, empty=False),
]
