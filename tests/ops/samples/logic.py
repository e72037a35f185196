from tests.ops.table import Input, sample

SHAPE = (3, 37)
COUNTS = Input((37,), -2, 70)

SAMPLES = [
    sample(
        "logical",
        lambda m, x, y: (m.logical_and(x, y), x.logical_or(y), x.logical_xor(y), x.logical_not()),
        SHAPE,
        Input((37,), dtype="int64"),
        dtypes=["float32", "bool"],
    ),
    sample("bitwise", lambda m, x, y: (x & y, x | y, x ^ y, ~x, 5 & x), SHAPE, (37,), dtypes=["int64", "bool"]),
    sample("bitwise_floats", lambda m, x: x & x, (5,), dtypes=["float32"]),
    sample("shifts", lambda m, x, n: (x << n, x >> n), SHAPE, COUNTS, dtypes=["int64", "int8", "uint8"]),
    sample("shift_numbers", lambda m, x: (x << 3, 64 >> x), SHAPE, dtypes=["int32"]),
]
