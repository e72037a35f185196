import operator

from tests.ops.table import sample

SHAPE = (3, 37)
PREDICATES = ("isnan", "isinf", "isfinite", "isposinf", "isneginf", "signbit")


def comparisons(m, x, y):
    return [getattr(operator, name)(x, y) for name in ("eq", "ne", "lt", "le", "gt", "ge")]


SAMPLES = [
    sample("tensors", lambda m, x, y: comparisons(m, x.floor(), y.floor()), SHAPE, (37,), dtypes=["float32", "uint8"]),
    sample("booleans", comparisons, SHAPE, SHAPE, dtypes=["bool"]),
    sample("reflected", lambda m, x: comparisons(m, 0.5, x), SHAPE, dtypes=["int64"]),
    sample("rounded_number", lambda m, x: m.full_like(x, 0.1) == 0.1, SHAPE),
    sample("mismatch", lambda m, x, y: x == y, (3,), (4,), dtypes=["float32"]),
    sample("predicates", lambda m, x: [getattr(m, name)(x) for name in PREDICATES], SHAPE, dtypes=["float32", "int64"]),
    sample("isreal", lambda m, x: x.isreal(), (5,), dtypes=["float32"]),
    sample(
        "isclose", lambda m, x, y: m.isclose(x, y, 0.5, 0.5), SHAPE, SHAPE, dtypes=["float32", "int64"], strides=False
    ),
    sample("isclose_nan", lambda m, x: (x.isclose(x), x.isclose(x, equal_nan=True)), SHAPE, dtypes=["float32"]),
    sample("isclose_mixed", lambda m, x: x.isclose(x.double()), (5,), dtypes=["float32"]),
    sample("isclose_negative", lambda m, x: x.isclose(x, -1), (5,), dtypes=["float32"]),
    sample(
        "allclose", lambda m, x: (m.allclose(x, x + 1e-9), x.allclose(x + 1)), SHAPE, dtypes=["float32"], meta=False
    ),
    sample("equal", lambda m, x: (x.equal(x), x.equal(x + 1), x.equal(x.t())), SHAPE, dtypes=["float32"], meta=False),
]
