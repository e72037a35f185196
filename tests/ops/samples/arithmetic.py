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
    sample("sub_alpha", lambda m, x, y: m.sub(x, y, alpha=3), (3, 37), (37,), dtypes=("float32", "int64", "bool")),
    sample("add_float_alpha", lambda m, x: x.add(x, alpha=0.5), (5,), dtypes=["int64"]),
    sample("rsub", lambda m, x, y: m.rsub(x, y, alpha=2), (3, 37), (37,), dtypes=["float32", "int64"]),
    sample("positive", lambda m, x: +x, (5,), dtypes=["float32", "bool"]),
    sample("reciprocal", lambda m, x: x.reciprocal(), POSITIVE, dtypes=["float32", "float64", "int64"]),
    sample("sign", lambda m, x: x.sign(), (3, 37), dtypes=EVERY_TYPE),
    sample("abs", lambda m, x: abs(x), (3, 37), dtypes=NUMBERS),
    sample("copysign", lambda m, x, y: m.copysign(x, y), (3, 37), (37,), dtypes=["float32", "int64"]),
    sample("lerp", lambda m, x, y, w: m.lerp(x, y, w), (3, 37), (37,), Input((3, 1), 0, 1)),
    sample("lerp_number", lambda m, x, y: x.lerp(y, 0.9), (3, 37), (37,), dtypes=["float32"]),
    sample("lerp_mixed", lambda m, x: x.lerp(x.double(), 0.5), (5,), dtypes=["float32"], empty=False),
    sample("addcmul", lambda m, x, y, z: m.addcmul(x, y, z, value=2), (3, 37), (37,), (3, 1), dtypes=NUMBERS),
    sample("addcdiv", lambda m, x, y, z: m.addcdiv(x, y, z, value=-0.3), (3, 37), (37,), POSITIVE, dtypes=NUMBERS),
]
