from tests.ops.table import sample

WIDE = ("float32", "float64")

SAMPLES = [
    sample("softmax", lambda m, x: (x.softmax(-1), m.softmax(x, 1)), (3, 5, 83)),
    sample("log_softmax", lambda m, x: (x.log_softmax(-1), m.nn.functional.log_softmax(x, 0)), (3, 5, 83)),
    sample("many_tasks", lambda m, x: (x.softmax(1), x.log_softmax(2)), (9, 31, 150), dtypes=["float32"]),
    sample("large_scores", lambda m, x: ((x + 1e4).softmax(1), (x + 1e4).log_softmax(1)), (3, 19), dtypes=WIDE),
    sample("one_class", lambda m, x: x.softmax(1), (3, 1, 5), dtypes=["float32"]),
    sample("softmin", lambda m, x: m.nn.functional.softmin(x, 1, dtype=m.float64), (3, 5), dtypes=["float32", "int64"]),
    sample("integer", lambda m, x: x.softmax(0), (3,), dtypes=["int64"], empty=False),
    sample("bad_dim", lambda m, x: x.softmax(1), (3,), dtypes=["float32"]),
]
