from tests.ops.table import Input, sample

DIVIDEND, DIVISOR = Input((3, 37), -20, 20), Input((37,), 1, 5)
TYPES = ["float32", "float64", "int64", "uint8"]
FUNCTIONS = {
    "true": lambda m, x, y: m.div(x, y),
    "floor": lambda m, x, y: m.div(x, y, rounding_mode="floor"),
    "trunc": lambda m, x, y: m.divide(x, y, rounding_mode="trunc"),
    "remainder": lambda m, x, y: x % y,
    "fmod": lambda m, x, y: m.fmod(x, y),
}

SAMPLES = [
    *(
        sample(name, lambda m, x, y, own=own: (own(m, x, y), own(m, x, -y)), DIVIDEND, DIVISOR, dtypes=TYPES)
        for name, own in FUNCTIONS.items()
    ),
    sample("numbers", lambda m, y: (y // 2, 7 // y, y % -3, 7.5 % y), DIVISOR, dtypes=["float32", "int32"], order=0),
    sample("by_zero", lambda m, x: x // 0, DIVIDEND, dtypes=["int64", "float32"]),
    sample("by_zeros", lambda m, x: x % (x * 0), DIVIDEND, dtypes=["int64", "float32"]),
    sample("unknown_mode", lambda m, x: x.div(2, rounding_mode="up"), (5,), dtypes=["float32"]),
]
