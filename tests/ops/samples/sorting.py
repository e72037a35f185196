from tests.ops.table import EVERY_TYPE, Input, sample

WIDE = ("float32", "float64")
SINGLE = ("float32",)
MIXED = ("float32", "int64")

SAMPLES = [
    sample("cumsum", lambda m, x: (x.cumsum(0), m.cumsum(x, -1)), (3, 19), dtypes=EVERY_TYPE),
    sample("cumsum_in_place", lambda m, x: (x * 2).cumsum_(1), (3, 5), dtypes=SINGLE),
    sample("cumprod", lambda m, x: (x.cumprod(0), x.cumprod(1)), (3, 7), dtypes=[*WIDE, "int64"]),
    sample("cumprod_zeros", lambda m, x: (x.detach().round() + (x - x.detach())).cumprod(1), (9, 6), dtypes=WIDE),
    sample("logcumsumexp", lambda m, x: (x * 20).logcumsumexp(1), (3, 7), dtypes=["float64"], order=1),
    sample("cummax", lambda m, x: (x.cummax(1), x.cummin(0)), (5, 19), dtypes=[*MIXED, "bfloat16"]),
    sample(
        "diff",
        lambda m, x, y: (x.diff(), m.diff(x, 2, 0, prepend=y)),
        (3, 7),
        (2, 7),
        dtypes=[*MIXED, "bool"],
        strides=False,
    ),
    sample("scalar", lambda m, x: (x.cumsum(0), x.sort(), x.topk(1), x.median(0), x.quantile(0.5)), (), dtypes=SINGLE),
    sample(
        "sort",
        lambda m, x: (x.sort(stable=True), x.sort(dim=0, descending=True, stable=True)),
        (5, 37),
        dtypes=EVERY_TYPE,
    ),
    sample("argsort", lambda m, x: (x.argsort(dim=1, descending=True, stable=True), x.msort()), (5, 7), dtypes=SINGLE),
    sample(
        "topk", lambda m, x: (x.topk(3), x.topk(2, 0, largest=False), x.topk(0)), (5, 37), dtypes=WIDE, special=False
    ),
    sample("topk_values", lambda m, x: (x.topk(4).values, x.kthvalue(36).values), (5, 37), dtypes=[*MIXED, "bfloat16"]),
    sample("topk_too_many", lambda m, x: x.topk(6), (5,), dtypes=SINGLE),
    sample("kthvalue", lambda m, x: (x.kthvalue(2), x.kthvalue(5, 0, True)), (5, 7), dtypes=WIDE, special=False),
    sample("median", lambda m, x: (x.median(), x.median(1), x.median(0, True)), (5, 8), dtypes=MIXED),
    sample("nanmedian", lambda m, x: (x.nanmedian(), x.nanmedian(1)), (5, 8), dtypes=SINGLE),
    sample("mode", lambda m, x: (x.mode(), x.mode(0, True)), (5, 13), dtypes=["int64", "float32"]),
    *(
        sample(
            f"quantile_{how}",
            lambda m, x, q, how=how: (x.quantile(0.3, interpolation=how), x.quantile(q, 0, True, interpolation=how)),
            (6, 7),
            Input((3,), 0, 1, differentiable=False),
            dtypes=SINGLE,
            strides=False,
        )
        for how in ("linear", "lower", "higher", "midpoint", "nearest")
    ),
    sample("nanquantile", lambda m, x: x.nanquantile(0.6, 1), (6, 7), dtypes=WIDE),
    sample("quantile_out_of_range", lambda m, x: x.quantile(1.5), (6,), dtypes=SINGLE),
    sample(
        "unique",
        lambda m, x: (x.unique(), m.unique(x, True, True, True)),
        (5, 7),
        dtypes=["int64", "float32", "bool"],
        meta=False,
    ),
    sample(
        "unique_rows",
        lambda m, x: x.unique(return_inverse=True, return_counts=True, dim=1),
        Input((2, 19), 0, 3),
        dtypes=["int64"],
        meta=False,
        strides=False,
    ),
    sample(
        "unique_consecutive",
        lambda m, x: (x.unique_consecutive(True, True), x.unique_consecutive(dim=0)),
        Input((19, 2), 0, 2),
        dtypes=["int64"],
        meta=False,
    ),
    sample(
        "bincount",
        lambda m, x, w: (x.bincount(), m.bincount(x, w, 9)),
        Input((19,), 0, 6, "int64"),
        (19,),
        dtypes=WIDE,
        order=0,
        meta=False,
    ),
    sample("bincount_negative", lambda m, x: x.bincount(), (19,), dtypes=["int64"]),
    sample("histc", lambda m, x: (x.histc(7), m.histc(x, 4, -1, 2)), (5, 19), dtypes=WIDE, order=0),
    sample(
        "searchsorted",
        lambda m, x, y: (
            m.searchsorted(x.sort().values, y),
            m.searchsorted(x, y, side="right", sorter=x.argsort(), out_int32=True),
            m.searchsorted(x.flatten().sort().values, 0.5),
        ),
        Input((3, 9), differentiable=False),
        (3, 5),
        dtypes=MIXED,
    ),
    sample(
        "bucketize",
        lambda m, x, y: m.bucketize(x, y.sort().values, right=True),
        (3, 9),
        Input((5,), dtype="int64"),
        dtypes=MIXED,
    ),
    sample("searchsorted_other_rows", lambda m, x, y: m.searchsorted(x, y), (3, 9), (4, 9), dtypes=SINGLE),
    sample(
        "isin",
        lambda m, x, y: (m.isin(x, y), m.isin(x, 1, invert=True), m.isin(1, y)),
        (3, 9),
        (4,),
        dtypes=["int64", "float16"],
        strides=False,
    ),
]
