from tests.ops.table import EVERY_TYPE, NUMBERS, Input, sample

POSITIVE = Input((3, 37), 0.5, 4)

SAMPLES = [
    sample("add", lambda m, x, y: x + y, (3, 37), (3, 37), dtypes=EVERY_TYPE),
    sample("add_broadcast", lambda m, x, y: m.add(x, y, alpha=2), (2, 1, 5, 19), (3, 1, 19), dtypes=NUMBERS),
    sample("add_mismatch", lambda m, x, y: x + y, (3, 4), (5,)),
    sample("add_in_place", lambda m, x, y: (x * 1).add_(y), (3, 37), (37,), dtypes=NUMBERS),
    sample("add_large", lambda m, x, y: x + y.t(), (130, 257), (257, 130)),
    sample("sub", lambda m, x, y: 2 - x - y, (3, 37), (), dtypes=EVERY_TYPE),
    sample("mul", lambda m, x, y: x * y * 2.5, (3, 37), (3, 1), dtypes=EVERY_TYPE),
    sample("mul_in_place", lambda m, x, y: (x * 2).mul_(y), (3, 37), (37,)),
    sample("true_divide", lambda m, x, y: x / y, (3, 37), POSITIVE, dtypes=NUMBERS),
    sample("neg", lambda m, x: -x, (3, 37), dtypes=NUMBERS),
    sample("sqrt", lambda m, x: x.sqrt(), POSITIVE, dtypes=NUMBERS),
    sample("rsqrt", lambda m, x: x.rsqrt(), POSITIVE, dtypes=NUMBERS),
]
