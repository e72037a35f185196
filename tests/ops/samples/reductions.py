from tests.ops.table import EVERY_TYPE, sample

SAMPLES = [
    sample("sum", lambda m, x: x.sum(), (3, 37), dtypes=EVERY_TYPE),
    sample("sum_dims", lambda m, x: (x.sum(0), x.sum((1, 3), keepdim=True), x.sum(-1)), (5, 3, 7, 19)),
    sample("mean_large", lambda m, x: (x.mean(), x.mean(0), x.mean((0, 2)), x.mean((0, 1))), (301, 35, 41)),
    sample("mean_integer", lambda m, x: x.mean(), (3,), dtypes=["int64"]),
]
