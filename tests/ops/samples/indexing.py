import numpy as np

from tests.ops.table import EVERY_TYPE, Input, sample

SOME = ("float32", "float64", "bfloat16", "int64", "bool")
FEW = ("float32", "float64")


def index(shape, high, low=0, dtype="int64"):
    return Input(shape, low, high, dtype)


def mask(*shape):
    return Input(shape, dtype="bool")


def row(name, function, *inputs, dtypes=FEW, **options):
    return sample(name, function, *inputs, dtypes=dtypes, **options)


def bad(name, function, *inputs):
    return sample(name, function, *inputs, dtypes=["float32"], order=0, special=False, empty=False)


def assigned(key):
    """`key` gives the subscript from the library and the inputs that follow the value."""

    def function(m, x, value, *rest):
        x = x.clone()
        x[key(m, *rest)] = value
        return x

    return function


def filled(key):
    return lambda m, x, *rest: assigned(key)(m, x, 1, *rest)


def incremented(m, x, y):
    x = x * 1
    x[:, [2, 0]] += y
    x[1] *= 2
    return x


def bags(mode, **options):
    def function(m, weight, picks):
        offsets = m.tensor([0, 3, 3, 4, 11]).to(picks.device)
        return m.nn.functional.embedding_bag(picks, weight, offsets, mode=mode, **options)

    return function


def renormalized(m, weight, picks):
    weight = weight * 1
    return m.nn.functional.embedding(picks, weight, max_norm=7.0), weight


def reducer(name, include_self):
    return lambda m, x, i, y: x.scatter_reduce(1, i, y, name, include_self=include_self)


