from tests.ops.table import EVERY_TYPE, Input, sample

SHAPE, MASK = (3, 37), Input((37,), dtype="bool")
FLOAT, BOTH = ["float32"], ["float32", "float64", "int64"]


def whole(x):
    """Whole numbers, so that there are ties, with the gradient of x."""
    return x + (x.floor() - x).detach()


SAMPLES = [
    sample("where", lambda m, c, x, y: m.where(c, x, y), MASK, SHAPE, (3, 1), dtypes=EVERY_TYPE),
    sample("where_numbers", lambda m, c, x: (m.where(c, 1, 0.5), x.where(c, 2.5)), MASK, SHAPE, dtypes=BOTH),
    sample("where_float_condition", lambda m, x: m.where(x, x, x), (5,), dtypes=FLOAT),
    sample("where_indices", lambda m, x: m.where(x > 0), SHAPE, dtypes=FLOAT, meta=False, strides=False),
    sample("masked_fill", lambda m, x, c: x.masked_fill(c, 2.5), SHAPE, MASK, dtypes=EVERY_TYPE),
    sample("masked_fill_tensor", lambda m, x, c, v: x.masked_fill(c, v), SHAPE, MASK, (), dtypes=FLOAT),
    sample("masked_fill_overflow", lambda m, x, c: x.masked_fill(c, -1e9), SHAPE, MASK, dtypes=["float16", "int8"]),
    sample("masked_fill_float_mask", lambda m, x: x.masked_fill(x, 0), (5,), dtypes=FLOAT),
    sample("masked_fill_vector", lambda m, x, c: x.masked_fill(c, x), (37,), MASK, dtypes=FLOAT),
    *(
        sample(name, lambda m, x, y, name=name: getattr(m, name)(whole(x), whole(y)), SHAPE, (37,), dtypes=FLOAT)
        for name in ("maximum", "minimum", "fmax", "fmin", "clamp_min", "clamp_max")
    ),
    sample("maximum_types", lambda m, x, y: m.maximum(x, y), SHAPE, SHAPE, dtypes=["uint8", "bool", "bfloat16"]),
    sample("clamp", lambda m, x: (x.clamp(-1, 2), x.clip(max=0.5), x.clamp(2, 1)), SHAPE, dtypes=BOTH),
    sample("clamp_ties", lambda m, x: whole(x).clamp(-1, 1), SHAPE, dtypes=FLOAT),
    sample("clamp_tensors", lambda m, x, a, b: m.clamp(x, a, b), SHAPE, (37,), (3, 1), dtypes=BOTH),
    sample("clamp_nan", lambda m, x: x.clamp(min=float("nan")), (5,), dtypes=FLOAT),
    sample("clamp_nothing", lambda m, x: x.clamp(), (5,), dtypes=FLOAT),
    sample("clamp_overflow", lambda m, x: x.clamp(0, 300), (5,), dtypes=["uint8"]),
    sample("nan_to_num", lambda m, x: (x.nan_to_num(), x.nan_to_num(1, 2, 3)), SHAPE, dtypes=[*BOTH, "float16"]),
    sample("heaviside", lambda m, x, y: m.heaviside(x.floor(), y), SHAPE, (37,), dtypes=BOTH, order=0),
]
