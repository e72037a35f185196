from tests.ops.table import FLOATS, Input, sample


def convolution(name, image, weight, bias=None, function="conv2d", dtypes=FLOATS[:2], special=False, **options):
    """Whether an infinite weight times the padding is NaN is up to the kernel, so only unpadded rows get specials."""
    inputs = [Input(image, -1, 1), Input(weight, -0.3, 0.3), *([Input((bias,))] if bias else [])]

    def run(m, *tensors):
        return getattr(m.nn.functional, function)(*tensors, **options)

    return sample(name, run, *inputs, dtypes=dtypes, special=special, empty=False)


def batch_norm(m, x, weight, bias, mean, variance, training=True):
    mean, variance = mean.clone(), variance.clone()
    return m.nn.functional.batch_norm(x, mean, variance, weight, bias, training, 0.25), mean, variance


def normalized(name, function, shape, **options):
    channels = shape[1:2]
    statistics = Input(channels, differentiable=False), Input(channels, 0.5, 2, differentiable=False)
    return sample(
        name, function, shape, channels, channels, *statistics, **{"special": False, "empty": False, **options}
    )


def instance_norm(m, x, weight, bias, mean, variance):
    mean, variance = mean.clone(), variance.clone()
    return m.nn.functional.instance_norm(x, mean, variance, weight, bias), mean, variance


SAMPLES = [
    convolution("plain", (2, 17, 9, 8), (19, 17, 3, 3), 19, padding=1, dtypes=FLOATS),
    convolution("unpadded", (2, 17, 5, 6), (19, 17, 2, 3), 19, special=True),
    convolution("pointwise", (3, 70, 5, 7), (130, 70, 1, 1)),
    convolution("pointwise_strided", (2, 32, 7, 6), (64, 32, 1, 1), stride=2),
    convolution("stem", (2, 3, 19, 22), (64, 3, 7, 7), stride=2, padding=3),
    convolution("one_channel", (2, 1, 9, 9), (5, 1, 5, 5), 5),
    convolution("dilated", (2, 5, 13, 11), (7, 5, 3, 2), 7, stride=(2, 3), padding=(2, 1), dilation=(2, 3)),
    convolution("groups", (2, 18, 7, 6), (15, 6, 3, 3), 15, padding=1, groups=3),
    convolution("depthwise", (2, 37, 9, 7), (37, 1, 3, 3), 37, padding=1, groups=37, dtypes=FLOATS),
    convolution("depthwise_strided", (2, 16, 9, 10), (16, 1, 5, 5), stride=2, padding=2, groups=16),
    convolution("channel_multiplier", (2, 4, 6, 5), (12, 1, 3, 3), groups=4),
    convolution("same", (2, 3, 6, 5), (4, 3, 4, 3), padding="same"),
    convolution("unbatched", (3, 6, 5), (4, 3, 3, 3), 4, padding="valid"),
    convolution("empty_batch", (0, 3, 6, 5), (4, 3, 3, 3), 4),
    convolution("wrong_channels", (2, 3, 6, 5), (4, 2, 3, 3)),
    convolution("wrong_bias", (2, 3, 6, 5), (4, 3, 3, 3), 5),
    convolution("kernel_too_large", (2, 3, 2, 5), (4, 3, 3, 3)),
    convolution("zero_stride", (2, 3, 6, 5), (4, 3, 3, 3), stride=0),
    convolution("no_filters", (2, 3, 6, 5), (0, 3, 3, 3)),
    convolution("empty_image", (2, 3, 0, 5), (4, 3, 1, 1), padding=1),
    convolution("one_dimension", (2, 6, 21), (8, 6, 5), 8, "conv1d", stride=2, padding=2),
    convolution("three_dimensions", (2, 4, 5, 6, 4), (6, 4, 3, 2, 3), 6, "conv3d", stride=(1, 2, 1), padding=1),
    convolution("transposed", (2, 6, 5, 4), (6, 7, 4, 3), 7, "conv_transpose2d", stride=2, padding=1, output_padding=1),
    convolution(
        "transposed_groups", (2, 6, 7), (6, 2, 3), 4, "conv_transpose1d", dilation=3, output_padding=2, groups=2
    ),
    normalized("batch_norm", batch_norm, (3, 19, 5, 4), dtypes=FLOATS),
    normalized("batch_norm_rows", batch_norm, (9, 37)),
    normalized("batch_norm_evaluating", lambda m, *xs: batch_norm(m, *xs, training=False), (3, 19, 5, 4)),
    normalized("batch_norm_one_value", batch_norm, (1, 3, 1)),
    normalized("batch_norm_empty", batch_norm, (0, 3, 4), order=0),
    sample(
        "batch_norm_bare", lambda m, x: m.nn.functional.batch_norm(x, None, None, training=True), (4, 5, 7), empty=False
    ),
    normalized("instance_norm", instance_norm, (3, 5, 4, 6), dtypes=FLOATS[:2]),
]