ROUNDED = Input((3, 7), -2, 3, "int64")
SAMPLES = [
    row("basic", lambda m, x: (x[1], x[-2:], x[:, 1:99:2, None, -1], x[..., 0], x[None], x[...], x[2:1]), (3, 4, 5)),
    row("scalar", lambda m, x: (x[()], x[None], x[...], x[True], x[False]), ()),
    row("rows", lambda m, x, i: x[i], (5, 19), index((2, 7), 5, -5), dtypes=EVERY_TYPE),
    row("columns", lambda m, x, i: x[:, i], (3, 5), index((19,), 5, -5, "int32"), dtypes=SOME),
    row("pairs", lambda m, x, i, j: x[i, j], (3, 5, 2), index((4, 1), 3), index((19,), 5)),
    row("apart", lambda m, x, i: x[i, :, i], (3, 5, 4, 2), index((6,), 3)),
    row("integer_between", lambda m, x: x[:, [0, 2], :, 1], (3, 4, 5, 6), empty=False),
    row(
        "arrays",
        lambda m, x: (x[np.array([2, 0])], x[np.int64(1), range(2)], x[[]], x[[True, False, True]]),
        (3, 4),
        empty=False,
    ),
    row("mask", lambda m, x, k: (x[k], x[:, k[0]]), (3, 5, 2), mask(3, 5), meta=False),
    row("set_slice", assigned(lambda m: (slice(1, None), ..., 2)), (3, 4, 5), (1, 1, 1, 4)),
    row("set_rows", assigned(lambda m: [3, 0]), (4, 19), (2, 19), dtypes=SOME, empty=False),
    row("set_broadcast", assigned(lambda m: (slice(None), [3, 0], None, [1])), (2, 4, 3), (1,), empty=False),
    row("fill_columns", filled(lambda m, i: (..., i)), (3, 5), index((4,), 5, -5), dtypes=SOME),
    row("fill_mask", filled(lambda m, k: k), (3, 5, 2), mask(3, 5), dtypes=SOME),
    row("set_mask", assigned(lambda m, k: k), (3, 5, 2), (2,), mask(3, 5), meta=False),
    row("augmented", incremented, (4, 3), (2,), empty=False),
    row("accumulate", lambda m, x, i, y: x.index_put((i,), y, True), (3, 19), index((7,), 3), (7, 19), dtypes=SOME),
    row("reversed", lambda m, x: reversed(x), (3, 2)),
    row("gather", lambda m, x, i: x.gather(1, i), (4, 5, 19), index((3, 7, 19), 5), dtypes=SOME),
    row("gather_last", lambda m, x, i: x.gather(-1, i), (4, 5), index((4, 21), 5)),
    row("gather_expanded", lambda m, x, i: x.gather(0, i.expand(-1, x.size(1))), (5, 19), index((7, 1), 5)),
    row("gather_scalar", lambda m, x, i: (x.gather(0, i), x.index_select(0, i)), (), index((), 1)),
    row(
        "take_along_dim",
        lambda m, x, i: (x.take_along_dim(i, 1), x.contiguous().take_along_dim(i)),
        (4, 5),
        index((1, 3), 5),
        empty=False,
    ),
    row("index_select", lambda m, x, i: x.index_select(2, i), (2, 3, 5, 4), index((7,), 5)),
    row("unravel_index", lambda m, i: m.unravel_index(i, (2, 3, 4)), index((5,), 24), strides=False),
    row("take", lambda m, x, i: x.take(i), (3, 5), index((2, 4), 15, -15)),
    row("put", lambda m, x, i, y: x.put(i, y, True), (3, 5), index((4,), 15, -15), (4,)),
    row("scatter", lambda m, x, i, y: x.scatter(0, i, y), (5, 19), index((1, 19), 5), (1, 19), dtypes=SOME),
    row("scatter_larger", lambda m, x, i, y: x.scatter(1, i, y), (5, 4), index((3, 6), 4), (4, 7), order=0),
    row("scatter_value", lambda m, x, i: x.clone().scatter_(1, i, 2.5), (3, 5), index((3, 2), 5), dtypes=SOME),
    row("scatter_multiply", lambda m, x, i: x.scatter(1, i, 2, reduce="multiply"), (3, 5), index((3, 4), 5), order=0),
    row("scatter_add", lambda m, x, i, y: x.scatter_add(0, i, y), (3, 19), index((7, 19), 3), (7, 19)),
    row("scatter_add_last", lambda m, x, i, y: (x * 1).scatter_add_(1, i, y), (4, 3), index((4, 7), 3), (4, 7)),
    *(
        row(f"scatter_{name}_{own}", reducer(name, own), (3, 5), index((3, 7), 5), (3, 7), dtypes=[*FEW, "int64"])
        for name in ("sum", "prod", "mean", "amax", "amin")
        for own in (True, False)
    ),
    *(
        row(
            f"scatter_{name}_ties",
            lambda m, x, i, y, whole, name=name: reducer(name, True)(m, x, i, y - y.detach() + whole),
            *((3, 5), index((3, 7), 5), (3, 7), ROUNDED),
            order=1,
        )
        for name in ("prod", "amax")
    ),
    row(
        "index_add", lambda m, x, i, y: x.index_add(1, i, y, alpha=2), (2, 3, 5), index((7,), 3), (2, 7, 5), empty=False
    ),
    row("index_copy", lambda m, x, y: x.index_copy(0, m.tensor([3, 1]).to(x.device), y), (4, 5), (2, 5), empty=False),
    row("index_fill", lambda m, x, i: x.index_fill(1, i, -1), (2, 5, 3), index((4,), 5, -5), empty=False),
    row("no_slices", lambda m, x, i: (x.index_add(1, i, x[:, :0]), x.index_fill(0, i, 1)), (2, 5), index((0,), 1)),
    row(
        "index_fill_tensor", lambda m, x, i, y: x.clone().index_fill_(0, i, y), (5, 3), index((1,), 5), (), empty=False
    ),
    row("index_reduce", lambda m, x, i, y: x.index_reduce(0, i, y, "amax"), (3, 5), index((7,), 3), (7, 5)),
    row(
        "nonzero",
        lambda m, x: (x.nonzero(), m.nonzero(x, as_tuple=True), x.argwhere()),
        (3, 5),
        dtypes=SOME,
        meta=False,
    ),
    row("nonzero_scalar", lambda m, x: (x.nonzero(), x.nonzero(as_tuple=True)), (), meta=False),
    row("masked_select", lambda m, x, k: x.masked_select(k), (3, 1, 5), mask(4, 5), meta=False),
    row("masked_scatter", lambda m, x, k, y: x.masked_scatter(k, y), (3, 5), mask(5), (4, 4), meta=False),
    row("embedding", lambda m, w, i: m.nn.functional.embedding(i, w), (5, 19), index((3, 4), 5), dtypes=SOME[:3]),
    row(
        "embedding_options",
        lambda m, w, i: m.nn.functional.embedding(i, w, -2, scale_grad_by_freq=True),
        (3, 4),
        index((9,), 3),
        order=1,
        empty=False,
    ),
    row("embedding_max_norm", renormalized, (9, 19), index((3, 4), 9), special=False, empty=False),
    *(
        row(
            f"bag_{mode}_{padding}",
            bags(mode, padding_idx=padding),
            (5, 19),
            index((11,), 5),
            order=1,
            empty=False,
            special=mode != "max",
        )
        for mode in ("sum", "mean", "max")
        for padding in (None, 2)
    ),
    row(
        "bag_last_offset",
        bags("mean", include_last_offset=True),
        (5, 3),
        index((11,), 5, dtype="int32"),
        order=1,
        empty=False,
    ),
    row(
        "bag_scaled",
        lambda m, w, i, s: m.nn.functional.embedding_bag(i, w, mode="sum", per_sample_weights=s),
        *((5, 19), index((3, 4), 5), (3, 4)),
        order=1,
        empty=False,
    ),
    row(
        "one_hot",
        lambda m, i: (m.nn.functional.one_hot(i), m.nn.functional.one_hot(i, 9)),
        index((3, 4), 5),
        meta=False,
    ),
    bad("bad_integer", lambda m, x: x[:, 4], (3, 4)),
    bad("bad_count", lambda m, x: x[0, 0, 0], (3, 4)),
    bad("bad_step", lambda m, x: x[::-1], (3, 4)),
    bad("bad_zero_step", lambda m, x: x[::0], (3, 4)),
    bad("bad_float", lambda m, x: x[1.0], (3, 4)),
    bad("bad_float_tensor", lambda m, x: x[x[0]], (3, 4)),
    bad("bad_scalar", lambda m, x: x[0], ()),
    bad("bad_list", lambda m, x: x[[0, -4]], (3, 4)),
    bad("bad_broadcast", lambda m, x: x[[0, 1], [0, 1, 2]], (3, 4)),
    bad("bad_mask", lambda m, x, k: x[k], (3, 4), mask(4)),
    bad("bad_value_shape", assigned(lambda m: [0, 1]), (3, 4), (3,)),
    bad("bad_value_dtype", assigned(lambda m: [0, 1]), (3, 4), Input((4,), dtype="int64")),
    bad("bad_value_type", lambda m, x: assigned(lambda m: 0)(m, x, [1, 2]), (3, 2)),
    bad("bad_gather_index", lambda m, x, i: x.gather(1, i), (3, 4), index((3, 2), 0, -2)),
    bad("bad_gather_shape", lambda m, x, i: x.gather(1, i), (3, 4), index((4, 2), 2)),
    bad("bad_gather_dtype", lambda m, x: x.gather(1, x), (3, 4)),
    bad("bad_scatter_source", lambda m, x, i, y: x.scatter(1, i, y), (3, 4), index((3, 2), 2), (3, 1)),
    bad("bad_scatter_expanded", lambda m, x, i: x.expand(3, 4).scatter_(1, i, 1.0), (4,), index((3, 2), 2)),
    *(
        bad(f"bad_{name}_{dim}", lambda m, x, i, f=function, dim=dim: f(x, dim, i), (2, 2, 2), index((2,), 9, 7))
        for name, function in {
            "index_select": lambda x, dim, i: x.index_select(dim, i),
            "index_add": lambda x, dim, i: x.index_add(dim, i, x),
            "index_copy": lambda x, dim, i: x.index_copy(dim, i, x),
            "index_fill": lambda x, dim, i: x.index_fill(dim, i, 0),
        }.items()
        for dim in range(3)
    ),
    bad("bad_embedding", lambda m, w, i: m.nn.functional.embedding(i, w), (3, 4), index((2,), 0, -1)),
    bad("bad_embedding_dtype", lambda m, w: m.nn.functional.embedding(w, w), (3, 4)),
    bad("bad_bag_index", bags("sum"), (5, 3), index((11,), 9, 5)),
    *(bad(f"bad_bag_offsets_{mode}", bags(mode), (5, 3), index((9,), 5)) for mode in ("sum", "max")),
    bad("bad_one_hot", lambda m, i: m.nn.functional.one_hot(i, 3), index((2,), 5, 3)),
]
