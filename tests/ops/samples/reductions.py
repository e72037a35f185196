import math

from tests.ops.table import EVERY_TYPE, NUMBERS, Input, sample

WIDE = ("float32", "float64")


def tied(x):
    """Few distinct values, with the gradient of the identity."""
    return x.detach().round() + (x - x.detach())


SAMPLES = [
    sample("sum", lambda m, x: x.sum(), (3, 37), dtypes=EVERY_TYPE),
    sample("sum_dims", lambda m, x: (x.sum(0), x.sum((1, 3), keepdim=True), x.sum(-1)), (5, 3, 7, 19)),
    sample("mean_large", lambda m, x: (x.mean(), x.mean(0), x.mean((0, 2)), x.mean((0, 1))), (301, 35, 41)),
    sample("mean_integer", lambda m, x: x.mean(), (3,), dtypes=["int64"]),
    sample("numpy_names", lambda m, x: (x.sum(axis=1, keepdims=True), m.max(x, axis=0)), (3, 5), dtypes=["float32"]),
    sample("prod", lambda m, x: (x.prod(), x.prod(0), m.prod(x, 1, True)), (3, 4), dtypes=[*WIDE, "int64", "bool"]),
    sample("prod_zeros", lambda m, x: tied(x).prod(1), Input((9, 4), -2, 2), dtypes=WIDE),
    sample("any_all", lambda m, x: (x.any(), x.all(0), x.any((0, 1), True), x.all(())), (3, 37), dtypes=EVERY_TYPE),
    sample("count_nonzero", lambda m, x: (x.count_nonzero(), x.count_nonzero(1)), (3, 37), dtypes=["float32", "int64"]),
    sample("nansum", lambda m, x: (x.nansum(1), x.nanmean(0), x.nanmean()), (3, 37), dtypes=WIDE),
    sample(
        "logsumexp", lambda m, x: (x.logsumexp(0), m.logsumexp(x * 50, (0, 1), True)), (3, 19), dtypes=[*WIDE, "int64"]
    ),
    sample("max", lambda m, x: (x.max(), x.max(1), m.max(x, 0, keepdim=True).values), (5, 37), dtypes=EVERY_TYPE),
    sample("min", lambda m, x: (x.min(), x.min(-1), x.min(0).indices), (5, 37), dtypes=["float32", "int64", "bool"]),
    sample(
        "max_ties", lambda m, x: (tied(x).max(), tied(x).max(1), tied(x).amin(0)), (5, 37), dtypes=WIDE, special=False
    ),
    sample("max_scalar", lambda m, x: (x.max(0), x.argmin(), x.amax(), x.softmax(0)), (), dtypes=["float32"]),
    sample("max_pair", lambda m, x, y: (m.max(x, y), x.min(other=y)), (3, 5), (5,), dtypes=["float32"]),
    sample("max_changed_in_place", lambda m, x: x.max(1).values.mul_(2), (3, 5), dtypes=["float32"]),
    sample("max_bad_dim", lambda m, x: x.max(2), (3, 5), dtypes=["float32"]),
    sample("amax", lambda m, x: (x.amax((0, 2)), x.amin(1, True)), (5, 3, 19), dtypes=WIDE),
    sample("aminmax", lambda m, x: m.aminmax(x.detach(), dim=1), (5, 19), dtypes=["float32"]),
    sample("argmax", lambda m, x: (x.argmax(), x.argmin(0), x.argmax(keepdim=True)), (5, 37), dtypes=NUMBERS),
    sample("argmax_bool", lambda m, x: x.argmax(), (5,), dtypes=["bool"]),
    sample("argmax_large", lambda m, x: (x.argmax(), x.argmin(0), x.max(1)), (2001, 41), dtypes=["float32", "int64"]),
    sample("var", lambda m, x: (x.var(), x.var(0), x.var((0, 2), False, True), x.var(False)), (5, 3, 19)),
    sample("std", lambda m, x: (x.std(), m.std(x, 1, correction=0.5, keepdim=True)), (5, 19), dtypes=WIDE),
    sample("std_constant", lambda m, x: (x * 0).std(1), (3, 5), dtypes=["float32"]),
    sample("var_mean", lambda m, x: (m.var_mean(x, 1), m.std_mean(x, 0)), (5, 19), dtypes=WIDE, special=False),
    sample("var_one_element", lambda m, x: x.var(1), (3, 1), dtypes=["float32"]),
    sample("var_integer", lambda m, x: x.var(), (3,), dtypes=["int64"]),
    sample("norm", lambda m, x: (x.norm(), x.norm(dim=0), m.norm(x, 2, -1, True)), (5, 37)),
    *(
        sample(f"norm_{p}", lambda m, x, p=p: x.norm(p, 1), (3, 19), dtypes=WIDE)
        for p in (0, 1, 3, 0.5, -1, math.inf, -math.inf)
    ),
    sample("norm_of_zeros", lambda m, x: ((x * 0).norm(), (x * 0).norm(3)), (5,), dtypes=["float32"]),
    sample("norm_integer", lambda m, x: x.norm(), (5,), dtypes=["int64"]),
    sample("dist", lambda m, x, y: (m.dist(x, y), m.nn.functional.pairwise_distance(x, y)), (3, 5), (5,), dtypes=WIDE),
    sample("cdist", lambda m, x, y: (m.cdist(x, y), m.cdist(x, y, 1)), (2, 3, 5), (4, 5), dtypes=WIDE, order=1),
    # PyTorch crashes on the gradient of an empty pdist.
    sample("pdist", lambda m, x: m.nn.functional.pdist(x), (5, 3), dtypes=WIDE, order=1, empty=False),
    sample("renorm", lambda m, x: x.renorm(2, 1, 4), (3, 7, 2), dtypes=WIDE, order=1, strides=False),
    sample("cdist_many", lambda m, x, y: m.cdist(x, y), (30, 5), (4, 5), dtypes=["float64"], special=False),
    sample(
        "normalize",
        lambda m, x: (m.nn.functional.normalize(x), m.nn.functional.normalize(x, 1, 0)),
        (3, 19),
        dtypes=WIDE,
    ),
    sample("cosine_similarity", lambda m, x, y: m.cosine_similarity(x, y), (3, 19), (1, 19), dtypes=WIDE),
]
