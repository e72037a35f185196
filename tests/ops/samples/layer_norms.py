from tests.ops.table import sample

WIDE = ("float32", "float64")
SINGLE = ("float32",)

SAMPLES = [
    sample("layer", lambda m, x, w, b: m.nn.functional.layer_norm(x, w.shape, w, b), (3, 5, 37), (37,), (37,)),
    sample("layer_plain", lambda m, x: m.nn.functional.layer_norm(x, x.shape[1:], eps=0.1), (3, 5, 7), dtypes=WIDE),
    sample(
        "layer_two_dims",
        lambda m, x, w: m.nn.functional.layer_norm(x, w.shape, w).relu_(),
        (5, 7),
        (5, 7),
        dtypes=SINGLE,
    ),
    sample("layer_bad_shape", lambda m, x: m.nn.functional.layer_norm(x, (4,)), (3, 5), dtypes=SINGLE),
    sample("layer_bad_weight", lambda m, x, w: m.nn.functional.layer_norm(x, (5,), w), (3, 5), (4,), dtypes=SINGLE),
    sample("group", lambda m, x, w, b: m.nn.functional.group_norm(x, 2, w, b), (3, 6, 5, 7), (6,), (6,), empty=False),
    sample("group_plain", lambda m, x: m.nn.functional.group_norm(x, 3), (4, 9), dtypes=["float64"]),
    sample(
        "group_channels_last",
        lambda m, x: m.nn.functional.group_norm(x.contiguous(memory_format=m.channels_last), 2),
        (3, 8, 5, 7),
        dtypes=SINGLE,
        empty=False,
    ),
    sample("group_indivisible", lambda m, x: m.nn.functional.group_norm(x, 4), (3, 6, 5), dtypes=SINGLE),
    sample("rms", lambda m, x, w: m.nn.functional.rms_norm(x, w.shape, w), (3, 37), (37,)),
    sample(
        "layer_many_rows",
        lambda m, x, w, b: m.nn.functional.layer_norm(x, w.shape, w, b),
        (3, 101, 70),
        (70,),
        (70,),
        dtypes=WIDE,
        empty=False,
    ),
    sample(
        "rms_many_rows",
        lambda m, x, w: m.nn.functional.rms_norm(x, w.shape, w, 0.1),
        (301, 70),
        (70,),
        dtypes=SINGLE,
    ),
    sample("layer_long_rows", lambda m, x: m.nn.functional.layer_norm(x, x.shape[1:]), (2, 130, 130), dtypes=SINGLE),
    sample("rms_long_rows", lambda m, x: m.nn.functional.rms_norm(x, x.shape[1:]), (2, 130, 130), dtypes=SINGLE),
    sample(
        "rms_channels_last",
        lambda m, x: m.nn.functional.rms_norm(x.contiguous(memory_format=m.channels_last), x.shape[2:]),
        (3, 8, 5, 7),
        dtypes=SINGLE,
        empty=False,
    ),
    sample(
        "local_response",
        lambda m, x: m.nn.functional.local_response_norm(x, 4, 0.5),
        (2, 7, 3, 5),
        dtypes=WIDE,
        strides=False,
    ),
]
